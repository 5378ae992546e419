"""A ROS bag's files, and a form of them that rosbags can open.

A packed bag is unpacked here, into a folder that a batch's workers share. rosbags would give each worker a
copy of its own, and leave that behind when the worker is killed.
"""

import re
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from voxtool.core.errors import FileError
from voxtool.core.extras import require
from voxtool.core.progress import report
from voxtool.inputs.formats import gzipped
from voxtool.inputs.formats.files import read_head, size_of
from voxtool.remote.copies import scratch_folder, shared_folder
from voxtool.remote.paths import holds_file

ROS_1, MCAP = b"#ROSBAG V", b"\x89MCAP0\r\n"
"""How the files start."""
_SUFFIXES = {ROS_1: ".bag", MCAP: ".mcap", b"SQLite format 3": ".db3"}
_METADATA = "metadata.yaml"
_STORAGE = (".db3", ".mcap", ".db3.zstd", ".mcap.zstd")
_PACKED_FILES = re.compile(rb"""^( *compression_mode: *)["']?file\b["']?""", re.IGNORECASE | re.MULTILINE)
_URI_SIGNS = re.compile("[%?#]")
"""rosbags gives SQLite a file's path as a URI, without quoting these."""


def in_folder(path: Path) -> list[Path]:
    """The files of a ROS 2 bag's folder; none for anything else."""
    if not holds_file(path, _METADATA):
        return []
    stored = sorted(file for file in path.glob("[!.]*") if file.name.endswith(_STORAGE))
    return [path / _METADATA, *stored] if stored else []


def readable_bag(path: Path, stack: ExitStack) -> tuple[Path, bool]:
    """A path for rosbags that lasts as long as `stack`, and whether the bag is ROS 1's."""
    if files := in_folder(path):
        if _PACKED_FILES.search(files[0].read_bytes()):
            return stack.enter_context(shared_folder(_version(files), partial(_restate, files))), False
        if any(_URI_SIGNS.search(file.name) for file in files):
            _restate(files, folder := stack.enter_context(scratch_folder()))
            return folder, False
        return _under_a_plain_name(path, path.suffix, stack), False
    head = read_head(path)
    if is_packed := head.startswith(gzipped.SIGNATURE):
        head = gzipped.unpacked_head(path)
    if not (suffix := next((name for start, name in _SUFFIXES.items() if head.startswith(start)), "")):
        raise FileError("This is not a ROS bag or an MCAP file.", "Check that its suffix matches its format.")
    if head.startswith(MCAP) and b"\4\0\0\0ros1" in head[:32]:
        cause = "This MCAP file holds ROS 1 messages, and only ROS 2's can be read from one."
        raise FileError(cause, "Give the bag that it was converted from.")
    if not is_packed:
        return _under_a_plain_name(path, suffix, stack), suffix == ".bag"

    def unpack(folder: Path) -> None:
        with open(folder / f"recording{suffix}", "wb") as stream:
            gzipped.unpack(path, stream)

    return stack.enter_context(
        shared_folder(_version([path]), unpack)
    ) / f"recording{suffix}", suffix == ".bag"


def _version(files: list[Path]) -> list[tuple[int, ...]]:
    return [(each.st_dev, each.st_ino, each.st_size, each.st_ctime_ns) for each in map(Path.stat, files)]


def _under_a_plain_name(path: Path, suffix: str, stack: ExitStack) -> Path:
    """rosbags knows a file's format by its suffix."""
    if path.suffix == suffix and not _URI_SIGNS.search(str(path)):
        return path
    link = stack.enter_context(scratch_folder()) / ("recording" if path.is_dir() else f"recording{suffix}")
    link.symlink_to(path.absolute())
    return link


def _plain(name: str) -> str:
    return _URI_SIGNS.sub(lambda sign: f"={ord(sign[0]):x}", name)


def _restate(files: list[Path], folder: Path) -> None:
    """Put the same bag in `folder`, under plain names and unpacked. Files that are not packed are linked."""
    yaml, (metadata, *stored) = require("ruamel.yaml", "ros", "Reading ROS 2 bags").YAML(typ="safe"), files
    text, is_packed = _PACKED_FILES.subn(rb'\1""', metadata.read_bytes())
    facts = (document := yaml.load(text))["rosbag2_bagfile_information"]
    facts["relative_file_paths"] = list(map(_plain, facts["relative_file_paths"]))
    yaml.dump(document, folder / _METADATA)
    for file in stored:
        if is_packed and file.suffix == ".zstd":
            _unpack_zstd(file, folder / _plain(file.name))
        else:
            (folder / _plain(file.name)).symlink_to(file.absolute())


def _unpack_zstd(file: Path, unpacked: Path) -> None:
    zstandard = require("zstandard", "ros", "Reading a compressed ROS 2 bag")
    with open(file, "rb") as packed, open(unpacked, "wb") as target:
        size = size_of(packed)
        source = zstandard.ZstdDecompressor().stream_reader(packed, read_across_frames=True)
        while data := source.read(1 << 20):
            gzipped.write_unpacked(target, data)
            report("Unpacking", packed.tell(), size)
