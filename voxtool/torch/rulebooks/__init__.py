"""The rulebooks that a sparse tensor carries from layer to layer.

References run one way, from a `Book` to its `GridRows` to their `Route`s to `Table`s. With no cycle, a step's
memory is freed as soon as its tensors are, whether or not Python's garbage collector runs.
"""
