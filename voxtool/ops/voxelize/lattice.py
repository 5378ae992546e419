"""The arithmetic that takes a point to its cell."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from voxtool.core.errors import LimitError, OptionError
from voxtool.core.geometry import Shape
from voxtool.core.limits import MAX_CELLS
from voxtool.ops.voxelize.options import VoxelOptions


class Lattice(NamedTuple):
    """On each axis, `cell = floor((p - low) / size) - first`, which must lie in `[0, extent)`.

    The floor's argument is computed in `precision`, of which `low` and `size` are exact values.
    The fields are in the order of the output's axes, and `columns` gives each one's column of the points.
    """

    precision: str
    columns: Shape
    low: tuple[float, ...]
    size: tuple[float, ...]
    first: tuple[float, ...]
    shape: Shape
    clamp: bool = False
    """Whether a finite point outside the lattice goes to the nearest cell."""

    @property
    def dims(self) -> int:
        """The number of axes, from 1 to 4."""
        return len(self.shape)


def _rounded(name: str, values: Sequence[float], precision: str, nonzero: bool = False) -> np.ndarray:
    with np.errstate(over="ignore", under="ignore"):
        rounded = np.array(values, precision)
    if not np.isfinite(rounded).all() or (nonzero and not rounded.all()):
        raise OptionError(
            f"The {name} {list(values)} is beyond {precision}.",
            lambda option: f"Use {option('precision', 'float64')}.",
        )
    return rounded


@lru_cache(maxsize=64)
def ranged_lattice(options: VoxelOptions, precision: str) -> Lattice:
    """The lattice of options that have a range."""
    assert options.range
    assert options.xyz_shape
    low = _rounded("range's low corner", options.range[:3], precision).tolist()
    size = _rounded("voxel size", options.voxel_size, precision, nonzero=True).tolist()
    order = options.in_axes
    return Lattice(
        precision,
        order((0, 1, 2)),
        order(low),
        order(size),
        (0.0,) * 3,
        order(options.xyz_shape),
        options.clamp,
    )


def fitted_lattice(options: VoxelOptions, precision: str, bounds: np.ndarray | None) -> Lattice:
    """The least lattice that holds `bounds`: the finite points' `[2, 3]` minima and maxima, if any."""
    size = _rounded("voxel size", options.voxel_size, precision, nonzero=True)
    first, shape = [0.0] * 3, [0] * 3
    if bounds is not None:
        with np.errstate(all="ignore"):
            cells = np.floor(bounds.astype(precision) / size).astype(np.float64)
            if options.period:
                cells[0] -= cells[0] % options.in_axes(options.period)
            spans = cells[1] - cells[0]
        if not (spans < MAX_CELLS).all():
            raise LimitError(
                f"The points reach from {bounds[0].tolist()} to {bounds[1].tolist()}, too far for voxels of "
                f"size {list(options.voxel_size)}.",
                lambda option: f"Give a {option('range')}, or use larger voxels.",
            )
        first, shape = (cells[0] + 0.0).tolist(), [int(span) + 1 for span in spans]  # + 0.0 clears -0.0.
    order = options.in_axes
    return Lattice(precision, order((0, 1, 2)), (0.0,) * 3, order(size.tolist()), order(first), order(shape))
