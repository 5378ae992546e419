"""Leaving out of a folder's inputs the outputs of batches that would give some frames a second time."""

import os
from collections import defaultdict
from contextlib import suppress
from functools import cache
from pathlib import Path

from voxtool.core.errors import FileError
from voxtool.inputs.address import Address
from voxtool.jobs.batch.report import NAME, output_kind, read_entries
from voxtool.remote import paths


class Repeats:
    """Reads each report once, however many folders below it are searched."""

    def __init__(self) -> None:
        self._real_folder = cache(paths.realpath)
        self._searched: set[str] = set()
        self._inputs: dict[str, Path] = {}
        """By each output that a report lists."""
        self._kinds: dict[str, set[str]] = defaultdict(set)
        """The commands in each folder's report."""

    def without(self, files: list[str]) -> list[str]:
        """`files`, but for outputs that were made from others of them, or that have left their report."""
        if not any(file.endswith(".h5") for file in files):
            return files
        places = list(map(self._located, files))
        for place in places:
            self._read_reports(os.path.dirname(place))
        found = set(places)
        return [file for file, place in zip(files, places, strict=True) if not self._repeats(place, found)]

    def _repeats(self, place: str, found: set[str]) -> bool:
        if source := self._inputs.get(place):
            return self._located(source) in found
        return any(
            output_kind(place) in self._kinds.get(str(up), ())
            for up in paths.as_path(place).parents
            if self._kinds
        )

    def _located(self, file: str | Path) -> str:
        folder, name = os.path.split(file)
        return os.path.join(self._real_folder(folder), name)

    def _read_reports(self, folder: str) -> None:
        """Those in `folder` and above it."""
        while folder not in self._searched:
            self._searched.add(folder)
            with suppress(FileError, OSError):
                for entry in (
                    read_entries(paths.as_path(folder)) if paths.isfile(os.path.join(folder, NAME)) else ()
                ):
                    self._inputs[os.path.join(folder, entry.output)] = Address.parse(entry.input).file
                    self._kinds[folder] |= {entry.kind} - {""}
            folder = os.path.dirname(folder)
