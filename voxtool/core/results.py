"""What the operations return; `Rulebook` runs kernels, so it is in `ops.rulebook`.

Array fields carry the names of the datasets that store them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self, TypeAlias

from voxtool.core.geometry import Shape

Array: TypeAlias = Any
"""A NumPy array on the CPU, or a CuPy array on a GPU."""

DROPS = ("not_finite", "out_of_range", "over_cap")
VOXEL_ATTRS = ("origin", "voxel_size", "axes", *DROPS)
"""The fields of `Voxels` that a rulebook or network built on them keeps in `attrs`."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Result:
    """What every result shares."""

    kind: ClassVar[str]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    """Stored attributes that have no field: `source`, `shift`, `feature_names`, a job's parameters."""
    batch_ids: Array | None = None
    """The original value behind each batch number, where a column was renumbered."""

    def map_arrays(self, convert: Callable[[Array], Array]) -> Self:
        """This result with every array converted. An array that appears twice is converted once."""
        return _mapped(self, convert, {})


def _mapped(value: Any, convert: Callable[[Array], Array], done: dict[int, Any]) -> Any:
    if id(value) not in done:
        if isinstance(value, Result):
            names = (item.name for item in fields(value) if item.name != "attrs")
            new: Any = replace(
                value, **{name: _mapped(getattr(value, name), convert, done) for name in names}
            )
        elif isinstance(value, Mapping):
            new = {name: _mapped(item, convert, done) for name, item in value.items()}
        else:
            new = convert(value) if hasattr(value, "dtype") else value
        done[id(value)] = new
    return done[id(value)]


@dataclass(frozen=True, eq=False, kw_only=True)
class Cells(Result):
    """Integer `coords` `[M, columns]`, any `features` `[M, ...]`, and their grid.

    The grid is `spatial_shape` and `batch_size` where the first column is known to be the batch,
    else `shape`, one extent per column.
    """

    coords: Array
    features: Array | None = None
    shape: Shape | None = None
    spatial_shape: Shape | None = None
    batch_size: int | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Coalesced(Cells):
    """Sorted distinct rows, with the features of equal rows reduced.

    `inverse` is int32 `[N]`, each input row's place in `coords`. `counts` is int32 `[M]`.
    """

    kind: ClassVar[str] = "coalesce"
    inverse: Array
    counts: Array


@dataclass(frozen=True, eq=False, kw_only=True)
class Voxels(Coalesced):
    """The occupied voxels of a point cloud. A point in no voxel has `inverse` -1."""

    kind: ClassVar[str] = "voxelize"
    origin: tuple[float, ...]
    """The grid's low corner, in x, y, z order."""
    voxel_size: tuple[float, ...]
    """In x, y, z order."""
    axes: str
    not_finite: int = 0
    """Points dropped for a NaN or infinite position."""
    out_of_range: int = 0
    """Points dropped for lying outside the range."""
    over_cap: int = 0
    """Points left out by `max_points` or `max_voxels`."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Nonzero(Cells):
    """The nonzero cells of a dense array, in row-major order."""

    kind: ClassVar[str] = "nonzero"


@dataclass(frozen=True, eq=False, kw_only=True)
class Convolved(Cells):
    """A convolution's output voxels and their features."""

    kind: ClassVar[str] = "conv"


@dataclass(frozen=True, eq=False, kw_only=True)
class TriuIndices(Result):
    """Rows and columns of an upper triangle, as int64 or int32 `indices` `[2, n]`."""

    kind: ClassVar[str] = "triu-indices"
    indices: Array
