"""This machine and this process: memory, cores, a folder for caches, and signals."""
