"""The work behind each command: read, compute, write."""
