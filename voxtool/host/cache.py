"""A folder for compiled kernels. We run what it holds, so no other user may be able to change that."""

import os
import stat
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from voxtool.core.warnings import warn


def is_ours(status: os.stat_result) -> bool:
    """Whether a file or folder belongs to this user. Windows reports no owners."""
    return os.name != "posix" or status.st_uid == os.geteuid()


def is_private(status: os.stat_result) -> bool:
    """Whether this is a folder to which only this user can write."""
    is_shared = os.name == "posix" and status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return stat.S_ISDIR(status.st_mode) and is_ours(status) and not is_shared


def _private_folder_in(parent: Path) -> Path | None:
    folder = parent / f"voxtool-{os.geteuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder if is_private(folder.lstat()) else None


def _usable_part(folder: Path) -> Path | None:
    """`folder` if only we can write to it, or a private folder inside it if it is ours or root's to share."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK | os.X_OK):
        return None
    if is_private(status := folder.stat()):
        return folder
    if is_ours(status) or status.st_uid == 0:
        return _private_folder_in(folder)
    warn(
        "Another user owns it, so it keeps no kernels.",
        "Set VOXTOOL_CACHE_DIR to your own.",
        folder,
    )
    return None


@cache
def cache_folder() -> Path:
    """`$VOXTOOL_CACHE_DIR`, else the user's cache folder, else a private one among the temporary files."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    for candidate in (os.environ.get("VOXTOOL_CACHE_DIR"), os.path.join(home, "voxtool")):
        if candidate and not candidate.startswith("~"):
            with suppress(OSError):
                if folder := _usable_part(Path(candidate)):
                    return folder
    with suppress(OSError):
        if os.name == "posix" and (folder := _private_folder_in(Path(tempfile.gettempdir()))):
            return folder
    return Path(tempfile.mkdtemp(prefix="voxtool-"))
