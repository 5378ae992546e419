"""Cutting an input of many frames into parts, each of which is a task with an output of its own."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from voxtool.core.errors import LimitError, VoxtoolError
from voxtool.core.failures import blaming
from voxtool.core.geometry import Shape
from voxtool.core.progress import report
from voxtool.core.warnings import collecting
from voxtool.inputs import BAG_FRAMES, is_bag
from voxtool.inputs.address import Address
from voxtool.jobs.batch.inputs import same_output
from voxtool.jobs.batch.report import ReportEntry, tile_name
from voxtool.jobs.job import Job
from voxtool.jobs.scenes.job import SceneJob

_MOST_PARTS = 2**20


class Part(NamedTuple):
    """What one output is made from."""

    address: Address
    whole: str
    """The name of the output of all the input's frames."""
    frames: tuple[int, int] | None = None
    """The first, and the one to stop before. None for an input that is not cut."""
    share: float = 1.0
    """Of the input's bytes."""
    all_frames: int = 0
    """How many the input has, if they were counted."""
    error: VoxtoolError | None = None
    """Why the input could not be cut."""
    tile: Shape | None = None
    """As `ReportEntry.tile`."""
    tiles: int = 0

    @property
    def source(self) -> str:
        """The input, as the report names it."""
        return str(Address(self.address.file.absolute(), self.address.path))

    @property
    def output(self) -> str:
        """`STEM.frame000100.KIND.h5` or `STEM.tile0_3_4.KIND.h5`. It keeps its name when the input grows."""
        if self.frames:
            cut = f"frame{self.frames[0]:06}"
        elif self.tile:
            cut = tile_name(self.tile)
        else:
            return self.whole
        stem, kind = os.path.splitext(self.whole.removesuffix(".h5"))
        return f"{stem}.{cut}{kind}.h5"

    def expected(self) -> ReportEntry:
        """The report's line for a part that is left to another shard."""
        return ReportEntry(
            self.source, self.output, "pending", part=self.frames, tile=self.tile, tiles=self.tiles
        )

    def cut(self, first: int, stop: int, step: int, total: int) -> list["Part"]:
        """Parts of `step` frames, from an input or a part of `total`."""
        spans = ((start, min(start + step, stop)) for start in range(first, stop, step))
        return [self._replace(frames=(a, b), share=self.share * (b - a) / total) for a, b in spans]


def cut_inputs(job: Job[Any], outputs: dict[str, Address], step: int | None) -> list[Part]:
    """Every input's parts, in order. One that cannot be cut stays whole, with the error that it fails on."""
    parts = []
    for done, (output, address) in enumerate(outputs.items()):
        whole = Part(address, output)
        if step:
            report("Counting frames", done, len(outputs))
        try:
            parts += _cut(job, whole, step) if step else _cut_if_long(job, whole)
        except VoxtoolError as error:
            parts.append(whole._replace(error=error))
    return parts


def _cut_if_long(job: Job[Any], whole: Part) -> list[Part]:
    """A bag is cut unasked, since a long one does not fit in memory."""
    takes_frames = isinstance(job, SceneJob)
    if takes_frames and is_bag(whole.address.file) and len(parts := _cut(job, whole, BAG_FRAMES)) > 1:
        return parts
    return [whole]


def _cut(job: Job[Any], whole: Part, step: int) -> list[Part]:
    with blaming(whole.address.file), collecting():
        count = job.count_frames(whole.address)
        first, stop = job.read_options.frames or (0, None)
        stop = min(stop or count, count)
        if (outputs := len(range(first, stop, step))) > _MOST_PARTS:
            raise LimitError(
                f"Its {stop - first:,} frames would make {outputs:,} outputs; the limit is {_MOST_PARTS:,}.",
                "Give a larger --frames-per-file, or take some frames at a time with --frames.",
            )
    return (
        whole._replace(all_frames=count).cut(first, stop, step, count) if count > 1 and outputs else [whole]
    )


def by_output(parts: list[Part], folder: Path) -> dict[str, Part]:
    """The parts under their outputs' names, which must differ."""
    named: dict[str, Part] = {}
    for part in parts:
        if (other := named.setdefault(part.output, part)) is not part:
            raise same_output(other.address, part.address, folder / part.output)
    return named
