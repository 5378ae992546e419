"""The `infer` command's job."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache
from math import isfinite, prod
from operator import gt
from typing import Any, ClassVar

import numpy as np

from voxtool.backends.arrays import to_host
from voxtool.backends.device import Call, Device
from voxtool.core.errors import DataError, FileError, OptionError
from voxtool.core.failures import blaming
from voxtool.core.geometry import Shape
from voxtool.core.limits import format_shape
from voxtool.core.results import Inferred
from voxtool.inputs import Reading
from voxtool.inputs.address import Address
from voxtool.inputs.interpret.arrays import fingerprint
from voxtool.inputs.interpret.coordinates import NeedsVoxelSizeError
from voxtool.jobs.intake import IntakeJob
from voxtool.jobs.job import Loaded, Outcome
from voxtool.jobs.network import preset_grid
from voxtool.jobs.scenes.pieces import finite_rows
from voxtool.models import read_model
from voxtool.networks.config import Config
from voxtool.networks.model import Model
from voxtool.networks.model.loaded import LoadedModel, check_same_xyz
from voxtool.networks.model.reach import halo_of_model
from voxtool.networks.model.saved import SavedModel

_latest: dict[str, SavedModel] = {}
"""The last model that this process read, by its checksum. Jobs travel between processes without weights."""


def _read(path: str) -> tuple[str, SavedModel]:
    """A model, after the checksum of all that affects its results."""
    stored = (saved := read_model(path)).stored
    parts = [getattr(stored, item.name) for item in fields(stored) if item.name not in ("attrs", "weights")]
    parts = [each for each in parts if each is not None]
    checksum = fingerprint(*parts, *(each for item in sorted(stored.weights.items()) for each in item))
    _latest.clear()
    _latest[checksum] = saved
    return checksum, saved


def _saved(path: str, checksum: str) -> SavedModel:
    found, saved = (checksum, _latest[checksum]) if checksum in _latest else _read(path)
    if found != checksum:
        raise FileError("The model has changed since the command began.", "Run the command again.", path)
    return saved


@lru_cache(maxsize=1)
def _on_device(path: str, checksum: str, device: Device) -> LoadedModel:
    return LoadedModel(_saved(path, checksum), device)


@dataclass(frozen=True, kw_only=True)
class InferJob(IntakeJob):
    """A saved model's result, from points or voxels."""

    kind: ClassVar[str] = "infer"
    model: str
    classes: bool = False
    fill_nan: float | None = None
    """The value that stands in for a feature that is NaN."""
    checksum: str = field(init=False)
    """The model's. It counts as part of the input, so a changed model makes an output out of date."""
    network: Config = field(init=False, repr=False)
    products: float = field(init=False, repr=False)
    """About how many multiplications the model spends on each of its input's voxels."""

    def __post_init__(self) -> None:
        if not isfinite(self.fill_nan or 0):
            raise OptionError(f"--fill-nan cannot be {self.fill_nan}.", "Give a finite number, such as 0.")
        checksum, saved = _read(self.model)
        saved.model(saved.some_extents, self.classes)  # It may have no classes.
        vars(self).update(checksum=checksum, network=saved.config, products=saved.products_per_voxel())

    @property
    def option_files(self) -> tuple[Address, ...]:
        return (Address.parse(self.model),)

    @property
    def purpose(self) -> dict[str, Any]:
        takes_points = self.network.voxel_options is not None
        return super().purpose | {"preset": preset_grid(self.network), "floats_are_points": takes_points}

    @property
    def voxel_settings(self) -> Mapping[str, Any]:
        return self.network.voxels

    def saved(self) -> SavedModel:
        """The model's file, as it was when the command began."""
        return _saved(self.model, self.checksum)

    def some_model(self) -> Model:
        """The model, on a grid that suits it."""
        saved = self.saved()
        return saved.model(saved.some_extents, self.classes)

    def period(self, dims: int) -> Shape | None:
        return self.network.chain.period(dims)

    def halo(self, dims: int) -> Shape:
        return halo_of_model(self.some_model())

    def check_tiles(self) -> None:
        halo_of_model(model := self.some_model())
        if any(each.level for each in model.outputs):
            raise OptionError(
                f"{self.network.name} gives other voxels than its input's, which no one tile owns.",
                "Make one result for the whole scene, with `voxtool infer --tile`.",
            )

    def _in_scene(self, result: Any, reading: Reading) -> Any:
        if not result.outputs:
            return super()._in_scene(result, reading)
        return replace(
            result, outputs={name: self._in_scene(each, reading) for name, each in result.outputs.items()}
        )

    def read(self, address: Address) -> Loaded[Reading]:
        try:
            return super().read(address)
        except NeedsVoxelSizeError as error:
            remedy = f"Voxelize it first, or save {self.network.name} again with a voxel_size."
            raise error.with_remedy(remedy) from None

    def _check_halo(self, reading: Reading) -> None:
        """Refuse a stored tile whose own voxels would get other results than in the whole scene."""
        if reading.halo is None:
            return
        try:
            needed = self.halo(len(reading.halo))
        except OptionError:  # A dense output is of the tile alone, and promises nothing about the scene.
            return
        if any(map(gt, needed, reading.halo)):
            raise DataError(
                f"It is a tile with a halo of {format_shape(reading.halo)}, but {self.network.name} needs "
                f"{format_shape(needed)}, so the results would have seams.",
                f"Cut the scene again with --halo {max(needed)}, or run the model on the scene with --tile.",
            )

    def identified(self, reading: Reading) -> Loaded[Reading]:
        self._check_halo(reading)
        reading = replace(reading, labels=None)
        options: dict[str, Any] = {"model": os.path.basename(self.model), "classes": self.classes or None}
        options["fill_nan"] = self.fill_nan
        reading = replace(reading, source_checksum=fingerprint(reading.source_checksum, self.checksum))
        return self._loaded(reading, self.intake.reading, options | self.intake.options())

    def compute_through(self, loaded: Loaded[Reading], call: Call) -> Outcome:
        outcome = super().compute_through(loaded, call)
        with blaming(loaded.name):
            self._check_labels(outcome.result, loaded.data)
        return outcome

    def _check_labels(self, result: Any, reading: Reading) -> None:
        """Refuse a result in which a voxel has no class. Scores that are NaN speak for themselves."""
        labels = (each.labels for each in outputs_of(result).values() if each.labels is not None)
        if not any((to_host(each) < 0).any() for each in labels):
            return
        cause = f"{self.network.name} gives some voxels no class, since"
        if self.fill_nan is None and (names := _columns_with_nan(reading)):
            raise DataError(
                f"{cause} the input has NaN or empty values in {', '.join(names)}.",
                "Give those a value with --fill-nan, such as --fill-nan 0.",
            )
        raise DataError(
            f"{cause} their scores are NaN or infinite.",
            "Check that the features are finite, and of the size that the model was trained on. Map "
            "coordinates need a model that was saved with xyz offset or none, and float16 ends at 65,504.",
        )

    def _compute(self, data: Reading, device: Device) -> Outcome:
        if self.fill_nan is not None:
            data = _with_nan_filled(data, self.fill_nan)
        if self.read_options.features is None:
            check_same_xyz(self.network, data.attrs)
        taken = self.intake.prepare(data, device, self.network.voxels, period=self.period)
        model = _on_device(self.model, self.checksum, device)
        voxels, inferred = taken.voxels, taken.inferred
        if inferred and not self.network.shape and (span := self._scene_span(data)):
            grid = self.saved().open_grid(span)
            voxels, inferred = replace(voxels, spatial_shape=grid), False
        outputs = describe_outputs(result := model.of_voxels(voxels, inferred, self.classes))
        summary = {"model": self.network.name, "voxels_in": len(taken.voxels.coords), "results": outputs}
        result = replace(result, attrs={**result.attrs, "model_checksum": self.checksum})
        return Outcome(result, {**taken.summary, "frames": result.batch_size, **summary})


def _columns_with_nan(reading: Reading) -> list[str]:
    """The names of the features that are NaN in some row. A point with no position does not count."""
    table = reading.coords[finite_rows(reading.coords)] if reading.is_points else reading.features
    if table is None:
        return []
    columns = np.flatnonzero(np.isnan(table.reshape(len(table), prod(table.shape[1:]))).any(axis=0))
    names = dict(enumerate(reading.feature_names or ()))
    return [names.get(column, f"column {column}") for column in columns.tolist()]


def _with_nan_filled(reading: Reading, value: float) -> Reading:
    """A point's x, y and z stay NaN, so that it is still dropped."""
    name, first = ("coords", 3) if reading.is_points else ("features", 0)
    if (table := getattr(reading, name)) is None or not (missing := np.isnan(table)).any():
        return reading
    missing[..., :first] = False
    filled: dict[str, Any] = {name: np.where(missing, value, table).astype(table.dtype, copy=False)}
    return replace(reading, categories=reading.categorical, **filled)


def outputs_of(result: Inferred) -> Mapping[str, Inferred]:
    """A model's outputs by name, which is empty if there is only one."""
    return result.outputs or {"": result}


def describe_outputs(result: Inferred) -> dict[str, str]:
    """Each output in a few words."""
    return {name: _describe(each) for name, each in outputs_of(result).items()}


def _describe(result: Inferred) -> str:
    arrays: dict[str, Any] = {name: getattr(result, name) for name in ("features", "labels", "dense")}
    name, array = next((name, array) for name, array in arrays.items() if array is not None)
    grid = f", on the grid {format_shape(result.spatial_shape)}" if result.spatial_shape else ""
    return f"{name} {list(array.shape)} {array.dtype}{grid}"
