"""What the operations return. Array fields carry the names of the datasets that store them."""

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
class Rulebook(Result):
    """The (input row, output row) pairs of a sparse convolution, grouped by kernel offset.

    `layout` says which of `rulebook`, `pair` and `pair_num`, or `pair_fwd`, `pair_bwd` and `mask` are set.
    """

    kind: ClassVar[str] = "rulebook"
    coords: Array
    out_indices: Array
    counter: Array
    offsets: Array
    mode: str
    """`regular`, `submanifold`, `transposed` or `inverse`."""
    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    output_padding: Shape
    layout: str
    spatial_shape: Shape
    """The grid of `coords`."""
    out_shape: Shape
    """The grid of `out_indices`."""
    batch_size: int
    num_pairs: int
    """The sum of `counter`, known without waiting for the GPU."""
    rulebook: Array | None = None
    pair: Array | None = None
    pair_num: Array | None = None
    pair_fwd: Array | None = None
    pair_bwd: Array | None = None
    mask: Array | None = None
    features: Array | None = None
    input_inverse: Array | None = None
    """The dataset `inverse`: each original point's or row's row in `coords`, after voxelizing or merging."""

    @property
    def num_inputs(self) -> int:
        """The number of input voxels, N."""
        return self.coords.shape[0]

    @property
    def num_outputs(self) -> int:
        """The number of output voxels, M."""
        return self.out_indices.shape[self.layout == "paddle"]

    def inverse(self) -> "Rulebook":
        """The rulebook that leads back to `coords`: the same pairs in the same order, swapped."""
        from voxtool.ops.rulebook.inverse import invert

        return invert(self)


@dataclass(frozen=True, eq=False, kw_only=True)
class Cells(Result):
    """Coordinate rows and their grid.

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
    """Sorted distinct rows, with the features of equal rows reduced."""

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
    """Rows and columns of an upper triangle."""

    kind: ClassVar[str] = "triu-indices"
    indices: Array


@dataclass(frozen=True, eq=False, kw_only=True)
class Network(Cells):
    """Every layer's rulebook, in the network's order. Layers with equal rulebooks share one object."""

    kind: ClassVar[str] = "network"
    layers: Mapping[str, Rulebook]
    input_inverse: Array | None = None
    """As `Rulebook.input_inverse`."""
