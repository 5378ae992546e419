"""Names of files, and of many like things in one: their order, and the patterns that they follow."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain

_CROWD = 200
"""This many names that are alike are a series, for which the first stands in listings and searches."""
_DIGITS = re.compile("[0-9]+")


def without_gz(name: str) -> str:
    """The name that a file would have if it were unpacked."""
    rest, suffix = os.path.splitext(name)
    return rest if suffix.lower() == ".gz" else name


def split_name(path: str | os.PathLike[str]) -> tuple[str, str]:
    """A file's stem, and its format's suffix in lower case: `scan` and `.bin` for `scan.bin.gz`."""
    stem, suffix = os.path.splitext(without_gz(os.path.basename(path)))
    return stem, suffix.lower()


def natural_order(name: str) -> str:
    """A key that puts `scan_2` before `scan_10`."""
    return _DIGITS.sub(lambda digits: f"{len(n := digits[0].lstrip('0')):02}{n}", name)


def starred(name: str) -> str:
    """`name` with a star for each of its numbers."""
    return _DIGITS.sub("*", name)


def find_series(names: Sequence[str]) -> dict[str, tuple[str, int] | None]:
    """The names that are in no series; and the first of each series, with its pattern and its size."""
    if len(names) < _CROWD:
        return dict.fromkeys(names)
    alike = defaultdict(list)
    for name in names:
        alike[starred(name)].append(name)
    series = {pattern: group for pattern, group in alike.items() if len(group) >= _CROWD}
    in_series = set(chain(*series.values()))
    rest = [name for name in names if name not in in_series]
    lengths = Counter(map(len, rest))
    if hashes := [name for name in rest if lengths[len(name)] >= _CROWD]:
        series["*"] = series.get("*", []) + hashes
    found: dict[str, tuple[str, int] | None] = dict.fromkeys(n for n in rest if lengths[len(n)] < _CROWD)
    return found | {min(group, key=len): (pattern, len(group)) for pattern, group in series.items()}
