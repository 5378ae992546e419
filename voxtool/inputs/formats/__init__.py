"""Bytes to named arrays. A file's format is recognised by its first bytes, or else by its suffix."""

import os
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from voxtool.core.errors import DataError, FileError
from voxtool.inputs.address import Address, AddressLike
from voxtool.inputs.formats import (
    arrow,
    bag_files,
    bags,
    gzipped,
    hdf5,
    hdf5_tree,
    las,
    numpy_files,
    pcd,
    ply,
    raw,
    text,
)
from voxtool.inputs.formats.files import check_head, read_head, reading
from voxtool.inputs.names import split_name, without_gz
from voxtool.inputs.options import NO_OPTIONS, ReadOptions
from voxtool.inputs.tree import Entry, listing
from voxtool.remote.paths import abspath, isdir, local_copy

BAG = "ROS bag"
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
    BAG: (".bag .db3 .mcap", (bag_files.ROS_1, bag_files.MCAP), None),
}
"""Each format's suffixes, how its files start, and its reader. HDF5 and bags open their files themselves."""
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


def folder_files(path: Path) -> list[Path]:
    """The files of a folder that is one input: a scene's arrays, or a ROS 2 bag. None for anything else."""
    return numpy_files.scene_files(path) or bag_files.in_folder(path)


def is_one_input(folder: Path) -> bool:
    """Whether a folder is one input, and not a folder of inputs."""
    return numpy_files.is_scene(folder) or bool(bag_files.in_folder(folder))


def named_format(path: str | os.PathLike[str]) -> str | None:
    """The format that a file's name gives it, if that can be read. HDF5 cannot be gzipped."""
    name = SUFFIXES.get(split_name(path)[1])
    return None if name == "HDF5" and without_gz(os.fspath(path)) != os.fspath(path) else name


def stem_of(path: str | os.PathLike[str]) -> str:
    """An input's name without its suffix. A dot in a folder's name, as in `run_1.2`, starts none."""
    name = os.path.basename(abspath(path))
    return name if not named_format(name) and isdir(path) else split_name(name)[0]


def is_bag(path: Path) -> bool:
    """Whether an input's name or folder says that it is a recording, whose frames may not fit in memory."""
    return named_format(path) == BAG or bool(bag_files.in_folder(path))


def _is_gzipped(path: Path, head: bytes) -> bool:
    """Raw numbers may start with any bytes, so for those the name must say so too."""
    return head.startswith(gzipped.SIGNATURE) and path.suffix.lower() not in (".bin", ".label")


def _identify(path: Path) -> tuple[str, bool]:
    """The format's name, and whether the file is gzipped."""
    if is_one_input(path):
        return _SCENE if numpy_files.is_scene(path) else BAG, False
    name, head = SUFFIXES.get(split_name(path)[1]), read_head(path)
    if is_packed := _is_gzipped(path, head):
        head = check_head(gzipped.unpacked_head(local_copy(path)))
    signed = (each for each, (_, signatures, _) in _FORMATS.items() if head.startswith(signatures))
    if not (name == "text" and head.startswith(b"MATLAB ")):
        name = next(signed, "HDF5" if head[512:].startswith(hdf5.SIGNATURE) else name)
    if name == "HDF5" and is_packed:
        raise FileError(
            "This is gzipped HDF5, which cannot be read in place.", "Unpack it first, with gunzip."
        )
    if name is None:
        is_archive = split_name(path)[1] in (".tar", ".tgz", ".bz2", ".xz", ".zst", ".zstd")
        cause = f"Its format is not known: voxtool reads {' '.join(sorted(SUFFIXES))}."
        raise FileError(cause, "Unpack it first." if is_archive else "Rename or convert it.")
    return name, is_packed


def recognise(path: Path) -> str:
    """The format's name."""
    name, is_packed = _identify(path)
    return "gzipped " * is_packed + name


@lru_cache(4)
def _shared_facts(*_version: Hashable) -> dict[Hashable, Any]:
    return {}


def settled_version(path: Path) -> tuple[Hashable, ...] | None:
    """What differs once an input has changed; None if it changed too recently to tell."""
    stats = [file.stat() for file in folder_files(path) or [path]]
    if any(time.time() - stat.st_ctime < _SETTLED_SECONDS for stat in stats):
        return None
    return tuple(
        (stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats
    )


def _facts(path: Path, options: ReadOptions) -> dict[Hashable, Any] | None:
    """Shared between openings of an unchanged file, so that reading it piece by piece takes linear time."""
    version = options.frames and settled_version(path)
    return _shared_facts(*version, replace(options, frames=None)) if version else None


def open_root(path: Path, options: ReadOptions, stack: ExitStack, read: _Reader | None = None) -> Entry:
    """The top of a file, which stays open until `stack` closes. Call it under `files.reading`."""
    name, is_packed = ("", _is_gzipped(path, read_head(path))) if read else _identify(path)
    shared = _facts(path, options)
    file = local_copy(path, folder_files(path) if name in (_SCENE, BAG) else ())
    if name == _SCENE:
        root = numpy_files.read_scene(file, options, stack)
    elif name == BAG:
        root = bags.read_bag(file, options, stack, shared)
    elif read := read or _FORMATS[name][2]:
        stream = gzipped.open_unpacked(file) if is_packed else open(file, "rb")  # noqa: SIM115
        root = read(stack.enter_context(stream), options)
    else:
        root = hdf5_tree.Hdf5Group(stack.enter_context(hdf5.open_file(file)))
    root.file, root.stack, root.facts, root.beside = path, stack, {} if shared is None else shared, {}
    return root


def open_data_frame(frame: Any, options: ReadOptions, stack: ExitStack) -> Entry:
    """A table in memory, as the top of a file. Call it under `files.reading`."""
    root = arrow.read_data_frame(frame, options)
    root.file, root.stack, root.facts, root.beside = DATA_FRAME, stack, {}, {}
    return root


def open_beside(root: Entry, path: Path, options: ReadOptions, as_labels: bool) -> Entry:
    """The top of a file that goes with `root`'s, and stays open with it."""
    if path not in root.beside:
        read = _LABEL_READERS.get(split_name(path)[1]) if as_labels else None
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
