"""Cutting an input of many frames into parts, each of which is a task with an output of its own."""

import os
from collections.abc import Iterator
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

from voxtool.core.errors import VoxtoolError
from voxtool.core.failures import blaming
from voxtool.core.progress import report
from voxtool.core.warnings import collecting
from voxtool.inputs.address import Address
from voxtool.jobs.batch.inputs import same_output
from voxtool.jobs.batch.report import ReportEntry
from voxtool.jobs.batch.task import same_file
from voxtool.jobs.job import Job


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

    @property
    def source(self) -> str:
        """The input, as the report names it."""
        return str(Address(self.address.file.absolute(), self.address.path))

    @property
    def output(self) -> str:
        """`STEM.frame000100.KIND.h5`. It keeps its name when the input gains frames."""
        if self.frames is None:
            return self.whole
        stem, kind = os.path.splitext(self.whole.removesuffix(".h5"))
        return f"{stem}.frame{self.frames[0]:06}{kind}.h5"

    def cut(self, first: int, stop: int, step: int, total: int) -> list["Part"]:
        """Parts of `step` frames, from an input or a part of `total`."""
        spans = ((start, min(start + step, stop)) for start in range(first, stop, step))
        return [self._replace(frames=(a, b), share=self.share * (b - a) / total) for a, b in spans]


def cut_inputs(job: Job[Any], outputs: dict[str, Address], step: int | None) -> list[Part]:
    """Every input's parts, in order. One that cannot be counted stays whole, and will fail with the cause."""
    parts = []
    for done, (output, address) in enumerate(outputs.items()):
        whole, count = Part(address, output), 0
        if step:
            report("Counting frames", done, len(outputs))
            with suppress(VoxtoolError), blaming(address), collecting():
                count = job.count_frames(address)
        first, stop = job.read_options.frames or (0, None)
        stop = min(stop or count, count)
        if step and count > 1 and first < stop:
            parts += whole._replace(all_frames=count).cut(first, stop, step, count)
        else:
            parts.append(whole)
    return parts


def by_output(parts: list[Part], folder: Path) -> dict[str, Part]:
    """The parts under their outputs' names, which must differ."""
    named: dict[str, Part] = {}
    for part in parts:
        if (other := named.setdefault(part.output, part)) is not part:
            raise same_output(other.address, part.address, folder / part.output)
    return named


def outdated_cuts(entries: list[ReportEntry], parts: list[Part], force: bool) -> Iterator[ReportEntry]:
    """The lines of frames that an input has lost, or that it now gives under another spelling of its path.

    With `force`, an input also takes the place of any other that had its name.
    """
    starts = {part.whole: part.frames[0] if part.frames else 0 for part in reversed(parts)}
    lasts = {part.whole: part for part in parts}
    for entry in entries:
        if last := lasts.get(entry.whole):
            first, stop = entry.part or (0, inf)
            overlaps = starts[last.whole] < stop and (not last.frames or first < last.frames[1])
            is_same = (
                same_file(entry.input, last.source) and Address.parse(entry.input).path == last.address.path
            )
            if (is_same or force) and (
                0 < last.all_frames <= first or (overlaps and entry.input != last.source)
            ):
                yield entry
