"""Stating what must hold of a result."""

from voxtool.core.results import Array


class Violation(Exception):
    """A result breaks a rule of its kind."""


def demand(condition: object, problem: str) -> None:
    """Raise `Violation` unless `condition` holds."""
    if not condition:
        raise Violation(problem)


def demand_none(wrong: Array, problem: str, first: int = 0) -> None:
    """Raise `Violation` if any of `wrong` is true. Its position, plus `first`, takes the place of `{}`."""
    if wrong.any():
        raise Violation(problem.format(first + int(wrong.argmax())))


def check_array(name: str, array: Array, dtypes: str, *shape: int | None) -> None:
    """Check that an array has one of `dtypes`, and `shape`, where None stands for any size."""
    demand(array.dtype.name in dtypes.split(), f"{name} is {array.dtype}, not {dtypes.replace(' ', ' or ')}")
    fits = len(array.shape) == len(shape) and all(
        wanted in (None, size) for wanted, size in zip(shape, array.shape, strict=True)
    )
    expected = ", ".join("any" if size is None else str(size) for size in shape)
    demand(fits, f"{name} has shape {list(array.shape)}, not [{expected}]")
