"""Joining frames into a batch."""

import warnings
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voxtool.core.errors import DataError, OptionError
from voxtool.minkowski.grids import whole_cells
from voxtool.minkowski.utils.arrays import as_tensor


def batched_coordinates(
    coords: Sequence[Any], dtype: torch.dtype = torch.int32, device: Any = None
) -> Tensor:
    """`[N, 1 + D]`, from each frame's `[n, D]`. For int32 they are floored. The default device is the CPU."""
    if dtype not in (torch.int32, torch.float32):
        raise OptionError(f"dtype is {dtype}.", "Give torch.int32 or torch.float32.")
    frames = [as_tensor(each).to("cpu" if device is None else device) for each in coords]
    if not frames or any(each.dim() != 2 or each.shape[1] != frames[0].shape[1] for each in frames):
        raise DataError(
            f"The frames' coordinates have the shapes {[list(each.shape) for each in frames[:4]]}.",
            "Give a list with one matrix [n, D] for each frame.",
        )
    cells = [whole_cells(each) if dtype == torch.int32 else each.to(dtype) for each in frames]
    return torch.cat(
        [torch.nn.functional.pad(each, (1, 0), value=number) for number, each in enumerate(cells)]
    )


def sparse_collate(
    coords: Sequence[Any],
    feats: Sequence[Any],
    labels: Any = None,
    dtype: torch.dtype = torch.int32,
    device: Any = None,
) -> tuple[Any, ...]:
    """The batch's coordinates, features and any labels. Labels that are not arrays stay a list.

    The coordinates go to `device`, or stay where the first frame's are.
    """
    if list(map(len, coords)) != list(map(len, feats)):
        raise DataError(
            "The frames' coordinates and features differ in length.", "Give a row of each for each point."
        )
    if device is None and len(coords) and isinstance(coords[0], Tensor):
        device = coords[0].device
    batch = batched_coordinates(coords, dtype, device), torch.cat([as_tensor(each) for each in feats])
    if labels is None:
        return batch
    if isinstance(labels[0], Tensor | np.ndarray):
        return *batch, torch.cat([as_tensor(each) for each in labels])
    return *batch, list(labels)


def batch_sparse_collate(
    data: Sequence[Any], dtype: torch.dtype = torch.int32, device: Any = None
) -> tuple[Any, ...]:
    """`sparse_collate` of a list of `(coordinates, features)` or `(coordinates, features, labels)`."""
    columns: list[Any] = list(zip(*data, strict=True))
    if len(columns) not in (2, 3):
        raise DataError(f"Each frame has {len(columns)} items.", "Give coordinates, features and any labels.")
    return sparse_collate(columns[0], columns[1], columns[2] if columns[2:] else None, dtype, device)


class SparseCollation:
    """A loader's `collate_fn`. A positive `limit_numpoints` keeps only the first frames that fit in it."""

    def __init__(
        self, limit_numpoints: int = -1, dtype: torch.dtype = torch.int32, device: Any = None
    ) -> None:
        self.limit_numpoints, self.dtype, self.device = limit_numpoints, dtype, device

    def __call__(self, list_data: Sequence[Any]) -> tuple[Any, ...]:
        totals = accumulate(len(each[0]) for each in list_data)
        count = sum(self.limit_numpoints <= 0 or total <= self.limit_numpoints for total in totals)
        if list_data and not count:
            raise DataError(
                f"A batch's first frame has {len(list_data[0][0]):,} points, but limit_numpoints is "
                f"{self.limit_numpoints:,}.",
                "Raise limit_numpoints, or crop the frames.",
            )
        if count < len(list_data):
            warnings.warn(
                f"limit_numpoints keeps {count} of a batch's {len(list_data)} frames.", stacklevel=2
            )
        return batch_sparse_collate(list_data[:count], self.dtype, self.device)
