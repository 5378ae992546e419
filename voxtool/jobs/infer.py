"""The `infer` command's job."""

import os
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache
from typing import Any, ClassVar

from voxtool.backends.device import Device
from voxtool.core.errors import FileError
from voxtool.core.limits import format_shape
from voxtool.core.results import Inferred
from voxtool.inputs import Reading
from voxtool.inputs.address import Address
from voxtool.inputs.interpret.arrays import fingerprint
from voxtool.jobs.intake import IntakeJob
from voxtool.jobs.job import Loaded, Outcome
from voxtool.jobs.network import preset_grid
from voxtool.models import read_model
from voxtool.networks.config import Config
from voxtool.networks.model.loaded import LoadedModel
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


@lru_cache(maxsize=1)
def _on_device(path: str, checksum: str, device: Device) -> LoadedModel:
    found, saved = (checksum, _latest[checksum]) if checksum in _latest else _read(path)
    if found != checksum:
        raise FileError("The model has changed since the command began.", "Run the command again.", path)
    return LoadedModel(saved, device)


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

    def count_frames(self, address: Address) -> int:
        return self.intake.count_frames(address, preset=preset_grid(self.network))

    def read(self, address: Address) -> Loaded[Reading]:
        reading = replace(self.intake.read(address, preset=preset_grid(self.network)), labels=None)
        options = {"model": os.path.basename(self.model), "classes": self.classes or None}
        reading = replace(reading, source_checksum=fingerprint(reading.source_checksum, self.checksum))
        return self._loaded(reading, self.intake.reading, options | self.intake.options())

    def _compute(self, data: Reading, device: Device) -> Outcome:
        taken = self.intake.prepare(data, device, self.network.voxels)
        model = _on_device(self.model, self.checksum, device)
        result = model.of_voxels(taken.voxels, taken.inferred, self.classes)
        outputs = {name: _describe(each) for name, each in (result.outputs or {"": result}).items()}
        summary = {"model": self.network.name, "voxels_in": len(taken.voxels.coords), "results": outputs}
        result = replace(result, attrs={**result.attrs, "model_checksum": self.checksum})
        return Outcome(result, {**taken.summary, "frames": result.batch_size, **summary})


def _describe(result: Inferred) -> str:
    arrays: dict[str, Any] = {name: getattr(result, name) for name in ("features", "labels", "dense")}
    name, array = next((name, array) for name, array in arrays.items() if array is not None)
    grid = f", on the grid {format_shape(result.spatial_shape)}" if result.spatial_shape else ""
    return f"{name} {list(array.shape)} {array.dtype}{grid}"
