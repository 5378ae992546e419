"""What reading an input gives."""

from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np

from voxtool.core.categories import StoredColumns, is_categorical
from voxtool.core.geometry import Shape
from voxtool.core.limits import format_shape
from voxtool.inputs.address import Address
from voxtool.inputs.interpret.arrays import fingerprint
from voxtool.inputs.interpret.grid import GridSource

_GRID_SOURCES = {"option": "from --shape", "preset": "the network's", "attribute": "from the file"}


@dataclass(frozen=True, eq=False)
class Excerpt:
    """How some of an input's rows stand to all of them."""

    rows: np.ndarray
    """int32, ascending: their numbers in the input."""
    total: int
    dropped: dict[str, int]
    """How many of the others are `not_finite` and `out_of_range`, if that is why they were left out."""
    tile: Shape | None = None
    """The index, on each axis, of the tile that they make."""
    point_bounds: np.ndarray | None = None
    """The `[2, 3]` minima and maxima of all the points, if the grid is fitted to them."""
    cell_bounds: np.ndarray | None = None
    """The `[2, D]` minima and maxima of all the voxels, if a shift or a fitted grid needs them."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Reading:
    """An input, with every question about its meaning settled. Values are not checked against the grid."""

    coords: np.ndarray
    """Voxels: int32 or int64 `[N, 1+D]`, batch first. Points: floats `[N, C]`, x, y, z and then the features.
    For coalescing: the integer columns as stored."""
    is_points: bool = False
    batch: np.ndarray | None = None
    """int32 `[N]`: each point's frame. None for voxels, and for a file that has no frames."""
    precision: str | None = None
    """The arithmetic that the points' x, y and z call for, whatever their features do."""
    features: np.ndarray | None = None
    """Voxels' features, `[N, ...]`. Those of points are among their columns."""
    labels: np.ndarray | None = None
    """Integers `[N]`."""
    ignore_label: int | None = None
    """For a stored result's own labels: the one that won a vote only alone."""
    core: np.ndarray | None = None
    """Bools `[N]`, for voxels that were stored as a tile: whether each is the tile's own."""
    halo: Shape | None = None
    """With `core`: the cells that were kept around the tile on each axis, if the file says so."""
    spatial_shape: Shape | None = None
    batch_size: int | None = None
    """The number of frames, B."""
    shape: Shape | None = None
    """For coalescing: one extent per column."""
    grid_source: GridSource | None = None
    batch_ids: np.ndarray | None = None
    """`[B]`: the frames' names, where the file has any."""
    first_frame: int = 0
    """Which of the file's frames is frame 0 here."""
    frame_values: dict[str, Any] = field(default_factory=dict)
    """`[B, ...]` arrays that lay beside the frames, by name; or lists of B, where their shapes vary."""
    source: str = ""
    """The file's base name and the dataset's path."""
    source_checksum: str = ""
    """Equal for equal data on an equal grid."""
    attrs: dict[str, Any] = field(default_factory=dict, repr=False)
    """What a result made from this should store."""
    inputs: tuple[Address, ...] = field(default=(), repr=False)
    """Every dataset that was read."""
    found: dict[str, str] = field(default_factory=dict, repr=False)
    """What the options `features` and `labels` were found to name, without folders."""
    description: str = ""
    stored_columns: StoredColumns = field(default=(), repr=False)
    """Those of the points, or of the voxels' features."""
    categories: tuple[int, ...] | None = field(default=None, repr=False)
    """`categorical`, where it was settled on more rows than these."""
    excerpt: Excerpt | None = field(default=None, repr=False)

    @property
    def points(self) -> np.ndarray | None:
        """Floats `[N, C]`: x, y, z and then the features. None for voxels."""
        return self.coords if self.is_points else None

    @property
    def feature_names(self) -> list[str] | None:
        """The names of the points' columns or of the voxels' features, where the file has any."""
        return self.attrs.get("feature_names")

    @property
    def categorical(self) -> tuple[int, ...]:
        """The columns of the points, or of the voxels' features, with classes, instance numbers or flags."""
        if self.categories is not None:
            return self.categories
        table = self.coords if self.is_points else self.features
        if (
            table is None or table.dtype.kind in "bc"
        ):  # A sum of bools is a bool, and complex numbers have no majority.
            return ()
        table = table.reshape(len(table), prod(table.shape[1:]))
        return tuple(
            number
            for number, ((name, stored), values) in enumerate(zip(self.stored_columns, table.T, strict=False))
            if (number >= 3 or not self.is_points) and is_categorical(name, stored, values)
        )

    def grid_note(self) -> str:
        """The voxels' grid and where it came from, for the description."""
        origin = _GRID_SOURCES.get(self.grid_source or "", "inferred")
        return (
            ""
            if self.is_points
            else f"grid {format_shape(self.shape or self.spatial_shape or ())} ({origin})"
        )

    def signed(self, source: str, *context: object, **fields: Any) -> "Reading":
        """This with `fields`, its `source`, and a checksum of its contents and their `context`."""
        new = replace(self, **fields)
        parts = [new.coords, new.batch, new.features, new.batch_ids, new.precision, *context, new.attrs]
        parts += [array for array in (new.labels, new.core) if array is not None]
        for name, value in new.frame_values.items():
            parts += [name, *value] if isinstance(value, list) else [name, value]
        checksum = fingerprint(*parts)
        attrs = {"source": source, "source_checksum": checksum, **new.attrs}
        return replace(new, source=source, source_checksum=checksum, attrs=attrs)
