"""The `infer` command's job."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache
from typing import Any, ClassVar

from voxtool.backends.device import Device
from voxtool.core.errors import FileError, OptionError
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
    checksum: str = field(init=False)
    """The model's. It counts as part of the input, so a changed model makes an output out of date."""
    network: Config = field(init=False, repr=False)
    products: float = field(init=False, repr=False)
    """About how many multiplications the model spends on each of its input's voxels."""

    def __post_init__(self) -> None:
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

    def some_model(self) -> Model:
        """The model, on a grid that suits it."""
        saved = _saved(self.model, self.checksum)
        return saved.model(saved.some_extents, self.classes)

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

    def identified(self, reading: Reading) -> Loaded[Reading]:
        reading = replace(reading, labels=None)
        options = {"model": os.path.basename(self.model), "classes": self.classes or None}
        reading = replace(reading, source_checksum=fingerprint(reading.source_checksum, self.checksum))
        return self._loaded(reading, self.intake.reading, options | self.intake.options())

    def _compute(self, data: Reading, device: Device) -> Outcome:
        if self.read_options.features is None:
            check_same_xyz(self.network, data.attrs)
        taken = self.intake.prepare(data, device, self.network.voxels)
        model = _on_device(self.model, self.checksum, device)
        voxels, inferred = taken.voxels, taken.inferred
        if inferred and not self.network.shape and (span := self._scene_span(data)):
            grid = _saved(self.model, self.checksum).open_grid(span)
            voxels, inferred = replace(voxels, spatial_shape=grid), False
        outputs = describe_outputs(result := model.of_voxels(voxels, inferred, self.classes))
        summary = {"model": self.network.name, "voxels_in": len(taken.voxels.coords), "results": outputs}
        result = replace(result, attrs={**result.attrs, "model_checksum": self.checksum})
        return Outcome(result, {**taken.summary, "frames": result.batch_size, **summary})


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
