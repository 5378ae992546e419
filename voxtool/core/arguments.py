"""Checks of plain arguments that several operations share."""

import pickle
from collections.abc import Callable
from functools import wraps
from operator import index
from typing import Any, TypeVar, cast

import numpy as np

from voxtool.core.errors import LimitError, OptionError
from voxtool.core.limits import format_bytes

Checks = TypeVar("Checks", bound=Callable[..., Any])
_MOST_REMEMBERED = 256


def remembered(checks: Checks) -> Checks:
    """A pure function of a caller's options, which runs once for options that repeat.

    Checking them can take longer than a small call's kernels. Unlike `lru_cache`, this takes lists, and
    tells 1 from 1.0 and True at any depth. The result must never be changed.
    """
    known: dict[bytes, Any] = {}

    @wraps(checks)
    def call(*options: Any) -> Any:
        try:
            key = pickle.dumps(options)
        except Exception:  # The checks will say what is wrong with such an option.
            return checks(*options)
        if (result := known.get(key)) is None:
            if len(known) >= _MOST_REMEMBERED:
                known.clear()
            result = known[key] = checks(*options)
        return result

    return cast(Checks, call)


def whole_number(name: str, value: Any, minimum: int | None = None) -> int:
    """`value` as a Python integer."""
    try:
        number = index(value)
    except TypeError:
        raise OptionError(f"{name} takes a whole number, not {value!r}.", "Give an int.") from None
    if minimum is not None and number < minimum:
        raise OptionError(f"{name} must be at least {minimum}, not {number}.", f"Give {minimum} or more.")
    return number


def flag(name: str, value: Any) -> bool:
    """`value` as a bool. An array or a string here is a slip, so neither counts as true."""
    if value is not None and not isinstance(value, (int, np.bool_)):
        raise OptionError(f"{name} takes True or False, not a {type(value).__name__}.", "Give a bool.")
    return bool(value)


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    """Refuse a value that is not among `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise OptionError(f"Unknown {name} {value!r}.", f"Use one of {', '.join(choices)}.")


def check_addressable(nbytes: int, what: str) -> None:
    """Refuse a size so large that an allocator could not even be asked for it."""
    if nbytes >> 60:
        raise LimitError(f"{what} needs {format_bytes(nbytes)}, more than any memory.", "Ask for fewer.")
