"""Device choice, and the primitives that several operations share."""
