"""What the operations return; `Rulebook` runs kernels, so it is in `ops.rulebook`.

Array fields carry the names of the datasets that store them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self, TypeAlias

from voxtool.core.errors import DataError
from voxtool.core.geometry import Shape
from voxtool.core.spreading import spread

Array: TypeAlias = Any
"""A NumPy array on the CPU, or a CuPy array on a GPU."""

DROPS = ("not_finite", "out_of_range", "over_cap")
UNKNOWN = -1
"""One of `DROPS` in a frame that was cut from a batch, where only the batch's total was recorded."""
VOXEL_ATTRS = ("origin", "voxel_size", "axes", *DROPS)
"""The fields of `Voxels` that a rulebook or network built on them keeps in `attrs`."""
OF_INPUT = (
    *("features", "labels", "voxel_points", "input_inverse", "point_voxels", "point_batch"),
    *("core", "source_rows"),
)
"""The fields of a rulebook or network that describe its input voxels."""
TILE_ATTRS = ("tile", "tile_index", "halo", "of_tile")
"""The attributes that go with `core`."""
PER_POINT = ("inverse", "input_inverse", "point_voxels")
"""The fields that give each point's voxel."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Result:
    """What every result shares."""

    kind: ClassVar[str]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    """Stored attributes that have no field: `source`, `shift`, `feature_names`, a job's parameters."""
    batch_ids: Array | None = None
    """The original value behind each batch number, where a column was renumbered."""
    frame_values: Mapping[str, Array] | None = None
    """The `[batch_size, ...]` arrays that lay beside the input's frames, such as each one's class.

    A value whose shape varies, such as boxes, is a list of host arrays, with None for a frame that lacks it.
    """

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


def stored_inverse(result: Result) -> Array:
    """The dataset `inverse`, which is the field `input_inverse` where `inverse` is a method; or None."""
    return vars(result).get("input_inverse", vars(result).get("inverse"))


@dataclass(frozen=True, eq=False, kw_only=True)
class FromPoints(Result):
    """What M voxels know of the N points that they were made from."""

    labels: Array | None = None
    """`[M]`: the most frequent label among each voxel's points, in the labels' dtype."""
    voxel_points: Array | None = None
    """`[M, max_points, C]`, if `padded`: each voxel's points in their order, and then zeros."""
    point_voxels: Array | None = None
    """int32 `[N]`, with `max_points`: each point's voxel, even if that was already full; -1 for none."""
    point_batch: Array | None = None
    """int32 `[N]`, if there are several frames: each point's frame."""
    core: Array | None = None
    """Bools `[M]`, in a tile: whether each voxel is the tile's own, and not in its halo."""
    source_rows: Array | None = None
    """int32 `[N]`, in a tile: each point's row in the scene's file, or without points each voxel's."""

    def to_points(self, values: Any, fill: Any = 0) -> Any:
        """From `values` `[M, ...]`, one for each voxel, to `[N, ...]`, one for each input point.

        A point over `max_points` gets its voxel's value, and a point in no voxel gets `fill`. The result has
        the dtype of `values`, and is like it a NumPy array, a CuPy array or a torch tensor, on its device.
        """
        arrays = vars(self)
        rows = stored_inverse(self)
        if self.point_voxels is not None:
            rows = self.point_voxels
        elif rows is None:
            raise DataError("This result does not record its points.", "Use one that was made from them.")
        elif self.attrs.get("max_points") and arrays.get("over_cap", self.attrs.get("over_cap")):
            raise DataError("This result lacks the voxels of points over max_points.", "Voxelize them again.")
        return spread(values, rows, len(arrays["coords"]), fill)


@dataclass(frozen=True, eq=False, kw_only=True)
class Prepared(Cells, FromPoints):
    """Voxels that rulebooks are built on, with everything that a `Rulebook` or a `Network` keeps of them."""

    input_inverse: Array | None = None
    """The dataset `inverse`: each original point's or row's row in `coords`, after voxelizing or merging."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Coalesced(Cells):
    """Sorted distinct rows, with the features of equal rows reduced.

    `inverse` is int32 `[N]`, each input row's place in `coords`. `counts` is int32 `[M]`.
    """

    kind: ClassVar[str] = "coalesce"
    inverse: Array
    counts: Array
    labels: Array | None = None
    """`[M]`, if the merged rows had labels."""
    core: Array | None = None
    """Bools `[M]`, if they came from a tile."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Voxels(Coalesced, FromPoints):
    """The occupied voxels of a point cloud. A point in no voxel has `inverse` -1."""

    kind: ClassVar[str] = "voxelize"
    origin: tuple[float, ...]
    """The grid's low corner, in x, y, z order; or radius, angle, z if `attrs` has `cylindrical`."""
    voxel_size: tuple[float, ...]
    """In the order of `origin`."""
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
class Pruned(Cells):
    """The voxels that were kept, in their order."""

    kind: ClassVar[str] = "prune"
    rows: Array | None = None
    """int64 `[M]`: the row that each had before. Frames that were joined or cut apart have none."""
    labels: Array | None = None
    core: Array | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Convolved(Cells):
    """A convolution's output voxels and their features."""

    kind: ClassVar[str] = "conv"


@dataclass(frozen=True, eq=False, kw_only=True)
class Inferred(Cells, FromPoints):
    """What a model gave: `coords` with `features` or `labels`, or `dense`, or several such in `outputs`."""

    kind: ClassVar[str] = "infer"
    coords: Array = None
    inverse: Array | None = None
    """int32 `[N]`, for a result on the input's own voxels: each point's row, or -1."""
    dense: Array | None = None
    """`[batch_size, ...]`."""
    outputs: "Mapping[str, Inferred] | None" = None
    """By their keys or positions in the model's result. Dots join those of nested containers."""

    def __post_init__(self) -> None:
        if self.batch_size is None and self.dense is not None and self.dense.shape:
            vars(self)["batch_size"] = self.dense.shape[0]
        elif self.batch_size is None and self.outputs:
            vars(self)["batch_size"] = next(iter(self.outputs.values())).batch_size


@dataclass(frozen=True, eq=False, kw_only=True)
class StoredModel(Result):
    """A model file's contents, which `networks.model.decoding` checks and interprets."""

    kind: ClassVar[str] = "model"
    network: Array
    """The lines of a network TOML."""
    operations: Array
    """A JSON object for each. Value 0 is the input's features, and value n the result of the nth."""
    weights: Mapping[str, Array] = field(default_factory=dict)
    channels: int
    input_dtype: str
    usual_rows: Shape
    """A typical frame's voxels on each level, by which the kernels are chosen."""
    output_names: tuple[str, ...]
    output_values: Shape
    period: Shape | None = None
    """Set if cells have no grid, and strides count from cell 0: the cells after which those repeat."""


@dataclass(frozen=True, eq=False, kw_only=True)
class TriuIndices(Result):
    """Rows and columns of an upper triangle, as int64 or int32 `indices` `[2, n]`."""

    kind: ClassVar[str] = "triu-indices"
    indices: Array
