"""Reading TOML files, and typed values from their tables. Every mistake names its key."""

import tomllib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

from voxtool.core.errors import FileError, LimitError, OptionError
from voxtool.core.limits import format_bytes
from voxtool.remote import paths

SEE_EXAMPLE = "`voxtool presets second-kitti` prints an example."
_LONGEST_SHOWN = 60
_LARGEST_FILE = 1 << 20


def read_text(path: str, remedy: str) -> str:
    """A small text file. `remedy` says what is wanted."""
    from charset_normalizer import from_bytes

    if paths.isdir(path):
        raise FileError("This is a folder.", remedy, path)
    try:
        with open(paths.local_copy(paths.as_path(path)), "rb") as stream:
            content = stream.read(_LARGEST_FILE + 1)
    except (OSError, ValueError) as error:
        raise FileError(
            f"Cannot read it: {getattr(error, 'strerror', error)}.", f"Check the path. {remedy}", path
        ) from None
    if len(content) > _LARGEST_FILE:
        raise OptionError(f"It is larger than {format_bytes(_LARGEST_FILE)}.", remedy, path)
    if (text := from_bytes(content, threshold=10, cp_isolation=["utf_8", "utf_16"]).best()) is None:
        raise OptionError("This is not UTF-8 text.", remedy, path)
    return str(text)


def parse_toml(text: str, remedy: str) -> dict[str, Any]:
    """The tables of a document."""
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise OptionError(f"This is not valid TOML: {error}.", remedy) from None


@contextmanager
def located(place: str) -> Iterator[None]:
    """Give the mistakes found inside their `place`."""
    try:
        yield
    except OptionError as error:
        raise error.at(place) from None
    except LimitError as error:
        raise OptionError(error.cause, error.remedy, error.place).at(place) from None


def shown(value: Any) -> str:
    """A user's value, short and free of control characters."""
    try:
        text = repr(value)
    except ValueError:
        return "a number of thousands of digits"
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."


def suggestion(word: str, known: Sequence[str]) -> str:
    """The remedy for a word that is not among `known`."""
    if close := get_close_matches(word[:_LONGEST_SHOWN], known, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Use one of: {', '.join(known)}."


def _is_whole(value: Any) -> bool:
    return type(value) is int and abs(value) < 2**63


class TomlTable:
    """A table with only the given keys. The getters return None for an absent key."""

    def __init__(self, values: Any, keys: Sequence[str]) -> None:
        if not isinstance(values, dict):
            raise OptionError(f"This must be a table of keys and values, not {shown(values)}.", SEE_EXAMPLE)
        for key in values:
            if key not in keys:
                raise OptionError(f"Unknown key {shown(key)}.", suggestion(key, keys))
        self.values: dict[str, Any] = values

    def wrong(self, key: str, wanted: str) -> OptionError:
        """The error for a value that is not what `key` takes."""
        return OptionError(f"{key} takes {wanted}, not {shown(self.values[key])}.", SEE_EXAMPLE)

    def text(self, key: str, choices: Sequence[str] = ()) -> str | None:
        """A string, which is one of `choices` if there are any."""
        value = self.values.get(key)
        if value is not None and not isinstance(value, str):
            raise self.wrong(key, "a string in quotes")
        if value is not None and choices and value not in choices:
            raise OptionError(f"{key} cannot be {shown(value)}.", suggestion(value, choices))
        return value

    def switch(self, key: str) -> bool | None:
        """true or false."""
        if not isinstance(value := self.values.get(key), bool | None):
            raise self.wrong(key, "true or false")
        return value

    def count(self, key: str) -> int | None:
        """A whole number of 1 or more."""
        value = self.values.get(key)
        if value is not None and not (_is_whole(value) and value >= 1):
            raise self.wrong(key, "a whole number of 1 or more")
        return value

    def integers(self, key: str) -> tuple[int, ...] | None:
        """A whole number, or a list of them."""
        values = self._list(key)
        if values is not None and not (values and all(map(_is_whole, values))):
            raise self.wrong(key, "a whole number or a list of them")
        return values

    def numbers(self, key: str) -> tuple[float, ...] | None:
        """A number, or a list of them."""
        values = self._list(key)
        if values is None:
            return None
        if not (values and all(_is_whole(value) or type(value) is float for value in values)):
            raise self.wrong(key, "a number or a list of them")
        return tuple(map(float, values))

    def _list(self, key: str) -> tuple[Any, ...] | None:
        value = self.values.get(key)
        return None if value is None else tuple(value) if isinstance(value, list) else (value,)
