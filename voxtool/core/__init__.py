"""Errors, geometry and result types: no I/O and no CuPy."""
