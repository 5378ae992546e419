"""The given output cells of a rulebook, and how they come to share a grid with its input."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from voxtool.backends.arrays import beside, to_host
from voxtool.core.errors import DataError
from voxtool.core.geometry import Geometry
from voxtool.core.limits import check_grid
from voxtool.core.results import Prepared
from voxtool.ops.rulebook.level import Level, check_rows_array, check_rows_of
from voxtool.ops.rulebook.preparing import shifted, with_batch

_PLACE = "the onto cells"


class OntoCells:
    """The output cells of a layer with this geometry. Use it inside `operands` of them and of the input.

    `inferred` says that their grid only fits them.
    """

    def __init__(self, cells: Prepared, inferred: bool, geometry: Geometry) -> None:
        self._cells, self._inferred, self._geometry = with_batch(cells, geometry.dims), inferred, geometry
        self._were_shifted = False
        with self._blamed():
            size = check_rows_array(self._cells.coords)[0]
        if size[1] != 1 + geometry.dims:
            raise DataError(
                f"They have {size[1] - 1} spatial axes, but the input has {geometry.dims}.",
                "Give rows of the batch number and as many coordinates as the input has.",
                _PLACE,
            )

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            raise error.at(_PLACE) from None

    def _scales(self) -> list[np.ndarray]:
        """How many input cells make a coarse cell along each axis, and how many output cells."""
        stride = np.array(self._geometry.stride, object)
        return [stride**0, stride][:: 1 if self._geometry.mode == "transposed" else -1]

    def shifted(self, voxels: Prepared, fixed_grid: bool) -> Prepared:
        """The input, moved as near to 0 as it can go by whole coarse cells. These cells move with it."""
        self._check_lined_up(voxels)
        parts, scales = (voxels, self._cells), self._scales()
        bounds = [_bounds(part) for part in parts]
        lows = [own[0] // scale for own, scale in zip(bounds, scales, strict=True) if len(own)]
        low = np.min(lows, axis=0) if lows else 0 * scales[0]
        fixed = fixed_grid, not self._inferred
        voxels, self._cells = map(_moved, parts, (low * scale for scale in scales), bounds, fixed)
        self._were_shifted = True
        return voxels

    def _check_lined_up(self, voxels: Prepared) -> None:
        """Refuse voxels that record where they lie, if the layer would pair cells that lie apart."""
        if not self._cells.attrs and self._cells.batch_ids is None:
            return
        ours, theirs, (inputs, outputs) = voxels.attrs, self._cells.attrs, self._scales()
        ids = [to_host(each.batch_ids) for each in (voxels, self._cells) if each.batch_ids is not None]
        if len(ids) == 2 and not np.array_equal(ids[0], ids[1]):
            raise DataError("Their frames are not the input's.", "Give cells of the same frames.", _PLACE)
        differs = [name for name in ("axes", "origin") if not _same(ours.get(name), theirs.get(name))]
        if "voxel_size" in ours and "voxel_size" in theirs and len(inputs) == 3:
            order = -1 if ours.get("axes") == "zyx" else 1
            ratios = ours["voxel_size"] * inputs[::order] / (theirs["voxel_size"] * outputs[::order])
            differs += [] if np.allclose(ratios.astype(float), 1) else ["voxel_size"]
        # Cells that record nothing, such as a layer's outputs, are numbered as the input is.
        if "shift" in theirs or ("shift" in ours and "origin" in theirs):
            shifts = ours.get("shift", 0) * outputs, theirs.get("shift", 0) * inputs
            differs += [] if np.array_equal(*shifts) else ["shift"]
        if differs:
            name = differs[0]
            raise DataError(
                f"They have the {name} {theirs.get(name, 0)} and the input has {ours.get(name, 0)}, which at "
                f"the stride {list(self._geometry.stride)} do not line up.",
                "Make both from one range, with voxel sizes in the ratio of the stride, and shift neither.",
                _PLACE,
            )

    def levels(self, level: Level, voxels: Prepared, batch_size: int | None) -> tuple[Level, Level]:
        """The level of the input `voxels` and that of these cells, with one number of frames.

        Cells with no grid of their own get the layer's usual output grid, enlarged to hold them.
        """
        if not self._were_shifted:
            self._check_lined_up(voxels)
        if voxels.batch_ids is not None or voxels.frame_values:  # They describe just so many frames.
            batch_size = level.batch_size
        cells, grid = self._cells, None if self._inferred else self._cells.spatial_shape
        try:
            onto = Level.of(cells.coords, grid, cells.batch_size if batch_size is None else batch_size)
            frames, shape = max(level.batch_size, onto.batch_size), onto.shape
            if grid is None and any(level.shape):
                shape = tuple(
                    map(max, shape, map(self._geometry.output_size, range(len(shape)), level.shape))
                )
            check_grid(inputs := (frames, *level.shape), "grid (batch first)")
            check_grid(outputs := (frames, *shape), "output grid (batch first)")
            check_rows_of(onto := replace(onto, extents=outputs))
        except DataError as error:
            raise error.at(_PLACE).with_remedy(
                lambda option: (
                    "Give distinct cells within their grid and the input's frames. "
                    f"Negative ones need {option('shift', True)}."
                )
            ) from None
        return replace(level, extents=inputs), onto


def _same(one: object, other: object) -> bool:
    return one is None or other is None or np.array_equal(one, other)  # type: ignore[arg-type]


def _bounds(voxels: Prepared) -> np.ndarray:
    """Each axis's minimum and maximum, as Python integers; nothing if there are no rows."""
    axes = to_host(voxels.coords)[:, 1:]
    return np.array([axes.min(axis=0).tolist(), axes.max(axis=0).tolist()] if len(axes) else [], object)


def _moved(voxels: Prepared, low: np.ndarray, bounds: np.ndarray, fixed_grid: bool) -> Prepared:
    """`shifted` by `low`, which may lie below anything that the rows' own type can hold."""
    rows = to_host(voxels.coords)
    wide = rows if rows.dtype == np.uint64 and min(low) >= 0 else rows.astype(np.int64)
    moved = shifted(replace(voxels, coords=wide), fixed_grid, np.array([low, *bounds[1:]]))
    if rows.dtype != np.int64:  # The paddle layout takes its dtype from the coordinates.
        moved = replace(moved, coords=moved.coords.astype(np.int32))
    return replace(moved, coords=beside(moved.coords, voxels.coords))
