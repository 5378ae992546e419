"""NumPy primitives."""
