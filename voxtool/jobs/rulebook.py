"""The `rulebook` command's job."""

from dataclasses import dataclass
from typing import Any, ClassVar

from voxtool.backends.device import Device
from voxtool.core.geometry import PER_AXIS, SWITCHES, Geometry, Shape
from voxtool.inputs import Reading
from voxtool.jobs.intake import IntakeJob
from voxtool.jobs.job import Loaded, Outcome
from voxtool.networks.reach import halo_of_layer
from voxtool.ops.rulebook import Level, Rulebook, build
from voxtool.ops.rulebook.preparing import built_on, enlarged_for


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
        return Geometry.create(dims, subm=self.subm, transposed=self.transposed, **self._per_axis())

    @property
    def deflates_on_gpu(self) -> bool:
        return True

    @property
    def purpose(self) -> dict[str, Any]:
        return super().purpose | {"per_axis": self._per_axis()}

    def halo(self, dims: int) -> Shape:
        return halo_of_layer(self.geometry(dims))

    def identified(self, reading: Reading) -> Loaded[Reading]:
        # The expanded geometry, so that `--kernel 3` and `--kernel 3 3 3` are one job.
        geometry = self.geometry(3 if reading.is_points else reading.coords.shape[1] - 1)
        options = {**geometry.describe(), "layout": self.layout, **self.intake.voxel_options()}
        return self._loaded(
            reading, self.intake.reading, options | self.intake.options() | self.intake.majority(reading)
        )

    def _compute(self, data: Reading, device: Device) -> Outcome:
        taken = self.intake.prepare(data, device)
        level = Level.of(taken.voxels.coords, taken.voxels.spatial_shape, taken.voxels.batch_size)
        geometry = self.geometry(len(level.shape))
        book, _ = build(enlarged_for(level, geometry) if taken.inferred else level, geometry, self.layout)
        book = built_on(taken.voxels, book, taken.inferred)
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
