"""What engines build and read."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxtool.ops.rulebook import Level


@lru_cache(maxsize=256)
def _index(order: tuple[int, ...], device: torch.device) -> Tensor:
    """It is kept, because a copy to the GPU waits for it."""
    with torch.inference_mode(False):
        return torch.tensor(order, device=device)


class Table:
    """`sources[k, i]`, int32 `[K, rows]`, is the row that row i reads under kernel offset k, or -1."""

    __slots__ = ("counter", "derived", "engine", "sources", "view")

    def __init__(self, sources: Tensor, counter: Tensor | None = None, engine: Any = None) -> None:
        self.sources = sources
        self.counter = (sources >= 0).sum(1).int() if counter is None else counter
        """int32 `[K]`: each offset's pairs."""
        self.engine = engine
        """The engine that last used it. Another stream's must wait for that one."""
        self.derived: Any = None
        """What the engine has worked out from it, and keeps for other layers."""
        self.view: Any = None
        """The table as that engine's kernels last took it."""

    def reads_per_row(self) -> Tensor:
        """`[rows, 1]`: how many rows each one reads."""
        return (self.sources >= 0).sum(0)[:, None]

    def reordered(self, order: Sequence[int], engine: Any, counter: Tensor | None = None) -> "Table":
        """The table with these of its offsets, in this order. The engine must be the one that built it.

        `counter` is the new table's, if that is known.
        """
        index = _index(tuple(order), self.counter.device)
        counter = self.counter.index_select(0, index) if counter is None else counter
        return Table(self.sources.index_select(0, index), counter, engine)

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self.sources, self.counter)


class Built(NamedTuple):
    """A layer's rulebook. A submanifold layer's has only `forward`."""

    forward: Table
    backward: Table | None = None
    coords: Tensor | None = None
    level: Level | None = None
