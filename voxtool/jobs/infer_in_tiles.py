"""`infer --tile`: one result for a whole scene, made a tile at a time."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np

from voxtool.backends.arrays import to_host
from voxtool.backends.device import Call, Device
from voxtool.core.errors import OptionError
from voxtool.core.failures import blaming
from voxtool.core.geometry import Tiling
from voxtool.core.progress import report
from voxtool.core.results import Inferred
from voxtool.core.urls import is_url
from voxtool.inputs import Reading
from voxtool.inputs.address import Address
from voxtool.jobs.infer import InferJob, describe_outputs, outputs_of
from voxtool.jobs.job import Loaded, Outcome, provenance
from voxtool.jobs.scenes.scratch import Scratch
from voxtool.jobs.scenes.stitching import Stitched, own_rows
from voxtool.jobs.scenes.survey import Survey
from voxtool.networks.reach import Reach, level_reaches
from voxtool.store.safe import Temporary, writing_errors


def _over_cap(result: Inferred, tile: Reading) -> int:
    """How many of the tile's own points came to a full voxel, if an output records that."""
    for part in outputs_of(result).values():
        if part.point_voxels is not None and part.inverse is not None:
            own = part.to_points(own_rows(part, tile, [Reach()] * 3), False)
            return int(np.count_nonzero(own & (part.inverse < 0)))
    return 0


@dataclass(frozen=True, kw_only=True)
class TiledInferJob(InferJob):
    """What it reads is a `Survey`. The rows go through a file with no name, which no failure can leave."""

    tiling: Tiling
    output: Path
    """The scratch goes beside it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.halo(self.network.dims or 0)  # It may refuse.
        if self.saved().period and any(each.level for each in self.some_model().outputs):
            raise OptionError(
                f"{self.network.name} has no grid and gives other voxels than its input's, so it cannot run "
                "on tiles.",
                "Save it with a range, or leave out --tile.",
            )

    def read(self, address: Address) -> Loaded[Any]:
        survey: Any = Survey(self, address, self.tiling)
        return replace(self.identified(survey.outline), data=survey)

    def open_scratch(self) -> IO[bytes]:
        """An empty file on the output's disk, or under TMPDIR for a URL."""
        with writing_errors(self.output):
            return TemporaryFile(dir=None if is_url(self.output) else self.output.parent)

    def _on_host(self, tile: Reading, device: Device) -> Outcome:
        with device.current():
            outcome = self._compute(tile, device)
            return replace(outcome, result=outcome.result.map_arrays(to_host))

    def tiles(
        self, survey: Survey, call: Call, summary: dict[str, Any]
    ) -> Generator[tuple[Reading, Inferred], None, None]:
        """Each tile, and its result on the host. The `summary` is complete after the last."""
        scratch, over_cap = Scratch(survey, survey.tiles), 0
        with self.open_scratch() as file:
            with blaming(survey.address.file):
                scratch.fill(Temporary(self.output, file.fileno()))
            for done, index in enumerate(survey.tiles):
                report("Running tiles", done, len(survey.tiles))
                with blaming(survey.address.file):
                    outcome = call(self._on_host, tile := scratch.tile(index).read(file))
                    self._check_labels(outcome.result, tile)
                assert isinstance(outcome.result, Inferred)
                over_cap += _over_cap(outcome.result, tile)
                yield tile, outcome.result
        summary |= {
            name: outcome.summary[name] for name in ("frames", "shift", "model") if name in outcome.summary
        }
        summary |= {"tiles": len(survey.tiles), "halo": list(survey.halo)}
        if survey.outline.is_points:
            summary |= {"points": survey.total, "dropped": survey.dropped | {"over_cap": over_cap}}

    def compute_through(self, loaded: Loaded[Any], call: Call) -> Outcome:
        survey, model, summary = loaded.data, self.some_model(), dict[str, Any]()
        levels = [level_reaches(model.steps, axis) for axis in range(len(survey.halo))]
        outputs = [
            Stitched([axis[each.level or 0] for axis in levels], not each.level) for each in model.outputs
        ]
        with closing(self.tiles(survey, call, summary)) as tiles:
            for tile, result in tiles:
                for output, part in zip(outputs, outputs_of(result).values(), strict=True):
                    output.add(part, tile)
        parts = [output.result(survey.total) for output in outputs]
        if survey.outline.is_points and (result.batch_size or 1) > 1:  # Dropped points have a frame too.
            pieces = survey.pieces("Reading frames", with_features=False)
            batch = np.concatenate([piece.reading.batch for piece in pieces])
            parts = [part if part.inverse is None else replace(part, point_batch=batch) for part in parts]
        result = (
            replace(result, outputs=dict(zip(result.outputs, parts, strict=True)))
            if result.outputs
            else parts[0]
        )
        result = replace(result, attrs={**result.attrs, **provenance(loaded.identity)})
        return Outcome(result, summary | {"results": describe_outputs(result)}, loaded.inputs)
