"""Local copies of objects and of unpacked bags, in a folder under TMPDIR that a user's processes share.

Each copy has a folder of its own, which whoever uses it keeps locked. So the workers of a batch download a
large input once, and a folder that nobody has locked is a leftover, which any process removes.
"""

import atexit
import errno
import fcntl
import os
import shutil
import tempfile
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from voxtool.core.errors import FileError, LimitError, OvertakenError
from voxtool.core.progress import report
from voxtool.host.cache import is_private
from voxtool.remote import catalog, client

_KEPT = 3
"""A thread keeps its last copies: enough for an input, its features and its labels."""
_ONE_REQUEST_BYTES = 4 << 20
"""A larger object may come in pieces, and so from two versions."""
_ATTEMPTS = 8


@cache
def _top_in(parent: str) -> Path:
    top = Path(os.path.abspath(parent), f"voxtool-copies-{os.getuid()}")
    atexit.register(_sweep, top)
    _sweep(top)
    return top


def _sweep(top: Path) -> None:
    with suppress(OSError):
        for folder in top.iterdir() if is_private(top.lstat()) else ():
            _remove_if_unused(folder)


def clear_up() -> None:
    """Remove leftovers, once now and again as this process ends, since workers are killed and leave some."""
    _top_in(tempfile.gettempdir())


def _lock(folder: Path, mode: int) -> int | None:
    """A descriptor that holds the folder's lock; None if the folder has gone."""
    with suppress(FileNotFoundError):
        descriptor = os.open(folder, os.O_RDONLY)
        with suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(descriptor, mode)
            if os.path.samestat(os.fstat(descriptor), folder.stat()):
                return descriptor
        os.close(descriptor)
    return None


def _remove_if_unused(folder: Path) -> None:
    with suppress(OSError):
        if (descriptor := _lock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)) is not None:
            shutil.rmtree(folder, ignore_errors=True)
            os.close(descriptor)


def _let_go(descriptor: int, folder: Path) -> None:
    os.close(descriptor)
    _remove_if_unused(folder)


class _Hold:
    """Keeps a folder until this is dropped or released."""

    def __init__(self, name: str) -> None:
        top, descriptor = _top_in(tempfile.gettempdir()), None
        self.folder = top / name
        while descriptor is None:
            top.mkdir(0o700, exist_ok=True)
            if not is_private(top.lstat()):
                raise FileError(f"Another user can write to {top}.", "Set TMPDIR to a folder of your own.")
            with suppress(FileExistsError):
                os.mkdir(self.folder)
            descriptor = _lock(self.folder, fcntl.LOCK_SH)
        self.release = weakref.finalize(self, _let_go, descriptor, self.folder)

    def fill(self, write: Callable[[Path], None]) -> Path:
        """A folder that `write` has filled, in this process or in another that came first."""
        if not (whole := self.folder / "whole").exists():
            with open(self.folder / "lock", "wb") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                try:
                    if not whole.exists():
                        shutil.rmtree(unfinished := self.folder / "partial", ignore_errors=True)
                        unfinished.mkdir()
                        write(unfinished)
                        unfinished.rename(whole)
                finally:
                    fcntl.flock(lock, fcntl.LOCK_UN)  # A forked child may have the descriptor too.
        return whole


@contextmanager
def shared_folder(key: object, write: Callable[[Path], None]) -> Iterator[Path]:
    """A folder that `write` fills once for all the processes that ask with this `key` at the same time."""
    hold = _Hold(xxh3_128_hexdigest(ascii(key).encode()))
    try:
        yield hold.fill(write)
    finally:
        hold.release()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """An empty folder for the length of the block."""
    hold = _Hold(uuid.uuid4().hex)
    try:
        yield hold.folder
    finally:
        hold.release()


def is_copy(file: str) -> bool:
    """Whether a local file stands for an object, and so has none of its neighbours."""
    return Path(file).parents[2:3] == (_top_in(tempfile.gettempdir()),) if "voxtool-" in file else False


class _Recent(threading.local):
    def __init__(self) -> None:
        self.holds: dict[str, _Hold] = {}


_recent = _Recent()


def fetch(url: str, members: list[str] | None = None) -> Path:
    """A copy of the object at `url`, or of a folder's `members`. It has the same name."""
    for _ in range(_ATTEMPTS):
        objects = [_existing(each) for each in members or [url]]
        name, holds = xxh3_128_hexdigest(ascii(objects).encode()), _recent.holds
        holds[name] = hold = holds.pop(name, None) or _Hold(name)
        while len(holds) > _KEPT:
            del holds[next(iter(holds))]
        copy = hold.folder / "whole" / os.path.basename(url)
        with suppress(OvertakenError):
            hold.fill(partial(_download, url, objects))
            return copy
    raise client.overtaken(url)


def _existing(url: str) -> client.Object:
    if (found := catalog.current().find(url)) is None or found.is_folder:
        code = errno.EISDIR if found else errno.ENOENT
        raise OSError(code, os.strerror(code), url)
    return found


def _download(url: str, objects: list[client.Object], folder: Path) -> None:
    """Raises `OvertakenError` if an object has changed meanwhile."""
    if sum(each.size for each in objects) > shutil.disk_usage(folder).free:
        cause = f"There is no room for a copy of it in {tempfile.gettempdir()}."
        raise LimitError(cause, "Set TMPDIR to a folder with more room.", url)
    for each in objects:
        file = folder / (os.path.basename(url) + each.url.removeprefix(url))
        file.parent.mkdir(parents=True, exist_ok=True)
        report("Downloading", 0, 0)
        client.download(each.url, str(file))
        report("Downloading", 1, 1)
        is_doubtful = each.size > _ONE_REQUEST_BYTES or file.stat().st_size != each.size
        if is_doubtful and not each.is_same(catalog.current().refresh(each.url)):
            raise client.overtaken(each.url)
