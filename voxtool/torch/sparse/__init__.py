"""Sparse layers on plain tensors, under any front end. Nothing here knows of spconv's interface.

A front end calls `functions`, with `Cells` and `KernelMap`s. Each function either runs an engine directly, or
calls the same code as one of the `operators`, which torch's compiler, export and tracing can see.

References run one way, from cells to kernel maps to tables. With no cycle, a step's memory is freed as soon
as its tensors are, whether or not Python's garbage collector runs.
"""
