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
        self._repeats = repeats

    def inverse(self) -> Route:
        sources = self.backward.sources.index_select(1, self._repeats.first_of)
        return RepeatedOutputs(_like(self.backward, sources), self.forward, self._repeats)


def repeated_submanifold(cells: Table, repeats: Repeats) -> Route:
    """A submanifold layer whose cells repeat, from the table of the distinct cells."""
    sources = repeats.reading_first(cells.sources).index_select(1, repeats.group_of)
    forward = _like(cells, _with_own_centres(sources))
    return RepeatedOutputs(forward, forward, repeats, mirrored=True)


def _with_own_centres(sources: Tensor) -> Tensor:
    torch.arange(sources.shape[1], out=sources[len(sources) // 2])
    return sources


class RepeatedOutputs(Route):
    """A submanifold or inverse layer whose output cells repeat. `opposite` reads their first rows.

    Several rows then read one row under one offset, so its gradient needs the sum of theirs.
    """

    def __init__(self, forward: Table, opposite: Table, repeats: Repeats, mirrored: bool = False) -> None:
        self.forward, self._opposite, self._repeats, self.mirrored = forward, opposite, repeats, mirrored

    @cached_property
    def backward(self) -> Table:  # type: ignore[override]
        """Made on first use, which inference never reaches."""
        sources = self._repeats.reading_sums(self._opposite.sources)
        if self.mirrored:  # Only a cell's first row is a neighbour.
            sources = _with_own_centres(sources.masked_fill_(self._repeats.is_repeat, -1))
        return _like(self._opposite, sources)

    def gradient_rows(self, dy: Tensor) -> Tensor:
        return self._repeats.with_sums(dy)
