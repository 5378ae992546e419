"""Bytes to named arrays. A file's format is recognised by its first bytes, or else by its suffix."""

import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from voxtool.core.errors import DataError, FileError
from voxtool.inputs.address import Address, AddressLike
from voxtool.inputs.formats import arrow, hdf5, hdf5_tree, las, numpy_files, pcd, ply, raw, text
from voxtool.inputs.formats.files import read_head, reading
from voxtool.inputs.options import NO_OPTIONS, ReadOptions
from voxtool.inputs.tree import Entry, listing

_Reader = Callable[[IO[bytes], ReadOptions], Entry]
_FORMATS: dict[str, tuple[str, tuple[bytes, ...], _Reader | None]] = {
    "HDF5": (".h5 .hdf5 .hdf .he5 .mat .nc .nc4", (hdf5.SIGNATURE, b"MATLAB "), None),
    "text": (".csv .tsv .txt .xyz .pts", (), text.read_text),
    "npy": (".npy", (numpy_files.NPY_START,), numpy_files.read_npy),
    "npz": (".npz", (b"PK\x03\x04\x14\x00", b"PK\x03\x04\x2d\x00"), numpy_files.read_npz),
    "bin": (".bin", (), raw.read_bin),
    "PLY": (".ply", (b"ply\n", b"ply\r"), ply.read_ply),
    "PCD": (".pcd", (b"# .PCD",), pcd.read_pcd),
    "LAS": (".las .laz", (b"LASF",), las.read_las),
    "Feather": (".feather .arrow .arrows .ipc", arrow.FEATHER, arrow.read_feather),
    "Parquet": (".parquet", arrow.PARQUET, arrow.read_parquet),
}
"""Each format's suffixes, how its files start, and its reader. HDF5 opens its files itself."""
SUFFIXES = {suffix: name for name, (suffixes, *_) in _FORMATS.items() for suffix in suffixes.split()}
_LABEL_READERS: dict[str, _Reader] = {
    ".label": raw.read_label,
    ".labels": text.read_text,
    ".bin": raw.read_raw_labels,
}
DATA_FRAME = Path("data frame")
"""What messages and results call a table in memory."""
_SCENE = "folder of npy"
_SETTLED_SECONDS = 2
"""A file that changed more recently could change again, and keep its time stamp."""


def recognise(path: Path) -> str:
    """The format's name."""
    if numpy_files.is_scene(path):
        return _SCENE
    name, head = SUFFIXES.get(path.suffix.lower()), read_head(path)
    for signed, (_, signatures, _) in _FORMATS.items():
        if head.startswith(signatures) and not (name == "text" and head.startswith(b"MATLAB ")):
            return signed
    if head[512:].startswith(hdf5.SIGNATURE):
        return "HDF5"
    if name is None:
        is_packed = path.suffix in (".gz", ".bz2", ".xz", ".zst")
        cause = f"Its format is not known: voxtool reads {' '.join(sorted(SUFFIXES))}."
        raise FileError(cause, "Unpack it first." if is_packed else "Rename or convert it.")
    return name


@lru_cache(4)
def _shared_facts(*_version: Hashable) -> dict[Hashable, Any]:
    return {}


def _facts(path: Path, options: ReadOptions) -> dict[Hashable, Any]:
    """Shared between openings of an unchanged file, so that reading it piece by piece takes linear time."""
    stat = path.stat()
    if options.frames is None or path.is_dir() or time.time() - stat.st_ctime < _SETTLED_SECONDS:
        return {}
    version = stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return _shared_facts(*version, replace(options, frames=None))


def open_root(path: Path, options: ReadOptions, stack: ExitStack, read: _Reader | None = None) -> Entry:
    """The top of a file, which stays open until `stack` closes. Call it under `files.reading`."""
    if not read and (name := recognise(path)) == _SCENE:
        root = numpy_files.read_scene(path, options, stack)
    elif read := read or _FORMATS[name][2]:
        root = read(stack.enter_context(open(path, "rb")), options)  # noqa: SIM115
    else:
        root = hdf5_tree.Hdf5Group(stack.enter_context(hdf5.open_file(path)))
    root.file, root.stack, root.facts, root.beside = path, stack, _facts(path, options), {}
    return root


def open_data_frame(frame: Any, options: ReadOptions, stack: ExitStack) -> Entry:
    """A table in memory, as the top of a file. Call it under `files.reading`."""
    root = arrow.read_data_frame(frame, options)
    root.file, root.stack, root.facts, root.beside = DATA_FRAME, stack, {}, {}
    return root


def open_beside(root: Entry, path: Path, options: ReadOptions, as_labels: bool) -> Entry:
    """The top of a file that goes with `root`'s, and stays open with it."""
    if path not in root.beside:
        read = _LABEL_READERS.get(path.suffix.lower()) if as_labels else None
        if read:
            read_head(path)
        shared = ("encoding", "decimal", "frames", "extra_points")
        own = ReadOptions(**{name: getattr(options, name) for name in shared})
        root.beside[path] = open_root(path, own, root.stack, read)
    return root.beside[path]


def find_entry(root: Entry, path: str) -> Entry:
    """What is at `path`, if it can be read at all."""
    if (entry := root.find(path)) is None:
        raise DataError(f"It has no {path}; it holds {listing(root.walk())}.", "Name one of those.")
    if entry.fault and entry.is_broken:
        raise entry.fault
    return entry


@contextmanager
def opened(address: AddressLike, options: ReadOptions = NO_OPTIONS) -> Iterator[Entry]:
    """What `address` names. Errors inside get its file as their place."""
    address = Address.parse(address)
    with reading(address.file), ExitStack() as stack:
        yield find_entry(open_root(address.file, options, stack), address.path)
