"""URLs as text: telling one from a path, and taking its credentials out of it.

Credentials are taken out where a URL comes in, and only the storage's client gets them back. So nothing that
is named after a URL can hold them.
"""

import os
import re
from typing import Any
from urllib.parse import parse_qsl

from voxtool.core.errors import OptionError
from voxtool.core.text import LOGIN, QUERY

_URL = re.compile(r"((?:\w+::)*[A-Za-z][A-Za-z0-9+.-]+:)/(/?)")
_SIGNING = re.compile(
    r"x-(amz|goog)-.*|sig|s[eprtv]|spr|sk[estv]|sk[ot]id|signature|expires|policy|key-pair-id"
    r"|.*(accessid|keyid|token)"
)
"""The parameters with which S3, Google and Azure sign a URL. They do not choose the file."""


def is_url(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is a URL. A `Path` leaves a URL only one slash, and then a local folder comes first."""
    text = os.fspath(path)
    return ":/" in text and bool((url := _URL.match(text)) and (url[2] or not os.path.isdir(url[1])))


class _Credentials(dict[str, str]):
    """Each `SCHEME://HOST`'s login, and each web address's query. Unpickling adds them to `CREDENTIALS`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _learn, (dict(self),)

    def of(self, url: str) -> "_Credentials":
        """Those that `url` needs."""
        return _Credentials({name: self[name] for name in (server_of(url), url + "?") if name in self})


def _learn(credentials: dict[str, str]) -> _Credentials:
    CREDENTIALS.update(credentials)
    return CREDENTIALS


CREDENTIALS = _Credentials()
"""All that this process has found in URLs."""


def server_of(url: str) -> str:
    """`SCHEME://HOST`, or `SCHEME://BUCKET`."""
    return "/".join(url.split("/", 3)[:3])


def without_credentials(text: str) -> str:
    """`text` without the logins and queries of its URLs, which are kept in `CREDENTIALS`."""
    return QUERY.sub(_keep_query, LOGIN.sub(_keep_login, text)) if "://" in text else text


def _keep_login(found: re.Match[str]) -> str:
    CREDENTIALS[server := f"{found['scheme']}://{found['host']}"] = found["login"]
    return server


def _keep_query(found: re.Match[str]) -> str:
    url, query = found["url"], found["query"]
    if _choice(CREDENTIALS.get(url + "?", query)) != _choice(query):
        raise OptionError(
            f"{url} was given with two queries, which may name two files.",
            "Download them, or name each by a path of its own.",
        )
    CREDENTIALS[url + "?"] = query
    return url


def _choice(query: str) -> set[tuple[str, str]]:
    return {pair for pair in parse_qsl(query, True) if not _SIGNING.fullmatch(pair[0].lower())}
