"""Rows that share a cell. Rulebooks are built for the distinct cells, and then restated for the rows."""

import torch
from torch import Tensor

from voxtool.backends.cpu.keys import sort_keys
from voxtool.core.geometry import Shape


def flatten(coords: Tensor, extents: Shape) -> Tensor:
    """The row-major int64 key of each row of `coords`."""
    keys = coords[:, 0].long()
    for column, extent in enumerate(extents[1:], 1):
        keys = torch.add(coords[:, column], keys, alpha=extent)
    return keys


def _renumbered(table: Tensor, numbers: Tensor) -> Tensor:
    return torch.nn.functional.pad(numbers.int(), (0, 1), value=-1)[table]


class Repeats:
    """Rows grouped by their cells' non-negative keys. Tables are int32 `[K, n]`, with -1 for no row."""

    def __init__(self, keys: Tensor) -> None:
        if keys.is_cpu:
            ordered, order = map(torch.from_numpy, sort_keys(keys.numpy()))
        else:
            ordered, order = keys.sort(stable=True)
        _, group, sizes = ordered.unique_consecutive(return_inverse=True, return_counts=True)
        self.rows = len(keys)
        self.first: Tensor = order[sizes.cumsum(0) - sizes]
        """Each cell's first row, in the order of the keys."""
        self.group_of = torch.empty_like(group).index_copy_(0, order, group)
        """Each row's place in `first`."""
        self.first_of = self.first[self.group_of]
        """For each row, the first row of its cell."""
        self.is_repeat = self.first_of != torch.arange(self.rows, device=keys.device)
        shared = sizes > 1
        self._members, self._shared_sizes = order[shared[group]], sizes[shared]
        self._summed_row = torch.where(shared, shared.cumsum(0) + (self.rows - 1), self.first)[self.group_of]

    def tensors(self) -> list[Tensor]:
        """Every tensor that this holds."""
        return [value for value in vars(self).values() if isinstance(value, Tensor)]

    def first_seen(self) -> tuple[Tensor, Tensor]:
        """Each cell's first row, in ascending order, and each row's place among those."""
        is_first = ~self.is_repeat
        return is_first.nonzero()[:, 0], (is_first.cumsum(0) - 1)[self.first_of]

    def reading_first(self, table: Tensor) -> Tensor:
        """A table that reads cells, as one that reads their first rows."""
        return _renumbered(table, self.first)

    def reading_sums(self, table: Tensor) -> Tensor:
        """A table that reads rows, as one that reads their cells' sums in `with_sums`."""
        return _renumbered(table, self._summed_row)

    def with_sums(self, values: Tensor) -> Tensor:
        """`values`, `[rows, C]`, followed by the sum of each cell that has several rows."""
        wide = values[self._members].to(torch.promote_types(values.dtype, torch.float32))
        sums = torch.segment_reduce(wide, "sum", lengths=self._shared_sizes, unsafe=True)
        return torch.cat([values, sums.to(values.dtype)])

    def writing_first(self, table: Tensor) -> Tensor:
        """A table that writes cells, as one that writes only their first rows."""
        return table.new_full((len(table), self.rows), -1).index_copy_(1, self.first, table)
