"""From one value a voxel to one a point, in the library and on the device that the values come in."""

import sys
from typing import Any

import numpy as np

from voxtool.core.errors import DataError, OptionError


def spread(values: Any, rows: Any, voxels: int, fill: Any) -> Any:
    """`values[rows]`, with `fill` where a row is -1. A torch tensor keeps its gradient."""
    is_tensor = hasattr(values, "new_full")
    if not is_tensor and not type(values).__module__.startswith("cupy"):
        values = np.asarray(values)
    if tuple(values.shape[:1]) != (voxels,):
        raise DataError(
            f"There are {voxels:,} voxels, but the values have shape {tuple(values.shape)}.",
            "Give one row for each voxel.",
        )
    _check_fits(fill, str(values.dtype).removeprefix("torch."))
    # The fill goes last, where -1 finds it.
    if is_tensor:
        torch = sys.modules["torch"]
        rows = torch.tensor(rows) if isinstance(rows, np.ndarray) else torch.from_dlpack(rows)
        return torch.cat([values, values.new_full((1, *values.shape[1:]), fill)])[rows.to(values.device)]
    padded = type(values)((voxels + 1, *values.shape[1:]), values.dtype)
    padded[:-1], padded[-1] = values, fill
    is_far = isinstance(values, np.ndarray) and not isinstance(rows, np.ndarray)
    return padded.take(rows.get() if is_far else rows, axis=0)


def _check_fits(fill: Any, dtype: str) -> None:
    if dtype == "bool" or "int" in dtype:
        low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        fits = fill is not None and low <= fill <= high and fill == int(fill)
    else:
        fits = fill is not None
    if not fits:
        raise OptionError(
            f"The fill {fill!r} does not fit in {dtype}.", "Convert the values, or give another."
        )
