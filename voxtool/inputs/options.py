"""What the user, or a network's configuration, says about an input."""

import re
from dataclasses import dataclass

from voxtool.core.errors import OptionError, Text
from voxtool.core.geometry import Shape
from voxtool.core.limits import MAX_DIMS


@dataclass(frozen=True)
class ReadOptions:
    """The input options that every command shares."""

    columns: tuple[str, ...] = ()
    """Names, or numbers from 0."""
    batch_column: str | None = None
    by_column: bool = False
    features: str | None = None
    """`/path` in the input, or `FILE[::/path]`. The empty string means none."""
    width: int | None = None
    dims: int | None = None
    shape: Shape | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        if self.width is not None and not 1 <= self.width < 2**16:
            raise _wrong(
                "width", self.width, "Give 1 to 65,535 values a row; x, y, z and an intensity are 4."
            )
        if self.dims is not None and not 1 <= self.dims <= MAX_DIMS:
            raise _wrong("dims", self.dims, f"Give 1 to {MAX_DIMS}, counting the axes without the batch.")
        if len(set(self.columns)) < len(self.columns) or "" in self.columns:
            raise _wrong("columns", ",".join(self.columns), "Name each column once, as in x,y,z.")
        try:
            "".encode(self.encoding or "ascii")
        except (LookupError, ValueError):
            raise _wrong("encoding", self.encoding, "Name one such as utf-8, utf-16 or cp1252.") from None


def advice(text: str) -> Text:
    """`text`, in which each `{name}` is an option, for both kinds of user. It must hold no user's text."""
    return lambda option: re.sub(r"{(\w+)}", lambda name: option(name[1]), text)


def _wrong(name: str, value: object, remedy: str) -> OptionError:
    return OptionError(lambda option: f"{option(name, value)} is not valid.", remedy)


@dataclass(frozen=True)
class PresetGrid:
    """The grid that a network expects. Voxel size and origin are in x, y, z order."""

    dims: int | None = None
    shape: Shape | None = None
    voxel_size: tuple[float, ...] | None = None
    origin: tuple[float, ...] | None = None
    axes: str | None = None


NO_OPTIONS, NO_PRESET = ReadOptions(), PresetGrid()
