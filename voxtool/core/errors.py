"""Every error that voxtool raises on purpose. An error is data: a cause, a remedy and a place."""

from collections.abc import Callable
from copy import copy
from typing import Any, NamedTuple, Self, TypeAlias

from voxtool.core.text import printable


class Wording(NamedTuple):
    """One text for each kind of user: a Python caller gives arguments, and a command's user flags."""

    python: str
    command: str


Text: TypeAlias = str | Wording | Callable[[Callable[..., str]], str]
"""Plain text, a `Wording`, or a function such as `lambda option: f"Use {option('device', 'cpu')}."`."""


def or_use_cpu(remedy: str) -> Wording:
    """`remedy`, an unfinished sentence, with the CPU as the other way out."""
    return Wording(f"{remedy}, or run on the CPU.", f"{remedy}, or use --device cpu.")


def _argument(name: str, *value: object) -> str:
    return f"{name}={value[0]!r}" if value else name


def _flag(name: str, *value: object) -> str:
    name = name.replace("_", "-")
    if not value or isinstance(value[0], bool):
        return f"--no-{name}" if value == (False,) else f"--{name}"
    words = value[0] if isinstance(value[0], tuple) else value
    return " ".join([f"--{name}", *(str(word) or "''" for word in words)])


def worded(text: Text) -> Wording:
    """`text` for both users. `option("shift", True)` is `shift=True` for one, `--shift` for the other."""
    if isinstance(text, Wording):
        return text
    return Wording(text(_argument), text(_flag)) if callable(text) else Wording(text, text)


class VoxtoolError(Exception):
    """Base class. `cause`, `remedy` and `place` (a file or a layer, or "") are in a Python caller's words."""

    def __init__(self, cause: Text = "", remedy: Text = "", place: object = "") -> None:
        self._cause, self._remedy, self.place = worded(cause), worded(remedy), str(place)
        self.cause, self.remedy = self._cause.python, self._remedy.python
        super().__init__(self._message(0))

    def _message(self, user: int) -> str:
        """The cause on one line, and the remedy on the next. A name that they quote cannot start another."""
        place, cause, remedy = map(printable, (self.place, self._cause[user], self._remedy[user]))
        cause = f"{place}: {cause}" if place else cause
        return f"{cause}\n{remedy}" if remedy else cause

    @property
    def command_message(self) -> str:
        """The message in the words of a command's user. `str(error)` is a Python caller's."""
        return self._message(1)

    def _changed(self, remedy: Text, place: str) -> Self:
        error = copy(self)
        VoxtoolError.__init__(error, self._cause, remedy, place)
        return error

    def at(self, place: object) -> Self:
        """This error inside `place`, such as a file or a layer."""
        return self._changed(self._remedy, f"{place}: {self.place}" if self.place else str(place))

    def with_place(self, place: str) -> Self:
        """This error at another place."""
        return self._changed(self._remedy, place)

    def with_remedy(self, remedy: Text) -> Self:
        """This error with another remedy, for a caller that lacks the options which its own names."""
        return self._changed(remedy, self.place)

    def __reduce__(self) -> tuple[Any, ...]:
        return Exception.__new__, (type(self),), {**vars(self), "args": self.args}


class OptionError(VoxtoolError, ValueError):
    """An argument, flag or configuration is wrong whatever the data. The command exits with 2."""


class DataError(VoxtoolError, ValueError):
    """The input's values or shape are wrong, or do not suit the options."""


class LimitError(VoxtoolError):
    """The work exceeds a documented limit, or does not fit in memory or on disk."""


class FileError(VoxtoolError):
    """A file cannot be read or written."""


class OvertakenError(FileError):
    """Another process wrote a file while we were working on it."""


class StorageError(VoxtoolError):
    """The server behind a URL does not answer, or cannot be used. Nothing is then known about its files."""


class DeviceError(VoxtoolError):
    """The requested GPU cannot be used."""


class MissingExtraError(VoxtoolError, ImportError):
    """An optional dependency is not installed."""


def first_line(error: BaseException) -> str:
    """The cause that another library's error gives, ready to go inside a sentence."""
    return next((line.strip().rstrip(".") for line in str(error).splitlines() if line.strip()), "")


def gpu_failure(error: BaseException) -> VoxtoolError | None:
    """What to raise in place of `error`, if it comes from CuPy or from CUDA through it."""
    if not type(error).__module__.startswith("cupy"):
        return None
    cause = first_line(error)
    if "out of memory" in cause:  # Outside the pool: a context, a kernel's code or page-locked memory.
        return LimitError(f"The GPU is full: {cause}.", or_use_cpu("Free it of other work"))
    return DeviceError(f"The GPU failed: {cause}.", or_use_cpu("Run `voxtool doctor`"))
