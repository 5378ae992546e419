"""A batch's folder as a dataset: its finished outputs, and what would make them the wrong frames."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from voxtool.core.errors import FileError
from voxtool.inputs.address import Address
from voxtool.inputs.names import split_name
from voxtool.jobs.batch.report import NAME, ReportEntry, read_entries
from voxtool.remote import paths
from voxtool.remote.catalog import remembering
from voxtool.store.identity import Identity, read_identity


class BatchFolder:
    """The report's lines for `folder`, which is a batch's folder or lies inside one."""

    @remembering()
    def __init__(self, folder: Path, top: Path | None = None, joined: Sequence[ReportEntry] = ()) -> None:
        self.folder, self.top, self._is_joined = folder, top or folder, bool(joined)
        below = f"{paths.as_path(paths.abspath(folder)).relative_to(top)}/" if top else ""
        # A folder that could not be listed has a line too, and it stands for everything in it.
        self.entries = [
            entry
            for entry in joined or read_entries(self.top)
            if entry.output.startswith(below) or below.startswith(entry.output.removeprefix("./"))
        ]
        paths.survey(folder)
        done = [entry for entry in self.entries if entry.status == "done"]
        self.done = [entry for entry in done if paths.isfile(os.path.join(self.top, entry.output))]
        self.missing = len(done) - len(self.done)
        """The outputs that were done, and are no longer there."""

    @classmethod
    def around(cls, folder: Path) -> "BatchFolder | None":
        """By the nearest report in `folder` or above it, if that has lines for it."""
        if paths.exists(folder / NAME):
            return cls(folder)
        for top in paths.as_path(paths.abspath(folder)).parents:
            if paths.exists(top / NAME):
                with suppress(FileError):  # The file may be another program's.
                    return found if (found := cls(folder, top)).entries else None
        return None

    @classmethod
    def above(cls, folder: Path, batches: Iterable[str]) -> "BatchFolder | None":
        """The `batches` below `folder` as one, but for those that were made from other files in it."""
        entries: list[ReportEntry] = []
        inside = os.path.join(paths.abspath(folder), "")
        for batch in sorted(batches):
            with suppress(FileError):  # The file may be another program's.
                prefix = os.path.relpath(batch, folder)
                lines = (
                    line for line in read_entries(paths.as_path(batch)) if not line.input.startswith(inside)
                )
                entries += [replace(line, output=f"{prefix}/{line.output}") for line in lines]
        # Where each shard has a folder of its own, it lists the others' work as pending.
        done = {(entry.input, entry.span) for entry in entries if entry.status == "done"}
        entries = [e for e in entries if e.status != "pending" or (e.input, e.span) not in done]
        return cls(folder, joined=entries) if entries else None

    def unfinished(self) -> FileError | None:
        """The error for work that failed, is pending or is missing."""
        if len(self.done) == len(self.entries):
            return None
        statuses = [entry.status for entry in self.entries]
        counts = {
            "failed": statuses.count("failed"),
            "pending": statuses.count("pending"),
            "missing": self.missing,
        }
        found = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
        cause = f"Only {len(self.done):,} of the batch's {len(self.entries):,} outputs are done: {found}."
        return FileError(
            cause, f"Run the batch again, with every shard; {NAME} says what failed.", self.folder
        )

    def mixture(self) -> FileError | None:
        """The error for outputs that are not one dataset, in which every frame comes once."""
        if len(kinds := sorted({entry.kind for entry in self.done})) > 1:
            cause = f"It holds the results of several commands: {', '.join(kinds)}."
            return FileError(cause, "Give each batch a folder of its own, or name one file.", self.folder)
        remedy = "Name a folder inside it, or run one batch on all the inputs with --force."
        cause = _repeated_frames(self.done, self._is_joined) or self._other_options()
        return FileError(cause, remedy, self.folder) if cause else None

    def _other_options(self) -> str:
        """One output of each job is opened, since another version or compression is another job too."""
        samples = {(entry.job, Address.parse(entry.input).file.suffix): entry for entry in self.done}
        if len({job for job, _ in samples}) < 2:
            return ""
        known: list[tuple[str, ReportEntry, Identity]] = []
        for (_, suffix), entry in samples.items():
            if identity := read_identity(Address(self.top / entry.output)):
                identity = _as_typed(identity)
                for other_suffix, other, theirs in known:
                    # Whether any column takes its majority also depends on the input's format.
                    ignored = ["frames"] + ["majority"] * (suffix != other_suffix)
                    if other.job != entry.job and (changes := theirs.differences(identity, ignored)):
                        return f"{other.output} was made with other options than {entry.output} ({changes})."
                    if identity.model_checksum != theirs.model_checksum:
                        return f"{other.output} was made by another model than {entry.output}."
                known.append((suffix, entry, identity))
        return ""

    def outputs(self, incomplete: bool = False) -> list[tuple[Path, int | None]]:
        """The finished outputs in natural order, each with its number of frames if that is known."""
        if not incomplete and (error := self.unfinished()):
            raise error.with_remedy(f"{error.remedy} To take only what is done, give incomplete=True.")
        if error := self.mixture():
            raise error
        if not self.done:
            raise FileError("The batch has finished no output in it.", "Run it again.", self.folder)
        return [(self.top / entry.output, entry.frames) for entry in self.done]


def _repeated_frames(done: Sequence[ReportEntry], is_joined: bool) -> str:
    """How batches with different arguments have left the same frames twice, if they have.

    Among several reports, an input's parts may lie in the folders of different shards.
    """
    inputs: dict[tuple[str, float], ReportEntry] = {}
    wholes: dict[str, ReportEntry] = {}
    for entry in done:
        key = paths.normpath(entry.input), entry.span[0] * is_joined
        if (other := inputs.setdefault(key, entry)).whole != entry.whole:
            return f"{other.output} and {entry.output} were both made from {entry.input}."
        if (other := wholes.setdefault(entry.whole, entry)).input != entry.input:
            return f"It has frames of both {other.input} and {entry.input}, which may repeat."
    return ""


def _as_typed(identity: Identity) -> Identity:
    """Features and labels are recorded as found. This puts stars back for the input's stem and frame."""
    options, source = json.loads(identity.options or "{}"), Address.parse(identity.source or "*")
    stars = [at for at, part in enumerate(source.path.split("/")) if "*" in part]
    for name in options.keys() & {"features", "labels"}:
        found = re.sub(
            rf"(?<![^/,]){re.escape(split_name(source.file)[0])}(?![^/,.:])", "*", options[name]
        ).split(",")
        options[name] = [
            ["*" if at in stars else part for at, part in enumerate(each.split("/"))] for each in found
        ]
        options[name] = ",".join(map("/".join, options[name]))
    return replace(identity, options=json.dumps(options), generator="")
