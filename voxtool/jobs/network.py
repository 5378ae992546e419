"""The `network` command's job."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, ClassVar

from voxtool.backends.arrays import to_host
from voxtool.backends.device import Device
from voxtool.core.failures import blaming
from voxtool.core.geometry import Shape
from voxtool.inputs import PresetGrid, Reading
from voxtool.inputs.address import Address
from voxtool.jobs.intake import Intake, IntakeJob
from voxtool.jobs.job import Loaded, Outcome
from voxtool.jobs.rulebook import describe_rulebook
from voxtool.networks import network_on, together
from voxtool.networks.config import Config, load_config
from voxtool.networks.fixed.capacity import Capacity, load_capacity
from voxtool.networks.fixed.cpu import pad_network
from voxtool.networks.reach import halo_of_chain
from voxtool.ops.rulebook import Network
from voxtool.ops.rulebook.padded import PaddedNetwork
from voxtool.ops.rulebook.preparing import built_on
from voxtool.remote.paths import as_path
from voxtool.store.identity import Identity
from voxtool.store.scattered import Scattered


def configure(preset: str | None, config: str | None, intake: Intake) -> Config:
    """A preset or a network file, with its voxel settings overridden by the options that were given."""
    return load_config(preset, config).override(shape=intake.reading.shape, **intake.voxels.given())


def preset_grid(network: Config) -> PresetGrid:
    """What a network says about the grid, for the readers."""
    size = network.voxels.get("voxel_size")
    shape = network.shape if network.dims else None  # One size for all axes says nothing of their number.
    return PresetGrid(network.dims, shape, size, network.origin, network.axes)


@dataclass(frozen=True, kw_only=True)
class NetworkJob(IntakeJob):
    """Every layer's rulebook, from voxels or points."""

    kind: ClassVar[str] = "network"
    preset: str | None = None
    config: str | None = None
    layout: str | None = None
    """By default `pairs`, or with a capacity `table`."""
    capacity: int | str | None = None
    """A number of voxels, or a capacity file."""
    network: Config = field(init=False)
    """Loaded once, so that every file of a batch gets the same network."""
    room: Capacity | None = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "network", configure(self.preset, self.config, self.intake))
        room = None if self.capacity is None else load_capacity(self.capacity, self.network.chain)
        if room:
            room.rooms(self.network.chain)  # It may lack a layer.
        object.__setattr__(self, "room", room)
        object.__setattr__(self, "layout", self.layout or ("table" if room else "pairs"))

    @property
    def option_files(self) -> tuple[Address, ...]:
        return tuple(Address(as_path(file)) for file in (self.config, self.capacity) if isinstance(file, str))

    @property
    def deflates_on_gpu(self) -> bool:
        return not self.room

    @property
    def purpose(self) -> dict[str, Any]:
        return super().purpose | {"preset": preset_grid(self.network)}

    @property
    def voxel_settings(self) -> Mapping[str, Any]:
        return self.network.voxels

    def period(self, dims: int) -> Shape | None:
        return self.network.chain.period(dims)

    def halo(self, dims: int) -> Shape:
        return halo_of_chain(self.network.chain.steps_for(dims), self.network.chain.convolutions)

    def identified(self, reading: Reading) -> Loaded[Reading]:
        options = {"network": self.network.describe(), "layout": self.layout, **self.intake.options()}
        options |= self.intake.majority(reading, self.network.voxels)
        return self._loaded(
            reading, self.intake.reading, options | ({"capacity": asdict(self.room)} if self.room else {})
        )

    def _identify(self, source: str, checksum: str, options: Mapping[str, Any]) -> Identity:
        identity = super()._identify(source, checksum, options)
        return replace(identity, kind=PaddedNetwork.kind) if self.room else identity

    def _completed(self, loaded: Loaded[Reading], outcome: Outcome) -> Outcome:
        """Padding happens here, so that it need not travel from the GPU."""
        outcome = super()._completed(loaded, outcome)
        result = outcome.result
        assert isinstance(result, Network)
        layers = [{"name": name, **describe_rulebook(book)} for name, book in result.layers.items()]
        pairs = sum(book.num_pairs for book in result.layers.values())
        if self.room:
            with blaming(loaded.name):
                result = result.map_arrays(
                    lambda each: each if isinstance(each, Scattered) else to_host(each)
                )
                result = pad_network(result, self.network, self.room)
            layers = [each | {"capacity": result.layers[each["name"]].num_outputs} for each in layers]
        summary = {"network": self.network.name, "layout": self.layout, "pairs": pairs, "layers": layers}
        return replace(outcome, result=result, summary=outcome.summary | summary)

    def _compute(self, data: Reading, device: Device) -> Outcome:
        taken = self.intake.prepare(data, device, self.network.voxels, period=self.period)
        network = self.network
        if network.follows_voxels and (span := self._scene_span(data)):
            network = replace(network, given_shape=network.grid_around(span))
        return taken.outcome(network_on(network, taken.voxels, str(self.layout), taken.inferred), {})

    def _compute_several(self, several: Sequence[Reading], device: Device) -> list[Outcome]:
        # Voxels that were read are not yet checked, and a wrong batch number would lead into another frame.
        are_scans = all(one.is_points for one in several) and not self.intake.shift
        is_joinable = are_scans and self.layout == "pairs" and together.suits(self.network)
        if device.gpu is None or not is_joinable or not 1 < len(several) <= together.MOST_FRAMES:
            return super()._compute_several(several, device)
        taken = [
            self.intake.prepare(data, device, self.network.voxels, period=self.period) for data in several
        ]
        networks = together.build_together(self.network, [one.voxels.coords for one in taken])
        return [
            one.outcome(built_on(one.voxels, network, inferred=False), {})
            for one, network in zip(taken, networks, strict=True)
        ]
