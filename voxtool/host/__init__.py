"""What this machine allows: memory, cores and a folder for caches."""
