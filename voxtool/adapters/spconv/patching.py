"""Replacing spconv's functions for a while, and again whenever a checkpoint of that while is recomputed."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from threading import Lock
from typing import Any
from weakref import ref

from torch.utils import checkpoint

Patch = tuple[Any, str, Any]
"""An owner, the name of its attribute, and the replacement."""


class patched:
    """Applies the patches while any thread is inside the block, or recomputes a checkpoint made there."""

    def __init__(self, patches: Sequence[Patch]) -> None:
        # `checkpoint` looks these two up on each call, however its callers imported it.
        reentrant, other = checkpoint.CheckpointFunction, "_checkpoint_without_reentrant_generator"
        self._patches = [
            *patches,
            (reentrant, "forward", staticmethod(self._wrapping(reentrant.forward, 1))),
            (checkpoint, other, self._wrapping(getattr(checkpoint, other), 0)),
        ]
        self._lock, self._users, self._undo = Lock(), 0, ExitStack()

    def _wrapping(self, original: Callable[..., Any], position: int) -> Callable[..., Any]:
        """`original`, with the function at `position` made to run under these patches.

        Otherwise spconv would recompute it with its rows in another order than the gradients have.
        """

        weak_self = ref(self)  # A cycle would keep rulebooks in memory until the garbage collector runs.

        def replacement(*args: Any, **keywords: Any) -> Any:
            patches, wrapped = weak_self() or nullcontext(), args[position]

            def function(*inputs: Any, **options: Any) -> Any:
                with patches:
                    return wrapped(*inputs, **options)

            return original(*args[:position], function, *args[position + 1 :], **keywords)

        return replacement

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            for owner, name, replacement in self._patches if self._users == 1 else ():
                self._undo.callback(setattr, owner, name, vars(owner)[name])
                setattr(owner, name, replacement)

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()
