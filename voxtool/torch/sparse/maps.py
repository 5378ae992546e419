"""Kernel maps: which rows a layer reads for each output, and how gradients go back.

Where cells repeat, a cell's first row stands for it as a neighbour and in strided layers, every row has its
own centre offset, and an inverse layer gives each row its cell's value.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from voxtool.core.errors import OptionError
from voxtool.ops.conv.blocks import groups_of
from voxtool.ops.pool import Reduction
from voxtool.torch.engines import Engine
from voxtool.torch.engines.table import Table
from voxtool.torch.sparse.repeats import Repeats


class KernelMap:
    """A layer's rulebook, as neighbour tables. Making one reads no tensor, so the tensors may be symbolic.

    Args:
        table: The input row that each output row reads.
        opposite: The output row that reads each input row. A submanifold has none, because it is `table`
            with the offsets in reverse.
        first_rows: For each input row, the first row of its cell. None or empty if no cell repeats.
        inverse: Whether this leads from the outputs of those tables back to their inputs.
    """

    def __init__(
        self,
        table: Table,
        opposite: Table | None = None,
        first_rows: Tensor | None = None,
        inverse: bool = False,
        repeats: Repeats | None = None,
    ) -> None:
        self.table, self.opposite, self.first_rows, self.inverse = table, opposite, first_rows, inverse
        self._repeats = repeats
        self._forward = None if inverse else table
        self._backward: Table | None = None
        self._inverted: KernelMap | None = None

    @classmethod
    def of_distinct(cls, table: Table, opposite: Table | None, repeats: Repeats | None) -> "KernelMap":
        """The map of rows that may repeat, from the tables of their distinct cells."""
        if repeats is None:
            return cls(table, opposite)
        sources = repeats.reading_first(table.sources)
        if opposite is None:
            table = Table(_with_own_centres(sources.index_select(1, repeats.group_of)), None, table.engine)
        else:
            table = Table(sources, table.counter, table.engine)
            opposite = Table(repeats.writing_first(opposite.sources), table.counter, table.engine)
        return cls(table, opposite, repeats.first_of, False, repeats)

    def inverted(self) -> "KernelMap":
        """The map from a strided layer's outputs to its inputs."""
        if self._inverted is None:
            self._inverted = KernelMap(self.table, self.opposite, self.first_rows, True, self._repeats)
        return self._inverted

    def reordered(self, order: Sequence[int], engine: Engine) -> "KernelMap":
        """A new map of distinct cells with its offsets in this order, which must keep opposite ones so."""
        table = self.table.reordered(order, engine)
        return KernelMap(table, self.opposite and self.opposite.reordered(order, engine, table.counter))

    def forward(self) -> Table:
        """The table of the forward pass."""
        if self._forward is None:
            table, repeats = self.opposite, self._repeated_outputs()
            assert table
            if repeats:
                table = Table(table.sources.index_select(1, repeats.first_of), None, table.engine)
            self._forward = table
        return self._forward

    def backward(self) -> Table:
        """The table of the input gradient. A submanifold's lists the kernel offsets last first."""
        if self._backward is None:
            table = self.table if self.inverse or self.opposite is None else self.opposite
            if repeats := self._repeated_outputs():
                sources = repeats.reading_sums(table.sources)
                if self.opposite is None:  # Only a cell's first row is a neighbour.
                    sources = _with_own_centres(sources.masked_fill_(repeats.is_repeat, -1))
                table = Table(sources, None, table.engine)
            self._backward = table
        return self._backward

    def _repeated_outputs(self) -> Repeats | None:
        """Several outputs then read one row under one offset, so its gradient needs the sum of theirs."""
        if self.first_rows is None or not len(self.first_rows) or not (self.inverse or self.opposite is None):
            return None
        if self._repeats is None:
            self._repeats = Repeats(self.first_rows)
        return self._repeats

    def input_gradient(self, engine: Engine, dy: Tensor, weight: Tensor, channels: int) -> Tensor:
        """A convolution's gradient with respect to its features, which have so many channels."""
        if self.first_rows is not None and (repeats := self._repeated_outputs()):
            dy = repeats.with_sums(dy)
        table, groups = self._backward or self.backward(), groups_of(channels, weight.shape[-1])
        return engine.input_gradient(dy, weight, table, self.opposite is None, groups)

    def pool(self, engine: Engine, x: Tensor, reduction: Reduction) -> Tensor:
        """The reduction of the rows that each output reads."""
        if self._repeated_outputs():
            raise OptionError("subm=True pooling does not take repeated cells.", "Merge them first.")
        return engine.pool(x, self.forward(), reduction)

    def pool_gradient(self, engine: Engine, x: Tensor | None, dy: Tensor, reduction: Reduction) -> Tensor:
        """The gradient of `pool`. Only a maximum's needs `x`."""
        if reduction == "sum":
            return engine.pool(dy, self.backward(), reduction)
        if reduction == "mean":
            return engine.mean_gradient(dy, self.forward(), self.backward())
        assert x is not None
        if reduction == "first_maximum":
            return engine.first_maximum_gradient(x, dy, self.forward(), self.backward())
        y = engine.pool(x, self.forward(), reduction)  # It was not saved, so that a ReLU may overwrite it.
        return engine.maximum_gradient(x, y, dy, self.backward())


def _with_own_centres(sources: Tensor) -> Tensor:
    torch.arange(sources.shape[1], out=sources[len(sources) // 2])
    return sources
