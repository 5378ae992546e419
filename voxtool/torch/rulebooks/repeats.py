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


class RowsByKey:
    """Rows grouped by their non-negative keys. Groups ascend by key, and the rows within one by number."""

    def __init__(self, keys: Tensor) -> None:
        if keys.is_cpu:
            ordered, order = map(torch.from_numpy, sort_keys(keys.numpy()))
        else:
            ordered, order = keys.sort(stable=True)
        _, group, sizes = ordered.unique_consecutive(return_inverse=True, return_counts=True)
        self.order, self.sizes, self.starts = order, sizes, sizes.cumsum(0) - sizes
        self.first = order[self.starts]
        """Each group's first row."""
        self.group_of = torch.empty_like(group).index_copy_(0, order, group)
        """Each row's group."""

    def sums(self, values: Tensor) -> Tensor:
        """Each group's sum of `values`, `[rows, C]`, added in the same order on every run."""
        return _segment_sums(values[self.order], self.sizes)


def _segment_sums(values: Tensor, sizes: Tensor) -> Tensor:
    wide = values if values.dtype == torch.float64 else values.float()
    return torch.segment_reduce(wide, "sum", lengths=sizes, unsafe=True).to(values.dtype)


def _renumbered(table: Tensor, numbers: Tensor) -> Tensor:
    return torch.nn.functional.pad(numbers.int(), (0, 1), value=-1)[table]


class Repeats(RowsByKey):
    """The groups of rows that share a cell, where some do. Tables are int32 `[K, n]` with -1 for none."""

    def __init__(self, keys: Tensor) -> None:
        super().__init__(keys)
        self.rows = len(keys)
        shared = self.sizes > 1
        self._members, self._shared_sizes = self.order[shared[self.group_of[self.order]]], self.sizes[shared]
        self._summed_row = torch.where(shared, shared.cumsum(0) + (self.rows - 1), self.first)[self.group_of]
        self.first_of = self.first[self.group_of]
        """For each row, the first of its cell."""
        self.is_repeat = self.first_of != torch.arange(self.rows, device=keys.device)

    def tensors(self) -> list[Tensor]:
        """Every tensor that this holds."""
        return [value for value in vars(self).values() if isinstance(value, Tensor)]

    def reading_first(self, table: Tensor) -> Tensor:
        """A table that reads cells, as one that reads their first rows."""
        return _renumbered(table, self.first)

    def reading_sums(self, table: Tensor) -> Tensor:
        """A table that reads rows, as one that reads their cells' sums in `with_sums`."""
        return _renumbered(table, self._summed_row)

    def with_sums(self, values: Tensor) -> Tensor:
        """`values`, `[rows, C]`, followed by the sum of each cell that has several rows."""
        return torch.cat([values, _segment_sums(values[self._members], self._shared_sizes)])

    def writing_first(self, table: Tensor) -> Tensor:
        """A table that writes cells, as one that writes only their first rows."""
        return table.new_full((len(table), self.rows), -1).index_copy_(1, self.first, table)
