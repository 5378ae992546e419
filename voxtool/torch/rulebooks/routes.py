"""How values move through a layer, and gradients back.

Where cells repeat, a cell's first row stands for it as a neighbour and in strided layers, every row has its
own centre tap, and an inverse layer gives each row its cell's value.
"""

from functools import cached_property

import torch
from torch import Tensor

from voxtool.torch.engines.table import Table
from voxtool.torch.rulebooks.repeats import Repeats


class Route:
    """A layer's two tables. With `mirrored`, the backward one lists the kernel offsets last first."""

    def __init__(self, forward: Table, backward: Table, mirrored: bool = False) -> None:
        self.forward, self.backward, self.mirrored = forward, backward, mirrored

    def gradient_rows(self, dy: Tensor) -> Tensor:
        """What the backward table reads, given the output's gradient."""
        return dy

    def inverse(self) -> "Route":
        """The route from a strided layer's outputs to its inputs."""
        return Route(self.backward, self.forward)


def _like(table: Table, sources: Tensor) -> Table:
    return Table(sources, None, table.engine)


class RepeatedStrided(Route):
    """A strided or transposed layer whose input cells repeat, from the route of the distinct cells."""

    def __init__(self, cells: Route, repeats: Repeats) -> None:
        forward, backward = cells.forward, cells.backward
        super().__init__(
            Table(repeats.reading_first(forward.sources), forward.counter, forward.engine),
            Table(repeats.writing_first(backward.sources), forward.counter, forward.engine),
        )
        self._cells, self._repeats = cells, repeats

    def inverse(self) -> Route:
        return RepeatedOutputs(self._cells.inverse(), self._repeats)


class RepeatedOutputs(Route):
    """A submanifold or inverse layer whose output cells repeat, from the route of the distinct cells.

    Several rows then read one row under one offset, so its gradient needs the sum of theirs.
    """

    def __init__(self, cells: Route, repeats: Repeats) -> None:
        self._cells_backward, self._repeats, self.mirrored = cells.backward, repeats, cells.mirrored
        sources = cells.forward.sources
        sources = repeats.writing_all(repeats.reading_first(sources) if self.mirrored else sources)
        self.forward = _like(cells.forward, self._with_centre(sources))

    @cached_property
    def backward(self) -> Table:  # type: ignore[override]
        """Made on first use, which inference never reaches."""
        sources = self._repeats.reading_sums(self._cells_backward.sources)
        sources = self._repeats.writing_first(sources) if self.mirrored else sources
        return _like(self._cells_backward, self._with_centre(sources))

    def _with_centre(self, sources: Tensor) -> Tensor:
        if self.mirrored:
            torch.arange(sources.shape[1], out=sources[len(sources) // 2])
        return sources

    def gradient_rows(self, dy: Tensor) -> Tensor:
        return self._repeats.with_sums(dy)
