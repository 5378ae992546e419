"""A writable folder for compiled kernels."""

import os
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path


@cache
def cache_folder() -> Path:
    """`$VOXTOOL_CACHE_DIR`, else the user's cache folder, else a private one among the temporary files."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    for candidate in (os.environ.get("VOXTOOL_CACHE_DIR"), os.path.join(home, "voxtool")):
        if candidate and not candidate.startswith("~"):
            with suppress(OSError):
                os.makedirs(candidate, exist_ok=True)
                if os.access(candidate, os.W_OK | os.X_OK):
                    return Path(candidate)
    with suppress(OSError, AttributeError):
        folder = Path(tempfile.gettempdir(), f"voxtool-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        # We run what the folder holds, so nobody else may have been able to write it.
        status = folder.lstat()
        if status.st_uid == os.getuid() and not status.st_mode & 0o077:
            return folder
    return Path(tempfile.mkdtemp(prefix="voxtool-"))
