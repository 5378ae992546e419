"""Bytes to named arrays. A file's format is recognised by its first bytes, or else by its suffix."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from voxtool.core.errors import DataError, FileError
from voxtool.inputs.address import Address, AddressLike
from voxtool.inputs.formats import hdf5, hdf5_tree, las, numpy_files, pcd, ply, text
from voxtool.inputs.formats.files import read_head, reading
from voxtool.inputs.options import NO_OPTIONS, ReadOptions
from voxtool.inputs.tree import Entry, listing

_Reader = Callable[[IO[bytes], ReadOptions], Entry]
_FORMATS: dict[str, tuple[str, tuple[bytes, ...], _Reader | None]] = {
    "HDF5": (".h5 .hdf5 .hdf .he5 .mat", (hdf5.SIGNATURE, b"MATLAB "), None),
    "text": (".csv .tsv .txt .xyz .pts", (), text.read_text),
    "npy": (".npy", (b"\x93NUMPY",), numpy_files.read_npy),
    "npz": (".npz", (b"PK\x03\x04\x14\x00", b"PK\x03\x04\x2d\x00"), numpy_files.read_npz),
    "bin": (".bin", (), numpy_files.read_bin),
    "PLY": (".ply", (b"ply\n", b"ply\r\n"), ply.read_ply),
    "PCD": (".pcd", (b"# .PCD",), pcd.read_pcd),
    "LAS": (".las .laz", (b"LASF",), las.read_las),
}
"""Each format's suffixes, how its files start, and its reader. HDF5 opens its files itself."""
SUFFIXES = {suffix: name for name, (suffixes, *_) in _FORMATS.items() for suffix in suffixes.split()}


def recognise(path: Path) -> str:
    """The format's name."""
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


def open_entry(address: Address, options: ReadOptions, stack: ExitStack) -> Entry:
    """What `address` names. The file stays open until `stack` closes. Call it under `files.reading`."""
    if read := _FORMATS[recognise(address.file)][2]:
        root = read(stack.enter_context(open(address.file, "rb")), options)  # noqa: SIM115
    else:
        root = hdf5_tree.Hdf5Group(stack.enter_context(hdf5.open_file(address.file)))
    root.file, root.stack = address.file, stack
    if (entry := root.find(address.path)) is None:
        raise DataError(f"It has no {address.path}; it holds {listing(root.walk())}.", "Name one of those.")
    if entry.fault and entry.is_broken:
        raise entry.fault
    return entry


@contextmanager
def opened(address: AddressLike, options: ReadOptions = NO_OPTIONS) -> Iterator[Entry]:
    """What `address` names. Errors inside get its file as their place."""
    address = Address.parse(address)
    with reading(address.file), ExitStack() as stack:
        yield open_entry(address, options, stack)
