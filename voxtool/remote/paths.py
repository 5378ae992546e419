"""`os.path` and `pathlib` for names that may be URLs. A local name goes straight to the standard library."""

import errno
import glob as local_glob
import os
import posixpath
import re
import stat as modes
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PosixPath
from typing import Any, Self

from voxtool.core.errors import OptionError
from voxtool.core.urls import CREDENTIALS, is_url, without_credentials
from voxtool.remote import catalog, copies

StrPath = str | os.PathLike[str]


class Url(PosixPath):
    """A URL without credentials, as a path. `os.fspath` gives its text, which the system cannot open."""

    def __str__(self) -> str:
        return super().__str__().replace(":/", "://", 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (str(self), CREDENTIALS.of(str(self)))

    @property
    def parent(self) -> Self:
        return self if len(self.parts) <= 2 else super().parent

    @property
    def parents(self) -> tuple[Self, ...]:
        return tuple(super().parents)[:-2]

    def absolute(self) -> Self:
        return self

    def resolve(self, strict: bool = False) -> Self:
        return self

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return stat(self)

    def lstat(self) -> os.stat_result:
        return stat(self)

    def exists(self, **_: bool) -> bool:
        return exists(self)

    def is_file(self, **_: bool) -> bool:
        return isfile(self)

    def is_dir(self, **_: bool) -> bool:
        return isdir(self)

    def is_symlink(self) -> bool:
        return False

    def glob(self, pattern: str, **_: Any) -> Iterator[Self]:  # type: ignore[override]
        return (self / match for match in glob(pattern, self))

    def open(self, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        assert mode in ("r", "rb"), "Only `store.safe.replacing` writes."
        return local_copy(self).open(mode, *arguments, **options)


def _restored(text: str, _credentials: object) -> Url:
    return Url(text)


def as_path(name: StrPath) -> Path:
    """`Path(name)`, or a `Url`."""
    if isinstance(name, Url):
        return name
    if not is_url(name):
        return Path(name)
    scheme, rest = re.split("://?", os.fspath(name), maxsplit=1)
    if scheme.lower() in ("file", "local"):
        return Path("/", rest.removeprefix("localhost/"))
    text = without_credentials(f"{scheme.lower()}://{rest}")
    if "::" in scheme or not rest.strip("/"):
        what = "a chain of file systems" if "::" in scheme else "no bucket or host"
        raise OptionError(f"{text} is a URL with {what}.", "Write it like s3://BUCKET/KEY.")
    copies.clear_up()
    return Url(text)


def _url(name: StrPath) -> str:
    """The one spelling of a URL, or "" for a local name."""
    if not is_url(name):
        return ""
    if not isinstance(url := as_path(name), Url):
        return ""
    scheme, server, *rest = url.parts
    return f"{scheme}//{server}{posixpath.normpath('/' + '/'.join(rest))}".rstrip("/")


def abspath(name: StrPath) -> str:
    return _url(name) or os.path.abspath(name)


def realpath(name: StrPath) -> str:
    return _url(name) or os.path.realpath(name)


def normpath(name: StrPath) -> str:
    return _url(name) or os.path.normpath(name)


def commonpath(names: Iterable[str]) -> str:
    """Of absolute names. URLs in several buckets have only `SCHEME:` in common, which `relpath` can take."""
    names = list(names)
    if len({name.partition(":")[0] if is_url(name) else "" for name in names}) > 1:
        raise OptionError(
            f"{min(names)} and {max(names)} are in different kinds of storage, so no folder holds both.",
            "Give each a batch of its own.",
        )
    return normpath(os.path.commonpath(names))


def stat(name: StrPath) -> os.stat_result:
    if not (url := _url(name)):
        return os.stat(name)
    if (found := catalog.current().find(url)) is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
    return found.status


def _test(local: Callable[[StrPath], bool], of_mode: Callable[[int], bool]) -> Callable[[StrPath], bool]:
    def test(name: StrPath) -> bool:
        if not is_url(name):
            return local(name)
        try:
            return of_mode(as_path(name).stat().st_mode)
        except OSError:
            return False

    return test


exists, lexists = _test(os.path.exists, bool), _test(os.path.lexists, bool)
isfile, isdir = _test(os.path.isfile, modes.S_ISREG), _test(os.path.isdir, modes.S_ISDIR)


def holds_file(folder: Path, name: str) -> bool:
    """Whether `folder` is one, and has that file. A server is not asked for what would lie below a file."""
    return (not is_url(folder) or isdir(folder)) and isfile(folder / name)


def access(name: StrPath, mode: int) -> bool:
    """A server tells what it allows only when it is asked for that."""
    return is_url(name) or os.access(name, mode)


def makedirs(folder: Path) -> None:
    """Make a folder if it is missing. At a URL, a folder comes with its first file."""
    if not is_url(folder):
        os.makedirs(folder, exist_ok=True)


class _Member:
    """As `os.DirEntry`."""

    def __init__(self, path: str, is_folder: bool) -> None:
        self.path, self.name, self._is_folder = path, os.path.basename(path), is_folder

    def is_dir(self) -> bool:
        return self._is_folder

    def is_symlink(self) -> bool:
        return False


def scandir(folder: StrPath) -> list[Any]:
    """All that `os.scandir` gives."""
    if url := _url(folder):
        return [_Member(each.url, each.is_folder) for each in catalog.current().members(url)]
    with os.scandir(folder) as scan:
        return list(scan)


def survey(folder: Path) -> None:
    """Say that this step will ask about many files below `folder`. A server then lists them all at once."""
    if isinstance(folder, Url):
        with suppress(PermissionError):
            scandir(folder)


def glob(pattern: str, root: Path) -> list[str]:
    """The matches below `root`, by the rules of `glob.glob` with `recursive=True`."""
    if not isinstance(root, Url):
        return local_glob.glob(pattern, root_dir=root, recursive=True)
    with catalog.remembering():
        return list(dict.fromkeys(_matches(_url(root), "", pattern.split("/"))))


def _matches(root: str, below: str, parts: list[str]) -> Iterator[str]:
    first, *rest = parts
    if first in ("", "."):
        yield from _matches(root, below, rest) if rest else [below]
        return
    if first == "**":
        yield from _matches(root, below, rest) if rest else [below] * bool(below)
    for member in scandir(f"{root}/{below}"):
        if member.name and fnmatchcase(member.name, first) and (member.name[0] != "." or first[0] == "."):
            if member.is_dir() and (rest or first == "**"):
                yield from _matches(root, f"{below}{member.name}/", parts if first == "**" else rest)
            elif not rest:
                yield below + member.name


def local_copy(path: Path, members: Iterable[Path] = ()) -> Path:
    """`path` itself if it is local. Else a copy of its object, or of its `members` if it is a folder."""
    if not (url := _url(path)):
        return path
    with catalog.remembering():
        return copies.fetch(url, list(map(_url, members)))
