"""How many axes the coordinates have, and on what grid they lie."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from voxtool.core.errors import DataError, OptionError
from voxtool.core.geometry import Shape, per_axis
from voxtool.core.limits import MAX_DIMS
from voxtool.inputs.interpret.arrangement import Arrangement
from voxtool.inputs.interpret.rows import Rows
from voxtool.inputs.options import NO_PRESET, PresetGrid, ReadOptions, advice
from voxtool.inputs.tree import Entry

GridSource = Literal["option", "preset", "attribute", "inferred"]
Stated = tuple[str, int] | None
"""Which option calls for a number of axes, in `advice`'s braces, and that number."""
_OVERRIDE = advice("To overrule the file, give both {dims} and {shape}.")


@dataclass(frozen=True)
class Recorded:
    """What a file's attributes say about some coordinates."""

    name: str | None = None
    """`spatial_shape` or `shape`."""
    sizes: Shape = ()
    is_own: bool = False
    """Whether the grid is on the coordinates themselves, and not on a group above them."""
    batch_size: int | None = None
    attrs: dict[str, Any] = field(default_factory=dict)
    """Where the grid lies in space, and what the features are called."""

    def dims(self, columns: int) -> int | None:
        """The number of spatial axes, where the attribute fixes it."""
        return len(self.sizes) if self.name == "spatial_shape" or 0 < len(self.sizes) == columns - 1 else None

    def covers(self, rows: Rows) -> bool:
        """Whether `rows` are this grid's voxels. A group's grid says nothing of points stored in it too."""
        if self.is_own or not (self.sizes and rows.count and 0 <= rows.width - len(self.sizes) <= 1):
            return self.is_own
        axes = [axis for block in rows.blocks for axis in block.T][-len(self.sizes) :]
        inside = (axis.min() >= 0 and extent(axis) <= n for axis, n in zip(axes, self.sizes, strict=True))
        return rows.are_whole and all(inside)

    def __str__(self) -> str:
        return f"the attribute {self.name} = {list(self.sizes)}"


def _numbers(value: Any) -> list[float] | None:
    """An attribute's numbers, even if they are stored as text such as `(41, 1600, 1408)`."""
    if isinstance(value, list) and len(value) == 1:
        return _numbers(value[0])
    if isinstance(value, str):
        value = re.split(r"[\s,;x]+", value.removeprefix("torch.Size").strip(" \t\n()[],"))
    try:
        array = np.asarray(value).ravel()
        numbers = array.tolist() if array.dtype.kind in "iuf" else [float(item) for item in array.tolist()]
    except (ValueError, TypeError):
        return None
    return numbers if numbers and np.isfinite(numbers).all() else None


def _sizes(value: Any) -> Shape | None:
    numbers = _numbers(value)
    return tuple(map(int, numbers)) if numbers and all(n >= 0 and n == int(n) for n in numbers) else None


def _placement(holders: Sequence[Entry]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for holder in reversed(holders):
        for name in ("origin", "voxel_size"):
            value = holder.attribute(name)
            if value is not None and len(numbers := _numbers(value) or ()) in (1, 3):
                found[name] = tuple(map(float, numbers)) * (3 // len(numbers))
        if (axes := holder.attribute("axes")) in ("zyx", "xyz"):
            found["axes"] = axes
        if holder.attribute("cylindrical") is True:
            found["cylindrical"] = True
        if (fitted := holder.attribute("fitted")) in ("grid", "origin"):
            found["fitted"] = fitted
    return found


def read_recorded(plan: Arrangement) -> Recorded:
    """What the file's attributes say about the coordinates."""
    entry, features = plan.entry, plan.features[0] if plan.features else None
    picked = [int(part.name) for part in plan.parts if plan.stored_width]
    recorded = _nearest(entry, [entry, *plan.parts[:1]])
    sizes = recorded.sizes
    columns = plan.stored_width if picked else plan.width + bool(plan.batch or plan.is_stacked)
    if recorded.name == "shape" and features and sizes[columns:] == (features.shape or ())[1:]:
        sizes = sizes[:columns]  # a sparse tensor's shape ends with its features' axes
    in_result = bool(entry.parent and entry.parent.is_result)
    if picked and (in_result or recorded.name == "shape") and len(sizes) == columns:
        sizes = tuple(sizes[index] for index in picked)
    elif picked and in_result and len(sizes) == columns - 1:
        sizes = tuple(sizes[index - 1] for index in picked if index)
        if [index for index in picked if index] != list(range(1, columns)):
            # All but the features' names describe other axes.
            kept = {name: value for name, value in recorded.attrs.items() if name == "feature_names"}
            recorded = replace(recorded, attrs=kept)
    return replace(recorded, sizes=sizes)


def _nearest(entry: Entry, own: list[Entry]) -> Recorded:
    """The attributes on `own`, else on the group of `entry`, else on the root."""
    holders = [*own, *dict.fromkeys(n for n in (entry.parent, entry.root) if n and n is not entry)]
    attrs = _placement(holders)
    if (group := entry.parent) and group.is_result:
        if group.attribute("kind") == "coalesce" and group.attribute("spatial_shape"):
            own = [group]  # its input had this many axes and no batch column
        holders = own
        on_input_grid = entry.name == "coords" or group.attribute("mode") == "submanifold"
        attrs = _placement([entry, group]) if on_input_grid else {}
        if not on_input_grid and group.attribute("fitted") == "grid":
            attrs["fitted"] = "grid"
        if on_input_grid and (shift := group.attribute("shift")):
            attrs["shift"] = shift
        if entry.name == "coords" and (names := group.attribute("feature_names")):
            attrs["feature_names"] = names
        if entry.name == "coords" and (xyz := group.attribute("xyz")):
            attrs["xyz"] = xyz
    for holder in holders:
        for name in ("spatial_shape", "shape"):
            if (value := holder.attribute(name)) is None:
                continue
            sizes = _sizes(value)
            if sizes is None and name == "spatial_shape":
                sizes = ()  # an error, but only if it comes to be used
            if sizes is not None and not (name == "shape" and _is_array_shape(sizes, entry)):
                batch_size = _sizes(holder.attribute("batch_size")) or (None,)
                return Recorded(name, sizes, holder in own, batch_size[0], attrs)
    return Recorded(attrs=attrs)


def _is_array_shape(sizes: Shape, entry: Entry) -> bool:
    """Some programs note an array's own shape on it. That is no grid, unless it could be one."""
    could_be_grid = entry.dtype.kind != "f" and min(sizes) - 1 <= len(sizes) <= min(sizes) and max(sizes) < 16
    return sizes == entry.shape and not could_be_grid


def _check_preset(recorded: Recorded, preset: PresetGrid) -> None:
    """Refuse voxels that were made for another grid than the network's."""
    for name in ("voxel_size", "origin", "axes"):
        stored, wanted = recorded.attrs.get(name), getattr(preset, name)
        if stored is None or wanted is None or stored == wanted:
            continue
        if name == "axes" or len(wanted) not in (1, 3) or not np.allclose(stored, wanted, 1e-6, 1e-9):
            remedy = "Start from the points, or give the file's own voxel options, or its grid with {shape}."
            raise DataError(f"Its voxels have {name} {stored}, not the network's {wanted}.", advice(remedy))


def stated_dims(options: ReadOptions, given: Mapping[str, Sequence[int]], preset: PresetGrid) -> Stated:
    """The number of axes that the options call for."""
    lists = {"shape": options.shape or (), **given}
    stated = [("{dims}", options.dims)] if options.dims else []
    stated += [(f"{{{name}}}", len(values)) for name, values in lists.items() if values and len(values) > 1]
    stated += [("the network", dims)] if (dims := preset.dims or len(preset.shape or ())) else []
    for name, count in stated:
        if count != stated[0][1]:
            cause = advice(f"{stated[0][0]} is for {stated[0][1]} axes, but {name} is for {count}.")
            raise OptionError(cause, "Give one value for all axes, or one per axis.")
    return stated[0] if stated else None


def settle_dims(columns: int, has_batch: bool, recorded: Recorded, stated: Stated) -> int:
    """D, for rows of `columns` values. If `has_batch`, the first is known to be the batch."""
    if (fixed := recorded.dims(columns)) == 0:
        raise DataError("The attribute spatial_shape is not a list of sizes.", _OVERRIDE)
    if fixed and stated and stated[1] != fixed:
        cause = f"It is {fixed}-D, by {recorded}, but {stated[0]} is for {stated[1]} axes."
        raise DataError(advice(cause), _OVERRIDE)
    dims = fixed or (stated[1] if stated else min(columns - has_batch, 3))
    if columns != dims + 1 and (columns != dims or has_batch):
        why = recorded if fixed else stated[0] if stated else "default"
        cause = f"It has {columns - has_batch} columns{' besides the batch' * has_batch}, but the grid is "
        cause += f"{dims}-D (by {why}), which takes {dims}, or {dims + 1} with the batch first."
        remedy = advice("Give {dims}, choose {columns}, or give {voxel_size} for points.")
        raise DataError(advice(cause), _OVERRIDE if fixed else remedy)
    if dims > MAX_DIMS:
        cause = f"It has {dims} spatial axes; the limit is {MAX_DIMS}."
        raise DataError(cause, advice("Choose fewer with {columns}."))
    return dims


def extent(column: np.ndarray) -> int:
    """The size that just holds a column's values."""
    return int(column.max(initial=0)) + 1 if len(column) else 0


def given_grid(options: ReadOptions, preset: PresetGrid, dims: int) -> tuple[Shape, GridSource] | None:
    """The grid that the user or the network asks for."""
    if options.shape:
        return per_axis("shape", options.shape, dims, 0), "option"
    return (preset.shape, "preset") if preset.shape else None


def settle_grid(
    coords: np.ndarray, recorded: Recorded, options: ReadOptions, columns: int, preset: PresetGrid = NO_PRESET
) -> tuple[Shape, GridSource]:
    """The size of each column of `coords`, which were the last of `columns` in the file."""
    if not options.shape:
        _check_preset(recorded, preset)
    if given := given_grid(options, preset, dims := coords.shape[1]):
        return given
    if not recorded.name:
        return tuple(map(extent, coords.T)), "inferred"
    if len(recorded.sizes) not in (dims, columns):
        cause = f"It has {columns} columns, which does not suit {recorded}."
        raise DataError(cause, advice("Give the grid with {shape}."))
    return recorded.sizes[-dims:], "attribute"
