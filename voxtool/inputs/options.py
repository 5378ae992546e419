"""What the user, or a network's configuration, says about an input."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from voxtool.core.dtypes import parse_dtype
from voxtool.core.errors import OptionError, Text
from voxtool.core.geometry import Shape, per_axis
from voxtool.core.limits import MAX_DIMS

BIN_DTYPES = ("float32", "float64", "float16", "int16", "uint16", "int32", "uint32", "int64")
EXTRA_POINTS = ("read", "skip")
_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_FRAMES = "Write A:B for the frames from A, counted from 0, up to but not including B."


@dataclass(frozen=True)
class ReadOptions:
    """The input options that every command shares."""

    columns: tuple[str, ...] = ()
    """Names, or numbers from 0."""
    batch_column: str | None = None
    by_column: bool = False
    features: str | None = None
    """Columns, `/path`s in the input or `FILE[::/path]`s, with commas between. Empty for none."""
    labels: str | None = None
    """One such source. In either, `{stem}` is the input's, and makes a path relative to its folder."""
    frames: tuple[int, int | None] | None = None
    """The first frame to read, and the one to stop before."""
    width: int | None = None
    dims: int | None = None
    shape: Shape | None = None
    encoding: str | None = None
    delimiter: str | None = None
    """One character. A space stands for any run of spaces and tabs."""
    decimal: str | None = None
    header: bool | None = None
    bin_dtype: str | None = None
    keep_withheld: bool = False
    extra_points: str | None = None
    """Whether to `read` or `skip` the points past the count in a header. With neither, they are refused."""

    def __post_init__(self) -> None:
        if self.width is not None and not 1 <= self.width < 2**16:
            raise _wrong(
                "width", self.width, "Give 1 to 65,535 values a row; x, y, z and an intensity are 4."
            )
        if self.dims is not None and not 1 <= self.dims <= MAX_DIMS:
            raise _wrong("dims", self.dims, f"Give 1 to {MAX_DIMS}, counting the axes without the batch.")
        if len(set(self.columns)) < len(self.columns) or "" in self.columns:
            raise _wrong("columns", ",".join(self.columns), "Name each column once, as in x,y,z.")
        if self.frames and not (
            self.frames[0] >= 0 and (self.frames[1] is None or self.frames[0] < self.frames[1])
        ):
            asked = ":".join("" if end is None else str(end) for end in self.frames)
            raise _wrong("frames", asked, _FRAMES)
        if self.delimiter is not None:
            object.__setattr__(self, "delimiter", _DELIMITERS.get(self.delimiter, self.delimiter))
            if not re.fullmatch(r'[^\w."+\-\n\r\0]', str(self.delimiter)):
                raise _wrong("delimiter", self.delimiter, "Give one punctuation mark, or tab or space.")
        if self.decimal not in (None, ".", ","):
            raise _wrong("decimal", self.decimal, "Give a point or a comma.")
        if self.extra_points not in (None, *EXTRA_POINTS):
            raise _wrong("extra_points", self.extra_points, "Give read or skip.")
        if self.bin_dtype not in (None, *BIN_DTYPES):
            raise _wrong("bin_dtype", self.bin_dtype, f"Give one of {', '.join(BIN_DTYPES)}.")
        try:
            "".encode(self.encoding or "ascii")
        except (LookupError, ValueError):
            raise _wrong("encoding", self.encoding, "Name one such as utf-8, utf-16 or cp1252.") from None

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "ReadOptions":
        """From a Python caller's values: lists or text with commas, paths, slices and plain numbers."""
        given = {name: value for name, value in keywords.items() if value is not None}
        if unknown := [name for name in keywords if name not in cls.__dataclass_fields__]:
            known = ", ".join(cls.__dataclass_fields__)
            raise OptionError(f"There is no input option {unknown[0]}.", f"Use any of {known}.")
        for name in given.keys() & {"columns", "features", "labels", "batch_column"}:
            given[name] = _as_text(name, given[name])
        if "columns" in given:
            given["columns"] = tuple(name.strip() for name in given["columns"].split(",") if given["columns"])
        if "frames" in given:
            given["frames"] = parse_frames(given["frames"])
        if "shape" in given:
            given["shape"] = per_axis("shape", shape := given["shape"], np.size(shape), 0)
        for name in given.keys() & {"width", "dims"}:
            given[name] = per_axis(name, given[name], 1, 1)[0]
        if "header" in given and not isinstance(given["header"], bool):  # pandas' header=0 means the opposite
            raise _wrong("header", given["header"], "Give True or False.")
        if "bin_dtype" in given:
            given["bin_dtype"] = parse_dtype(given["bin_dtype"]).name
        return cls(**given)

    def column_numbers(self) -> list[str]:
        """The columns that any option names by number."""
        names = (*self.columns, self.batch_column, self.labels, *(self.features or "").split(","))
        return [name.strip() for name in names if name and name.strip().isdecimal()]

    def given(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        values = ((item, getattr(self, item.name)) for item in fields(self))
        return {item.name: value for item, value in values if value != item.default}


def _as_text(name: str, value: Any) -> str:
    items = value if isinstance(value, list | tuple | range) else [value]
    if not all(isinstance(item, str | os.PathLike | int | np.integer) for item in items):
        raise _wrong(name, type(value).__name__, "Give names, column numbers or paths.")
    return ",".join(map(str, items))


def parse_frames(value: Any) -> tuple[int, int | None]:
    """From `A:B`, `A:`, `:B` or one frame's number; or from a slice, a range or a pair."""
    if isinstance(value, slice | range) and value.step in (1, None):
        value = value.start, value.stop
    ends = value if isinstance(value, tuple | list) else str(value).split(":")
    words = ["" if end is None else str(end).strip() for end in ends]
    if not re.fullmatch("[0-9]{1,18}|[0-9]{0,18}:[0-9]{0,18}", ":".join(words)):
        raise _wrong("frames", ":".join(words), _FRAMES)
    start = int(words[0] or 0)
    return start, start + 1 if len(words) == 1 else int(words[1]) if words[1] else None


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
