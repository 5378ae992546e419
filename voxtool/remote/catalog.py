"""What is known about objects during one step of work, so that asking again costs no request."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from voxtool.core.urls import is_url, server_of
from voxtool.remote import client
from voxtool.remote.client import Object

Known = tuple[tuple[str, Object | None], ...]
"""Some URLs, each with what is there."""

_MOST_LOOKUPS = 8
"""After this many in one folder, the folder is listed, which tells of a thousand files a request."""


class Catalog:
    """The answers so far."""

    def __init__(self, known: Known = ()) -> None:
        self._objects = dict(known)
        self._members: dict[str, dict[str, Object]] = {}
        """What each folder holds that has been listed."""
        self._lookups: Counter[str] = Counter()

    def find(self, url: str) -> Object | None:
        """What is at `url`."""
        if url not in self._objects:
            folder = os.path.dirname(url)
            self._lookups[folder] += 1
            if self._lookups[folder] == _MOST_LOOKUPS and is_url(folder) and not self._is_settled(url):
                with suppress(PermissionError):
                    self._members[folder] = {each.url: each for each in client.list_folder(folder, False)}
            is_settled = self._is_settled(url)
            self._objects[url] = self._members.get(folder, {}).get(url) if is_settled else client.look_up(url)
        return self._objects[url]

    def _is_settled(self, url: str) -> bool:
        """Whether the folder of `url` has been listed, or a listing shows that there is no such folder."""
        is_own_folder = True
        while url != server_of(url):
            if (folder := os.path.dirname(url)) in self._members:
                listed = self._members[folder].get(url)
                return is_own_folder or not (listed and listed.is_folder)
            url, is_own_folder = folder, False
        return False

    def members(self, folder: str) -> list[Object]:
        """What a folder holds. The whole tree below it is listed at once, since a search goes on there."""
        if folder not in self._members:
            tree: dict[str, dict[str, Object]] = {folder: {}}
            for each in client.list_folder(folder, True):
                if each.is_folder:
                    tree.setdefault(each.url, {})
                while each.url != folder:
                    parent = each.url.rpartition("/")[0]
                    tree.setdefault(parent, {})[each.url] = each
                    each = Object(parent, True)
            self._members |= tree
        return list(self._members[folder].values())

    def known(self, *urls: str) -> Known:
        """The answers that there are for `urls`, for another step to start from."""
        return tuple((url, self._objects[url]) for url in urls if url in self._objects)

    def refresh(self, url: str) -> Object | None:
        """Ask the server again."""
        found = self._objects[url] = client.look_up(url)
        return found

    def forget(self, written: Object | None = None) -> None:
        """Start anew after a write, knowing only what was `written`."""
        for answers in (self._objects, self._members, self._lookups):
            answers.clear()
        if written:
            self._objects[written.url] = written


_current: ContextVar[Catalog | None] = ContextVar("voxtool_catalog", default=None)


def current() -> Catalog:
    """The catalog of this step, or an empty one."""
    return _current.get() or Catalog()


@contextmanager
def remembering(catalog: Catalog | None = None) -> Iterator[None]:
    """Make a block or a function one step: that of `catalog`, of the block around it, or a new one."""
    token = _current.set(catalog or current())
    try:
        yield
    finally:
        _current.reset(token)
