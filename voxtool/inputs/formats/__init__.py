"""Opening a file of any format, recognised by its first bytes or else by its suffix."""

from contextlib import ExitStack
from pathlib import Path

from voxtool.core.errors import DataError, FileError
from voxtool.inputs.address import Address
from voxtool.inputs.formats import hdf5, hdf5_tree
from voxtool.inputs.formats.files import read_head
from voxtool.inputs.formats.las import read_las
from voxtool.inputs.formats.numpy_files import read_bin, read_npy, read_npz
from voxtool.inputs.formats.pcd import read_pcd
from voxtool.inputs.formats.ply import read_ply
from voxtool.inputs.formats.text import read_text
from voxtool.inputs.options import ReadOptions
from voxtool.inputs.tree import Node, listing

_BY_SUFFIX = {
    **dict.fromkeys((".h5", ".hdf5", ".hdf", ".he5", ".mat"), "HDF5"),
    **dict.fromkeys((".csv", ".tsv", ".txt", ".xyz", ".pts"), "text"),
    **{
        ".npy": "npy",
        ".npz": "npz",
        ".bin": "bin",
        ".ply": "PLY",
        ".pcd": "PCD",
        ".las": "LAS",
        ".laz": "LAS",
    },
}
SUFFIXES = frozenset(_BY_SUFFIX)
_BY_SIGNATURE = {
    (hdf5.SIGNATURE, b"MATLAB "): "HDF5",
    (b"\x93NUMPY",): "npy",
    (b"PK\x03\x04\x14\x00", b"PK\x03\x04\x2d\x00"): "npz",
    (b"ply\n", b"ply\r\n"): "PLY",
    (b"# .PCD",): "PCD",
    (b"LASF",): "LAS",
}


def recognise(path: Path, head: bytes) -> str:
    """The format's name."""
    name = _BY_SUFFIX.get(path.suffix.lower())
    for signatures, signed in _BY_SIGNATURE.items():
        if head.startswith(signatures) and not (name == "text" and head.startswith(b"MATLAB ")):
            return signed
    if head[512:].startswith(hdf5.SIGNATURE):
        return "HDF5"
    if name is None:
        remedy = (
            "Unpack it first." if path.suffix in (".gz", ".bz2", ".xz", ".zst") else "Rename or convert it."
        )
        raise FileError(f"Its format is not known: voxtool reads {' '.join(sorted(SUFFIXES))}.\n{remedy}")
    return name


def _open_root(path: Path, name: str, head: bytes, options: ReadOptions, stack: ExitStack) -> Node:
    if name == "HDF5":
        return hdf5_tree.Group(stack.enter_context(hdf5.open_file(path, head)))
    if name == "text":
        return read_text(path, options.columns)
    stream = stack.enter_context(open(path, "rb"))  # noqa: SIM115
    if name == "npy":
        return read_npy(stream, path.stat().st_size)
    if name == "npz":
        return read_npz(stream, stack)
    if name == "bin":
        return read_bin(stream, path, options.width)
    return {"PLY": read_ply, "PCD": read_pcd, "LAS": read_las}[name](stream, path)


def open_node(address: Address, options: ReadOptions, stack: ExitStack) -> Node:
    """What `address` names. The file stays open until `stack` closes. Call it under `files.reading`."""
    head = read_head(address.file)
    root = _open_root(address.file, recognise(address.file, head), head, options, stack)
    node = root.find(address.path)
    if node is None:
        raise DataError(f"It has no {address.path}; it holds {listing(root.walk())}.\nName one of those.")
    if node.is_broken:
        raise FileError(node.fault)
    return node
