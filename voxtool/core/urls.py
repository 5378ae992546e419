"""Every input and output is a local file."""

import os
import re

from voxtool.core.errors import OptionError

_URL = re.compile(r"((?:\w+::)*[A-Za-z][A-Za-z0-9+.-]+:)/(/?)")


def refuse_url(path: str | os.PathLike[str]) -> None:
    """Refuse a URL, which the system would take for a local path. A `Path` leaves it only one slash."""
    if (url := _URL.match(text := os.fspath(path))) and (url[2] or not os.path.isdir(url[1])):
        raise OptionError(
            f"{text} is a URL, and voxtool reads and writes only local files.",
            "Mount the storage or copy the data, and give a path.",
        )
