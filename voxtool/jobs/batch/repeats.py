"""Leaving out of a folder's inputs the outputs of batches that would give some frames a second time."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from voxtool.core.errors import FileError
from voxtool.inputs.address import Address
from voxtool.jobs.batch.report import NAME, read_entries, uncut_name


def without_repeats(files: list[str]) -> list[str]:
    """`files`, but for outputs that were made from others of them, and the leftovers of earlier cuts."""
    if not any(file.endswith(".h5") for file in files):
        return files
    real_folder = cache(os.path.realpath)

    def located(file: str | Path) -> str:
        folder, name = os.path.split(file)
        return os.path.join(real_folder(folder), name)

    places = {file: located(file) for file in files}
    inputs, folders = set(places.values()), set(map(os.path.dirname, places.values()))
    outputs, wanted = set(), set()
    for folder in {up for folder in map(Path, folders) for up in (folder, *folder.parents)}:
        with suppress(FileError, OSError):
            for entry in read_entries(folder) if os.path.isfile(folder / NAME) else ():
                outputs.add(uncut_name(output := os.path.join(folder, entry.output)))
                if located(Address.parse(entry.input).file) not in inputs:
                    wanted.add(output)
    return [file for file, place in places.items() if place in wanted or uncut_name(place) not in outputs]
