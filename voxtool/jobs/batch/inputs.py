"""From files, folders, globs and lists to inputs, and from inputs to their outputs' names."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from itertools import takewhile
from pathlib import Path, PurePath

from voxtool.core.errors import FileError, OptionError
from voxtool.core.failures import blaming
from voxtool.core.warnings import warn
from voxtool.inputs import SUFFIXES, ReadOptions, companions, is_one_input, named_format
from voxtool.inputs.address import Address
from voxtool.inputs.names import split_name, without_gz
from voxtool.inputs.options import NO_OPTIONS
from voxtool.jobs.batch.folder import BatchFolder
from voxtool.jobs.batch.notes import ANY_TEXT, is_named_like_a_note, is_note, is_unreadable_scan
from voxtool.jobs.batch.repeats import Repeats
from voxtool.jobs.batch.report import NAME
from voxtool.jobs.job import default_output
from voxtool.remote import paths
from voxtool.remote.catalog import remembering
from voxtool.remote.paths import as_path
from voxtool.store.schema import RESULT_TYPES

_RESULT_NAME = re.compile(rf"(.+)\.(?:{'|'.join(RESULT_TYPES)})\.h5")
_LOST = "lost+found"
"""A dataset's own disk has this folder at its top, and only root may read it."""


@remembering()
def find_inputs(
    arguments: Sequence[str], include: Sequence[str] = (), options: ReadOptions = NO_OPTIONS
) -> list[Address]:
    """Every input that the arguments name, once, in sorted order.

    In folders, only files that match a glob of `include` count, if there is one; and never those that
    `options` name as another input's labels or features.
    """
    return Search(arguments, include, options).inputs()


def same_output(first: Address, second: Address, output: Path) -> OptionError:
    """The error for two inputs whose outputs have one name."""
    return OptionError(
        f"{first} and {second} would both be written to {output}.",
        "Rename one, choose with --include, or run them as two batches with different output folders.",
    )


def mirror(search: "Search", folder: Path, kind: str) -> dict[str, Address]:
    """Every input, in sorted order, under its output's path relative to `folder`.

    The tree that is mirrored starts at the deepest folder that holds all the arguments, so the files that
    a folder or a glob gains later do not move the others' outputs. A folder that cannot be listed is an input
    too, so that it fails alone. It comes under its own path and a slash, which no output can have.
    """
    inputs = search.inputs()
    root = paths.commonpath(search.roots)
    outputs: dict[str, Address] = {}
    for address in inputs:
        if address.file in search.unlisted:
            name = os.path.join(os.path.relpath(address.file, root), "")
        else:
            name = os.path.relpath(default_output(address.file, kind), root)
        if (other := outputs.setdefault(name, address)) is not address:
            raise same_output(other, address, folder / name)
    return outputs


class Search:
    """Expands arguments, leaving out whatever lies under the folder `excluded`."""

    def __init__(
        self,
        arguments: Sequence[str],
        include: Sequence[str] = (),
        options: ReadOptions = NO_OPTIONS,
        excluded: Path | None = None,
    ) -> None:
        self._arguments, self._options = arguments, options
        # A glob is matched against the end of a path, so a leading `**/` says nothing more.
        self._include = [pattern.removeprefix("**/") for pattern in include]
        if not all(Path(pattern).name for pattern in self._include):
            raise OptionError(lambda option: f"{option('include')} is empty.", "Give a glob such as '*.bin'.")
        self._notes: list[str] = []
        """Text files that were passed over."""
        self._excluded = os.path.join(paths.realpath(excluded), "") if excluded else None
        self._left_out = False
        self._real_folder = cache(paths.realpath)
        self._repeats = Repeats()
        self._lists: set[str] = set()
        self._unreadable: list[str] = []
        self._patterns: list[str] = []
        """Absolute paths with wildcards, for all that the folders, globs and lists could name."""
        self._found: dict[tuple[str, str], Address] = {}
        self.roots: set[str] = set()
        """The absolute folder in which each argument starts."""
        self.unlisted: set[Path] = set()
        """The folders that could not be listed."""
        self._reported: set[str] = set()
        """The folders with a report that the present argument has led into."""
        self.batches: list[BatchFolder] = []
        """For each argument, the batches that lie below it."""
        for argument in arguments:
            is_list = argument.startswith("@") and len(argument) > 1 and not paths.lexists(argument)
            addresses = list(map(Address.parse, self._read_list(argument[1:]) if is_list else [argument]))
            for address in addresses:
                self._add(address)
            if is_list and addresses:
                self._cover(
                    paths.commonpath({os.path.dirname(paths.abspath(each.file)) for each in addresses})
                )

    def _cover(self, folder: str | Path, *pattern: str) -> None:
        for start in {paths.abspath(folder), paths.realpath(folder)}:
            self._patterns.append(os.path.join(glob.escape(start), *pattern).replace("**/", "*").rstrip("/"))

    def would_find(self, file: Path) -> bool:
        """Whether a file that does not exist lies where the arguments look."""
        return self._is_wanted(str(file), True) and any(
            fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}/*")
            for path in {paths.abspath(file), paths.realpath(file)}
            for pattern in self._patterns
        )

    def inputs(self, incomplete: bool = False) -> list[Address]:
        for batch in () if incomplete else self.batches:
            _check_finished(batch)
        found = [address for key, address in sorted(self._found.items()) if key[0] not in self._lists]
        if found and self._unreadable:
            raise _unclear(
                f"{min(self._unreadable)} seems to be a scan too, but must be unpacked or converted."
            )
        if self._notes:
            names = list(dict.fromkeys(map(os.path.basename, sorted(self._notes))))
            shown = ", ".join(names[:3] + ["..."] * (len(names) > 3))
            warn(
                f"Skipped {len(self._notes):,} text file(s) of notes beside the scans: {shown}.",
                lambda option: f"Choose the inputs with {option('include')}.",
            )
        if found:
            return found
        if self._include:
            raise FileError(
                f"No file in {', '.join(self._arguments)} matches {' or '.join(self._include)}.",
                "Give a glob for the end of a path, such as '*.bin' or 'velodyne/*', in quotes.",
            )
        if self._left_out:
            raise OptionError(
                f"Every input is under the output folder, {self._excluded}, which is never read.",
                "Choose an output folder that does not hold the inputs.",
            )
        raise FileError(
            f"No input was found in {', '.join(self._arguments)}.",
            f"Name the files, or a folder with files that end in {' '.join(sorted(SUFFIXES))}.",
        )

    def _read_list(self, path: str) -> list[str]:
        self._lists.add(paths.abspath(path))
        with blaming(path):
            data = as_path(path).read_bytes().removeprefix(b"\xef\xbb\xbf")
        if b"\0" in data:
            raise FileError(
                f"{path} is not a text file.", "After @, name a file with one input on each line."
            )
        lines = (os.fsdecode(line.strip()) for line in data.splitlines())
        return [line for line in lines if line and not line.startswith("#")]

    def _add(self, address: Address) -> None:
        if paths.isfile(name := str(address.file)):  # A list may name a million.
            if not self._is_excluded(name):
                self.roots.add(os.path.dirname(absolute := paths.abspath(name)))
                self._found.setdefault((absolute, address.path), address)
            return
        root, matches = _match(address.file)
        self._cover(root, *Path(os.path.relpath(address.file, root)).parts)
        folders = [path for path in matches if paths.isdir(path) and not is_one_input(as_path(path))]
        if folders and not self._include:
            for folder in {
                str(root),
                *(each for each in folders if paths.exists(os.path.join(each, NAME))),
            }:
                self._check_around(folder)
        inside = [file for path in folders for file in self._walk(path, ()) if not self._is_excluded(file)]
        files = [path for path in set(matches).difference(folders) if not self._is_excluded(path)]
        if not self._include and (below := BatchFolder.above(root, self._reported - {*folders})):
            self.batches.append(below)
        self._reported.clear()
        files += self._scans(self._repeats.without(inside))
        if files:
            self.roots.add(paths.abspath(root))
        for file in files:
            self._found.setdefault((paths.abspath(file), address.path), Address(as_path(file), address.path))

    def _check_around(self, folder: str) -> None:
        is_skipped = self._is_excluded(os.path.join(folder, ""))
        with suppress(FileError):  # A file named like a report may be another program's.
            if not is_skipped and (batch := BatchFolder.around(as_path(folder))):
                _check_finished(batch)

    def _scans(self, files: list[str]) -> list[str]:
        """What folders hold, but for the labels, poses and calibrations that datasets keep beside scans."""
        if self._options.labels or self._options.features:
            beside = (companions(Address(as_path(file)), self._options) for file in files)
            others = {paths.abspath(path) for found in beside for path in found}
            files = [file for file in files if paths.abspath(file) not in others]
        if self._include:
            return files
        texts = {file for file in files if split_name(file)[1] in ANY_TEXT}
        if among_text := all(file in texts or as_path(file) in self.unlisted for file in files):
            named = set(filter(is_named_like_a_note, texts))
            texts = set() if named == texts else named
        for file in sorted(texts):
            if paths.abspath(file) not in self._lists:
                if not is_note(file, among_text):
                    raise _unclear(f"{file} may be a scan, or a note beside the scans.")
                self._notes.append(file)
        return [file for file in files if file not in texts]

    def _is_wanted(self, path: str, by_default: bool) -> bool:
        return any(map(PurePath(path).match, self._include)) if self._include else by_default

    def _walk(self, folder: str, above: tuple[str, ...]) -> Iterator[str]:
        """Files of a known type at any depth, hidden ones aside. Links are followed, except in a circle."""
        real = self._real_folder(folder)
        if real in above or self._is_excluded(os.path.join(folder, "")):
            return
        try:
            scan = paths.scandir(folder)
            entries = [entry for entry in scan if not entry.name.startswith(".") and entry.name != _LOST]
        except OSError:
            self.unlisted.add(as_path(folder))
            yield folder
            return
        if any(entry.name.endswith((".npy", ".yaml")) for entry in entries) and is_one_input(as_path(folder)):
            yield from [folder] * self._is_wanted(folder, True)
            return
        names = {entry.name for entry in entries}
        if NAME in names:
            self._reported.add(folder)
        folders = {e.name for e in entries if (paths.isdir(e) if e.is_symlink() else e.is_dir())}
        stems = {split_name(name)[0] for name in names if named_format(name) or not split_name(name)[1]}
        stems |= folders
        for entry in entries:
            if entry.name in folders:
                yield from self._walk(entry.path, (*above, real))
            elif not self._include and entry.name != without_gz(entry.name) in names:
                continue  # It has been unpacked beside itself.
            elif self._is_wanted(entry.path, bool(named_format(entry.name))):
                # The result that a single command left beside its input is not another frame.
                result = _RESULT_NAME.fullmatch(entry.name)
                if not (result and result[1] in stems):
                    yield entry.path
            elif not self._include and is_unreadable_scan(entry.path):
                is_converted = os.path.splitext(entry.name)[0] in stems
                self._unreadable += [] if is_converted else [entry.path]

    def _is_excluded(self, path: str) -> bool:
        if self._excluded is None:
            return False
        places = [os.path.join(self._real_folder(os.path.dirname(path)), "")]
        if os.path.islink(path):
            places.append(paths.realpath(path))
        excluded = any(place.startswith(self._excluded) for place in places)
        self._left_out |= excluded
        return excluded


def _check_finished(batch: BatchFolder) -> None:
    """What is made from an unfinished batch's outputs would look complete."""
    if error := batch.unfinished():
        raise _unclear(f"{batch.folder}: {error.cause} Finish that batch first.", "*.h5")


def _unclear(cause: str, example: str = "*.bin") -> OptionError:
    return OptionError(
        cause, lambda option: f"Say which files to take with {option('include')}, such as '{example}'."
    )


def _match(path: Path) -> tuple[Path, list[str]]:
    """The folder in which a path or a glob starts, and what it names. A missing file will fail alone."""
    if paths.isdir(path):
        return as_path(paths.abspath(path)).parent if is_one_input(path) else path, [str(path)]
    if paths.lexists(path) or not glob.has_magic(str(path)):
        return path.parent, [str(path)]
    # A folder that exists is meant as it is spelled, even with brackets in its name.
    folders = takewhile(lambda up: not glob.has_magic(up.name) or up.is_dir(), reversed(path.parents))
    *_, root = folders
    pattern = path.relative_to(root)
    matches = paths.glob(str(pattern), root)
    # A wildcard passes over a folder that cannot be listed. As a match, that folder fails alone.
    for above in {*pattern.parents, pattern} if pattern.name == "**" else pattern.parents:
        passed = paths.glob(f"{above}/", root)
        closed = (Path(each) for each in passed if not paths.access(root / each, os.R_OK | os.X_OK))
        matches += [str(each) for each in closed if each.name != _LOST]
    if not matches:
        raise FileError(f"No file matches {path}.", "Check the pattern, and the folder that you are in.")
    return root, [os.path.join(root, match) for match in matches]
