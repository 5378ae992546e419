"""A saved model on a device, to be called on points or voxels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np

from voxtool.backends.arrays import beside, on_gpu, operands, to_host
from voxtool.backends.device import Device
from voxtool.core.arguments import flag
from voxtool.core.dtypes import check_dtype, kind_of
from voxtool.core.errors import DataError
from voxtool.core.geometry import Shape
from voxtool.core.results import Array, Inferred, Prepared
from voxtool.networks import check_same_cells
from voxtool.networks.config import Config
from voxtool.networks.fixed import why_not_points
from voxtool.networks.levels import check_axes
from voxtool.networks.model import FLOATS, Value, cpu
from voxtool.networks.model.saved import SavedModel
from voxtool.networks.model.signed import Placement
from voxtool.networks.points import readings_in, voxelize_any
from voxtool.ops.rulebook import Level
from voxtool.ops.rulebook.preparing import adopted, operands_of, with_batch
from voxtool.ops.sources import has_inferred_grid, unpack
from voxtool.ops.voxelize.per_point import is_frame_list

_OF_POINTS = ("point_voxels", "point_batch", "core", "source_rows")
_KEPT_ATTRS = ("origin", "voxel_size", "axes", "cylindrical", "shift", "fitted")
"""What is still true of the input's voxels once they have other features."""


def check_same_xyz(config: Config, attrs: Mapping[str, Any]) -> None:
    """Refuse the features of voxels that were made with another `xyz` than the model's. They would fit."""
    if (options := config.voxel_options) and "voxel_size" in attrs and attrs.get("xyz") != options.xyz:
        found, wanted = attrs.get("xyz", "absolute"), options.xyz or "absolute"
        raise DataError(
            f"The voxels were made with xyz {found}, but {config.name} takes {wanted}.",
            lambda option: f"Give it the points, or give the right ones as {option('features')}.",
        )


class LoadedModel:
    """What `load_model` returns. Calls from several threads or streams take turns."""

    device: str
    """`cpu` or `cuda:N`."""
    channels: int
    """The columns that points must have, x, y and z included, or the features of voxels."""

    def __init__(self, saved: SavedModel, device: Device) -> None:
        self._saved, self._device, config = saved, device, saved.config
        self.device, self.channels = device.name, saved.stored.channels
        self._runner: Any = None
        if device.gpu is not None:
            self._runner = import_module("voxtool.networks.model.cuda_runner").Runner(saved)
        self._plans_points = bool(self._runner) and not why_not_points(config)
        self._plans_points &= saved.stored.input_dtype == "float32" and self.channels >= 3
        self._grids = saved.grids(config.shape) if config.shape else {}

    def __reduce__(self) -> tuple[Any, ...]:
        return LoadedModel, (self._saved, self._device)

    def __call__(self, points: Any, features: Array | None = None, *, classes: bool = False) -> Inferred:
        """Run the model. The result is on the GPU if the input is, and else in NumPy arrays.

        Args:
            points: Floats `[N, C]` or `[B, N, C]`, a list of frames, or a `Reading`. Or voxels: a result, a
                sparse tensor, or integers `[N, 1 + D]` with the batch column first.
            features: Those of integer voxels, or further columns of points.
            classes: Give each row's largest channel as `labels`, in place of the features. A row whose
                largest score is NaN or infinite, as next to a NaN feature, gets -1.
        """
        classes, voxels = flag("classes", classes), None
        if hasattr(points, "coordinate_map_key"):  # MinkowskiEngine's tensor.
            if set(points.tensor_stride) != {1}:
                raise DataError(
                    f"The input's tensor_stride is {points.tensor_stride}, but a saved model's input has 1.",
                    "Divide the coordinates by it.",
                )
            points, features = points.C, points.F.detach() if features is None else features
        if not ((readings := readings_in(points)) and readings[0].is_points) and not is_frame_list(points):
            if isinstance(points, list | tuple) and points and hasattr(points[0], "coords"):
                raise DataError("A list of frames is for points.", "Join voxels with voxtool.collate.")
            if (voxels := unpack(points)) is None:
                with operands(points) as (array,):
                    check_dtype(array, "Points", "iuf")
                    if kind_of(array.dtype) != "f":
                        voxels = Prepared(coords=points)
                    elif features is None and self._suits_plan(array):
                        return self._from_planned_points(array, classes)
        if voxels is None:
            return self._from_points(points, features, classes)
        check_same_cells(self._saved.config, voxels)
        if features is None:
            check_same_xyz(self._saved.config, voxels.attrs)
        inferred = voxels.spatial_shape is voxels.shape is None or has_inferred_grid(points, voxels)
        voxels = replace(voxels, features=voxels.features if features is None else features, labels=None)
        with operands_of(voxels) as arrays:
            return self.of_voxels(
                with_batch(adopted(voxels, arrays), self._saved.config.dims), inferred, classes
            )

    def _suits_plan(self, points: Array) -> bool:
        return self._plans_points and points.dtype == np.float32 and points.shape[1:] == (self.channels,)

    def _from_planned_points(self, points: Array, classes: bool) -> Inferred:
        """One graph does everything, voxelizing included."""
        if not on_gpu(points):
            with self._device.current():
                return self._from_planned_points(self._device.put(points), classes).map_arrays(to_host)
        self._check_device(points)
        outputs, coords, per_point = self._runner.of_points(points, classes)
        config = self._saved.config
        assert config.voxel_options
        attrs = {"origin": config.origin, "voxel_size": config.voxel_options.voxel_size, "axes": config.axes}
        voxels = Prepared(coords=None, batch_size=1, attrs=attrs, **per_point)
        return self._result(outputs, coords, self._grids, voxels)

    def _from_points(self, points: Any, columns: Any, classes: bool) -> Inferred:
        config = self._saved.config
        if config.voxel_options is None:
            raise DataError(
                f"Floats are points, but {config.name} was saved with no voxel_size.",
                "Give it voxels, or save it again with a voxel_size.",
            )
        features = True if columns is None else columns
        voxels = unpack(voxelize_any(points, config.voxel_options, None, None, config.shape, features, None))
        assert voxels
        with operands(voxels.coords):
            return self.of_voxels(voxels, True, classes)

    def _check_device(self, array: Array) -> None:
        if array.data.device_id != self._device.gpu:
            found = f"cuda:{array.data.device_id}"
            raise DataError(
                f"The input is on {found}, but the model is on {self.device}.",
                f"Load the model with device={found!r}.",
            )

    def of_voxels(self, voxels: Prepared, inferred: bool, classes: bool) -> Inferred:
        """The result for voxels from `operands`, where they are. `inferred` says that no grid was stated."""
        if on_gpu(voxels.coords):
            self._check_device(voxels.coords)
        elif self._runner:
            with self._device.current():
                arrays = map(self._device.put, self._arrays(voxels))
                return self.of_voxels(adopted(voxels, [*arrays, None]), inferred, classes).map_arrays(to_host)
        saved, (coords, features) = self._saved, self._arrays(voxels)
        placement = None
        if saved.period:
            check_axes(saved.config, coords)
            placement = Placement(voxels, saved.period, saved.steps)
            coords, inferred = placement.coords, True
        level, is_open = self._level(coords, None if inferred else voxels.spatial_shape, voxels.batch_size)
        if self._runner:
            outputs, cells = self._runner.of_voxels(level, features, classes, is_open)
        else:
            model = saved.model(level.extents, classes)
            found, cells = cpu.run(model, level, features)
            outputs = list(zip(model.outputs, found, strict=True))
        voxels = replace(voxels, batch_size=level.batch_size)
        return self._result(outputs, cells, self._grids or saved.grids(level.shape), voxels, placement)

    def _arrays(self, voxels: Prepared) -> tuple[Array, Array]:
        """The coordinates, and the features as `[N, channels]`. Voxels with none get ones, as in `tensor`."""
        rows, features = len(voxels.coords), voxels.features
        if features is None and self.channels == 1:
            features = beside(np.ones((rows, 1), np.float32), voxels.coords)
        found = 0 if features is None else int(np.prod(features.shape[1:]))
        if features is None or found != self.channels:
            names = voxels.attrs.get("feature_names")
            raise DataError(
                f"{self._saved.config.name} takes {self.channels} features, but the input has {found}"
                + (f": {', '.join(names)}." if names else "."),
                lambda option: (
                    "Give the columns that the model was trained on, in their order. Those of points begin "
                    f"with x, y and z. When a file is read, {option('features')} picks the others."
                ),
            )
        check_dtype(features, "Features", "biuf")
        if features.shape[:1] != (rows,):
            raise DataError(
                f"There are {rows:,} voxels, but features of shape {features.shape}.", "Give a row for each."
            )
        return voxels.coords, features.reshape(rows, found)

    def _level(self, coords: Array, stated: Shape | None, batch_size: int | None) -> tuple[Level, bool]:
        """The input on its grid, and whether any larger grid would give the same."""
        saved, batch_size = self._saved, batch_size if len(coords) else batch_size or 1
        check_axes(saved.config, coords)
        level = Level.of(coords, saved.config.shape, batch_size)
        if saved.config.shape:
            return level, False
        if stated and all(stated):
            return Level.of(coords, stated, level.batch_size), False
        return level.on_grid(saved.open_grid(level.shape)), True

    def _result(
        self,
        outputs: Sequence[tuple[Value, Array]],
        coords: Mapping[int, Array],
        grids: Mapping[int, Shape],
        voxels: Prepared,
        placement: Placement | None = None,
    ) -> Inferred:
        parts: list[dict[str, Any]] = []
        attrs = {name: voxels.attrs[name] for name in _KEPT_ATTRS if name in voxels.attrs}
        for value, array in outputs:
            fields: dict[str, Any] = {"dense": array}
            if value.level is not None:
                fields = (
                    {"features": array} if value.dtype in FLOATS else {"labels": array.reshape(len(array))}
                )
                fields |= {"coords": coords[value.level], "spatial_shape": grids[value.level]}
                if placement:
                    fields |= placement.fields(value.level, coords[value.level], grids[value.level])
            if value.level == 0:
                fields |= {name: getattr(voxels, name) for name in _OF_POINTS}
                fields |= {"inverse": voxels.input_inverse, "attrs": attrs}
            parts.append(fields | {"batch_size": voxels.batch_size})
        if len(parts) > 1:
            names = self._saved.output_names
            parts = [{"outputs": {name: Inferred(**part) for name, part in zip(names, parts, strict=True)}}]
        if (
            len(outputs) > 1 or outputs[0][0].level != 0
        ):  # The cells are not the input's, but follow from them.
            of_input = {f"input_{name}": value for name, value in attrs.items() if name != "fitted"}
            parts[0]["attrs"] = of_input | parts[0].get("attrs", {})
        return Inferred(**parts[0], batch_ids=voxels.batch_ids, frame_values=voxels.frame_values)
