"""Telling the notes that datasets keep beside their scans from scans that would be left out unnoticed."""

import gzip
import os
import re
import zlib
from pathlib import PurePath

from voxtool.inputs import SUFFIXES
from voxtool.inputs.names import split_name, without_gz
from voxtool.remote import paths

ANY_TEXT = (".txt", ".csv", ".tsv")
"""Unlike `.xyz` and `.pts`, these do not say that a file holds points."""
_NOTE_NAME = re.compile(r"calib.*|.*poses?|times(tamps.*)?|.*trinsics?.*|readme.*|licen[sc]e.*|dataformat")
_STANDARD_NAME = re.compile(r"readme.*|licen[sc]e.*|calib(ration)?|poses|times(tamps)?", re.IGNORECASE)
_NOTE_FOLDER = re.compile(
    r"(.*/)?(calib(s|ration)?|labels?(_\w+)?|poses?|planes|(in|ex)trinsics?|oxts(/data)?)"
)
_SETTING = re.compile(r"\s*(#|\w+\s*[:=]\s)")
_NUMBER = re.compile(r"(?<![\w.])\d*\.?\d+\.?(?:[eE][-+]?\d+)?(?![\w.])")
_HEAD_BYTES = 1 << 14
_UNREAD_CLOUDS = (".e57", ".ptx", ".asc", ".xyzn", ".xyzrgb")
_PACKED = (".gz", ".bz2", ".xz", ".zst")


def is_named_like_a_note(file: str) -> bool:
    """Whether a text file or its folder is named like a README, calibrations, poses or boxes."""
    path = PurePath(without_gz(file).lower())
    return bool(_NOTE_NAME.fullmatch(path.stem) or _NOTE_FOLDER.fullmatch(str(path.parent)))


def is_note(file: str, among_text: bool = False) -> bool:
    """Whether a text file is named like a note, or has no row of three numbers.

    Among scans that are text themselves, only a standard name is enough: `t_pose.txt` may be one of them.
    """
    if _STANDARD_NAME.fullmatch(split_name(file)[0]) or (not among_text and is_named_like_a_note(file)):
        return True
    if not paths.isfile(file) or not paths.access(file, os.R_OK):
        return False
    try:
        copy = paths.local_copy(paths.as_path(file))
        with open(copy, "rb") if without_gz(file) == file else gzip.open(copy) as stream:
            head = stream.read(_HEAD_BYTES)
    except (OSError, EOFError, zlib.error):
        return False
    # Only digits matter, and without its zero bytes UTF-16 has those of ASCII.
    lines = head.replace(b"\0", b"").decode("ascii", "ignore").splitlines()
    return not any(len(_NUMBER.findall(line)) >= 3 and not _SETTING.match(line) for line in lines)


def is_unreadable_scan(file: str) -> bool:
    """Whether a file's name says that it is a scan, but in a format that is not read, or still packed."""
    name, suffix = os.path.splitext(file)
    if suffix.lower() in _PACKED:
        return os.path.splitext(name)[1].lower() in SUFFIXES.keys() - ANY_TEXT and not paths.exists(name)
    return suffix.lower() in _UNREAD_CLOUDS
