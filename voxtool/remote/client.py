"""Every request to a storage's server, through fsspec. Its failures become the system's errors, or ours."""

import errno
import mimetypes
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from xxhash import xxh3_64_intdigest

from voxtool.core.errors import (
    FileError,
    MissingExtraError,
    OptionError,
    OvertakenError,
    StorageError,
    VoxtoolError,
    first_line,
)
from voxtool.core.extras import install_hint, require
from voxtool.core.urls import CREDENTIALS, server_of

_S3, _WEB = ("s3", "s3a"), ("http", "https")
_OBJECT_STORES = (*_S3, "gs", "gcs", "az", "abfs", "abfss", "oss", "oci")
"""Here an upload appears whole or not at all. Elsewhere, it goes to another name first."""
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "modified", "Last-Modified", "modify", "created")
"""What file systems call something that changes whenever a file does, the most telling first."""
_ONE_REQUEST_BYTES = 1 << 30
"""s3fs makes a replacement conditional only if it is not sent in parts."""
_IN_MEMORY_BYTES = 64 << 20
"""s3fs reads a file of this size into memory to upload it, in any case."""
_SILENT_SECONDS = 60
"""How long a web server may send nothing. aiohttp would instead end every download after five minutes."""
NO_TIME = -1
"""The modification time of an object whose server gives no version."""
_systems: dict[int, Any] = {}
"""A forked child must not free these. Closing their connections would take them out of its parent's event
loop, whose next request would then wait for its timeout."""


class Object(NamedTuple):
    """What a server says about a file or a folder."""

    url: str
    is_folder: bool
    size: int = 0
    version: str = ""
    """If the server gives none, this is random, so that the file never counts as unchanged."""

    def is_same(self, other: "Object | None") -> bool:
        """Whether nothing shows that `other` is another version."""
        return other is not None and (other == self or (other.size == self.size and self.version[0] == "?"))

    @property
    def status(self) -> os.stat_result:
        """As `os.stat` would give it. The URL stands for the inode, and the version for the times.

        The inode is the same under each name of a file system, such as s3 and s3a.
        """
        mode = stat.S_IFDIR | 0o777 if self.is_folder else stat.S_IFREG | 0o666
        place = _file_system(self.url).__name__ + self.url.removeprefix(_scheme(self.url))
        inode, changed = (xxh3_64_intdigest(os.fsencode(text)) for text in (place, self.version))
        times = {"st_mtime_ns": NO_TIME if self.version[:1] == "?" else changed, "st_ctime_ns": changed}
        return os.stat_result((mode, inode, -1, 1, 0, 0, self.size, 0, 0, 0), times)


def _object(url: str, facts: dict[str, Any]) -> Object:
    version = next((facts[key] for key in _VERSION_KEYS if facts.get(key)), None) or f"?{uuid.uuid4()}"
    return Object(url, facts["type"] == "directory", facts.get("size") or 0, str(version))


def _scheme(url: str) -> str:
    return url.partition("://")[0]


def _file_system(url: str) -> type:
    scheme, fsspec = _scheme(url), require("fsspec", "cloud", f"{url} is a URL, and that")
    try:
        return fsspec.get_filesystem_class(scheme)
    except ValueError:
        raise OptionError(
            f"{url} is a URL, and its scheme, {scheme}, is not known.",
            "Give a path, or a URL of one of fsspec's file systems, such as s3://BUCKET/KEY.",
        ) from None
    except ImportError as error:
        remedy = install_hint("cloud") if scheme in (*_S3, *_WEB) else f"{first_line(error)}."
        raise MissingExtraError(f"{url} is a URL, and the package for {scheme} is missing.", remedy) from None


def _connect(url: str) -> tuple[Any, str]:
    """The file system, which fsspec keeps for each process, and the path in it."""
    _file_system(url)  # It names what is missing.
    from fsspec import url_to_fs

    scheme = _scheme(url)
    options: dict[str, Any] = {"use_listings_cache": False}
    login, query = CREDENTIALS.get(server_of(url)), CREDENTIALS.get(url + "?")
    if scheme in _WEB:  # A signature holds only for the URL as it was spelled.
        from aiohttp import ClientTimeout

        url = quote(url, safe="%/:@!$&'()*+,;=[]") + (f"?{query}" if query else "")
        timeout = ClientTimeout(total=None, sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
        options = {"encoded": True, "timeout": timeout}
    if login and scheme in _S3:
        options["key"], _, options["secret"] = map(unquote, login.partition(":"))
    elif login:
        url = url.replace("://", f"://{login}@", 1)
    system, path = url_to_fs(url, **options)
    _systems[id(system)] = system
    return system, path


@contextmanager
def _request(url: str) -> Iterator[tuple[Any, str]]:
    """Only a file that is missing or forbidden gives an `OSError`, which callers may take for an answer.

    The client's own error is dropped, since its text may hold credentials.
    """
    try:
        yield _connect(url)
    except (VoxtoolError, MemoryError):
        raise
    except Exception as error:
        raise _translated(error, url) from None


def _translated(error: BaseException, url: str) -> Exception:
    if _scheme(url) in _WEB:  # Here fsspec calls every failure a missing file.
        error = error.__cause__ or error
    status = getattr(error, "status", None)
    answer = getattr(error.__cause__, "response", None)
    code = answer.get("Error", {}).get("Code") if isinstance(answer, dict) else None
    if isinstance(error, FileExistsError) or code in ("PreconditionFailed", "ConditionalRequestConflict"):
        return overtaken(url)
    if isinstance(error, FileNotFoundError) or status == 404:
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
    if isinstance(error, PermissionError) or status in (401, 403):
        return PermissionError(errno.EACCES, "The server refuses access with these credentials", url)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return OSError(error.errno, error.strerror)
    cause = first_line(error) or type(error).__name__
    for secret in CREDENTIALS.of(url).values():
        cause = cause.replace(secret, "...") if secret else cause
    if code == "InvalidObjectState":
        return FileError(f"{cause}.", "Restore it from its archive.", url)
    remedy = "Check the endpoint, the credentials and the network, then run the same command again."
    return StorageError(f"The storage failed: {cause}.", remedy, url)


def overtaken(url: str) -> OvertakenError:
    """The error for an object that changed under us."""
    return OvertakenError(f"Another process wrote {url} meanwhile.", "Run the job again.")


def look_up(url: str) -> Object | None:
    """What is at `url` now."""
    with suppress(FileNotFoundError), _request(url) as (system, path):
        return _object(url, system.info(path))
    return None


def list_folder(url: str, whole_tree: bool) -> list[Object]:
    """What a folder holds, or the files at any depth below it. The client asks for page after page."""
    if _scheme(url) in _WEB:
        raise PermissionError(errno.EACCES, "A web server's folders cannot be listed", url)
    with suppress(FileNotFoundError), _request(url) as (system, path):
        listed = system.find(path, detail=True).values() if whole_tree else system.ls(path, detail=True)
        start = path.rstrip("/") + "/"
        inside = (facts for facts in listed if facts["name"].startswith(start) and facts["name"] != start)
        return [_object(f"{url}/{facts['name'].removeprefix(start)}".rstrip("/"), facts) for facts in inside]
    return []


def download(url: str, file: str) -> None:
    """Copy an object into a local file."""
    with _request(url) as (system, path):
        system.get_file(path, file)


def metadata(url: str) -> dict[str, str]:
    """The notes that `upload` left on an object."""
    with _request(url) as (system, path):
        return system.metadata(path) if _scheme(url) in _S3 else {}


def check_writable(url: str) -> None:
    """Refuse a URL at which no file can be put."""
    if _scheme(url) in _WEB or url == server_of(url):
        what = "web addresses are read-only" if _scheme(url) in _WEB else "it is a bucket"
        raise FileError(f"Cannot write {url}: {what}.", "Name an output such as s3://BUCKET/KEY.")


def _is_free(url: str) -> bool:
    if _scheme(url) not in _S3:
        return look_up(url) is None
    with suppress(FileNotFoundError):
        metadata(url)  # `look_up` would spend a second request on whether this is a folder.
        return False
    return True


def upload(
    file: str, url: str, old: Object | None, replaces_any: bool, notes: dict[str, str]
) -> Object | None:
    """Put a local file at `url`, whole. Unless it `replaces_any`, the `old` object must still be there.

    S3 checks that as it commits the object. Other servers are asked just before. Only S3 keeps the `notes`.
    Returns the new object, if the server's answer describes it.
    """
    size = os.path.getsize(file)
    options: dict[str, Any] = {"Metadata": notes} if _scheme(url) in _S3 else {}
    if not replaces_any:
        if not (old.is_same(look_up(url)) if old else _is_free(url)):
            raise overtaken(url)
        if _scheme(url) in _S3 and old is None:
            options |= {"mode": "create"}
        elif _scheme(url) in _S3 and old and size < _ONE_REQUEST_BYTES:
            options |= {"IfMatch": old.version, "chunksize": _ONE_REQUEST_BYTES}
    with _request(url) as (system, path):
        if _scheme(url) in _S3 and size < _IN_MEMORY_BYTES:  # `put_file` would drop the answer.
            options["ContentType"] = mimetypes.guess_type(file)[0] or "application/octet-stream"
            return Object(
                url, False, size, system.pipe_file(path, Path(file).read_bytes(), **options)["ETag"]
            )
        if _scheme(url) in _OBJECT_STORES:
            system.put_file(file, path, **options)
            return None
        folder, name = os.path.split(path)
        system.makedirs(folder, exist_ok=True)
        temporary = f"{folder}/.{name}.{uuid.uuid4().hex}.voxtool-tmp"
        try:
            system.put_file(file, temporary)
            system.mv(temporary, path)
        except BaseException:
            with suppress(Exception):
                system.rm_file(temporary)
            raise
        return None


def read_small(url: str) -> bytes:
    """All of an object of a few bytes."""
    with _request(url) as (system, path):
        return system.cat_file(path)


def remove(url: str) -> None:
    """Delete an object."""
    with _request(url) as (system, path):
        system.rm_file(path)
