"""The `network` command's job."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from voxtool.backends.device import Device
from voxtool.inputs import PresetGrid, Reading
from voxtool.inputs.address import Address
from voxtool.jobs.devices import PER_MERGED_ROW, rulebook_saving
from voxtool.jobs.intake import Intake, IntakeJob
from voxtool.jobs.job import Loaded, Outcome
from voxtool.jobs.rulebook import describe_rulebook
from voxtool.networks import network_on
from voxtool.networks.config import Config, load_config


def configure(preset: str | None, config: str | None, intake: Intake) -> Config:
    """A preset or a network file, with its voxel settings overridden by the options that were given."""
    return load_config(preset, config).override(shape=intake.reading.shape, **intake.voxels.given())


def preset_grid(network: Config) -> PresetGrid:
    """What a network says about the grid, for the readers."""
    size = network.voxels.get("voxel_size")
    return PresetGrid(network.dims, network.shape, size, network.origin, network.axes)


def network_saving(network: Config, voxels: float, dims: int | None = None) -> float:
    """The seconds saved on a network's rulebooks."""
    levels, total = {0: voxels}, 0.0
    for step in network.chain.steps_for(network.dims or dims or 3):
        if step.inverse_of is None:
            saving, levels[step.target] = rulebook_saving(step.geometry, levels[step.source])
            total += saving
    return total


@dataclass(frozen=True, kw_only=True)
class NetworkJob(IntakeJob):
    """Every layer's rulebook, from voxels or points."""

    kind: ClassVar[str] = "network"
    preset: str | None = None
    config: str | None = None
    layout: str = "pairs"
    network: Config = field(init=False)
    """Loaded once, so that every file of a batch gets the same network."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "network", configure(self.preset, self.config, self.intake))

    @property
    def option_files(self) -> tuple[Address, ...]:
        return (Address(Path(self.config)),) if self.config else ()

    def count_frames(self, address: Address) -> int:
        return self.intake.count_frames(address, preset=preset_grid(self.network))

    def read(self, address: Address) -> Loaded[Reading]:
        reading = self.intake.read(address, preset=preset_grid(self.network))
        options = {"network": self.network.describe(), "layout": self.layout, **self.intake.options()}
        return self._loaded(reading, self.intake.reading, options)

    def _saving(self, rows: float, dims: int | None) -> float:
        return network_saving(self.network, rows, dims) + self.intake.merge * rows * PER_MERGED_ROW

    def _compute(self, loaded: Loaded[Reading], device: Device) -> Outcome:
        taken = self.intake.prepare(loaded.data, device, self.network.voxels)
        result = network_on(self.network, taken.voxels, self.layout, taken.inferred)
        layers = [{"name": name, **describe_rulebook(book)} for name, book in result.layers.items()]
        summary = {
            "network": self.network.name,
            "layout": self.layout,
            "pairs": sum(book.num_pairs for book in result.layers.values()),
            "layers": layers,
        }
        return taken.outcome(result, summary)
