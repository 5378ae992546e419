"""The `rulebook` command's job."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from voxtool.backends.device import Device
from voxtool.core.errors import OptionError
from voxtool.core.geometry import PER_AXIS, SWITCHES, Geometry, Shape
from voxtool.inputs import Reading, locate_source
from voxtool.inputs.address import Address
from voxtool.jobs.intake import IntakeJob
from voxtool.jobs.job import Loaded, Outcome
from voxtool.jobs.onto import ReadingOnto, with_onto
from voxtool.networks.reach import halo_of_layer
from voxtool.ops.rulebook import Level, Rulebook, build_on
from voxtool.ops.rulebook.onto import OntoCells
from voxtool.ops.sources import has_inferred_grid, unpack
from voxtool.store.checksums import checksum


@dataclass(frozen=True, kw_only=True)
class RulebookJob(IntakeJob):
    """One convolution's rulebook, from voxels or points."""

    kind: ClassVar[str] = "rulebook"
    kernel: Shape
    stride: Shape = (1,)
    padding: Shape = (0,)
    dilation: Shape = (1,)
    subm: bool = False
    transposed: bool = False
    output_padding: Shape = (0,)
    parents: bool = False
    cross: bool = False
    onto: str | None = None
    layout: str = "pairs"

    def __post_init__(self) -> None:
        self.geometry(self.stated_dims or 1)
        self.intake.voxel_options()

    def _per_axis(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in PER_AXIS}

    @property
    def stated_dims(self) -> int | None:
        """The number of axes, if an option lists a value for each."""
        return dims if (dims := max(map(len, self._per_axis().values()))) > 1 else None

    def geometry(self, dims: int) -> Geometry:
        """The options, checked and expanded for so many axes."""
        flags = {name: getattr(self, name) for name in ("subm", "transposed", "parents", "cross")}
        return Geometry.create(dims, **flags, **self._per_axis())

    def _geometry_of(self, reading: Reading) -> Geometry:
        return self.geometry(3 if reading.is_points else reading.coords.shape[1] - 1)

    def other_inputs(self, address: Address) -> list[Path]:
        return [] if self.onto is None else [locate_source(self.onto, address.file).file]

    def check_tiles(self) -> None:
        if self.onto is not None:
            raise OptionError(
                "--onto names a whole scene's outputs, so it does not go with --tile.", "Leave one out."
            )

    @property
    def deflates_on_gpu(self) -> bool:
        return True

    @property
    def purpose(self) -> dict[str, Any]:
        return super().purpose | {"per_axis": self._per_axis()}

    def period(self, dims: int) -> Shape | None:
        return self.geometry(dims).period

    def halo(self, dims: int) -> Shape:
        return halo_of_layer(self.geometry(dims))

    def identified(self, reading: Reading) -> Loaded[Reading]:
        # The expanded geometry, so that `--kernel 3` and `--kernel 3 3 3` are one job.
        geometry = self._geometry_of(reading)
        options = {**geometry.describe(), "layout": self.layout, **self.intake.voxel_options()}
        if self.onto is not None:
            reading = with_onto(reading, self.onto, self.intake.reading, geometry.dims)
            options["onto"] = reading.onto.source
            reading = replace(
                reading,
                source_checksum=checksum(
                    np.array([reading.source_checksum, reading.onto.source_checksum], "S")
                ),
            )
        return self._loaded(
            reading, self.intake.reading, options | self.intake.options() | self.intake.majority(reading)
        )

    def _compute(self, data: Reading, device: Device) -> Outcome:
        geometry, onto = self._geometry_of(data), None
        if isinstance(data, ReadingOnto) and (cells := unpack(data.onto)):
            inferred = has_inferred_grid(data.onto, cells)
            onto = OntoCells(replace(cells, coords=device.put(cells.coords)), inferred, geometry)
        taken = self.intake.prepare(data, device, onto=onto, period=self.period)
        level = Level.of(taken.voxels.coords, taken.voxels.spatial_shape, taken.voxels.batch_size)
        book = build_on(taken.voxels, level, taken.inferred, geometry, self.layout, onto)
        return taken.outcome(book, {**describe_rulebook(book), "layout": self.layout})


def describe_rulebook(book: Rulebook) -> dict[str, Any]:
    """A rulebook's geometry and counts, ready for JSON."""
    return {
        "mode": book.mode,
        **{name: list(getattr(book, name)) for name in PER_AXIS},
        **{name: True for name in SWITCHES if getattr(book, name)},
        "grid": list(book.spatial_shape),
        "out_grid": list(book.out_shape),
        "voxels_in": book.num_inputs,
        "voxels_out": book.num_outputs,
        "pairs": book.num_pairs,
    }
