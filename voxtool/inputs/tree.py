"""Every format is seen as a tree of arrays, so that one set of rules reads them all."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack
from functools import cached_property, partial
from math import prod
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from voxtool.core.dtypes import native
from voxtool.core.errors import FileError, VoxtoolError
from voxtool.core.geometry import Shape
from voxtool.core.limits import format_shape
from voxtool.inputs.address import Address
from voxtool.inputs.names import find_series

Box = tuple[slice, ...]
ALL = slice(None)
_LISTED = 12
_STEP_VALUES = 1 << 18
_Fact = TypeVar("_Fact")


class Entry:
    """An array that has not been read yet, or a group or table of them."""

    file: Path
    stack: ExitStack
    """Keeps the file open, and any others that are read with it."""
    facts: dict[Hashable, Any]
    """What earlier passes over this file have found."""
    beside: dict[Path, "Entry"]
    """The roots of those other files. Only a root has these four."""
    in_pieces = False
    """Whether a root's rows will be read in order, a few at a time, so that nothing should be kept whole."""
    series: tuple[str, int] | None = None
    """The pattern of the names of the members that this one stands for, and their number."""
    is_table = False
    """Whether the members are the columns of one table, as in a CSV file or a compound dataset."""
    fault: VoxtoolError | None = None
    """Why the values cannot be coordinates: a broken link, or the first line with no number."""
    ambiguity: VoxtoolError | None = None
    """What an option must settle before the values can be coordinates. As anything else, they can be read."""
    is_index = False
    """Whether it is a data frame's index or a netCDF coordinate variable, which is no feature by default."""
    missing: float | None = np.nan
    """What to read where an attribute marks a number as missing. None keeps the number."""
    holds_points = False
    """Whether the format says that these are points, even if they are whole numbers."""
    has_types = True
    """Whether the format tells integers from floats, which text does not."""
    is_streamed = False
    """Whether it is a table whose columns are best read together, some rows at a time."""
    row_width = 0
    """How many values of a variable-length row make a point, where the format says."""
    by_column: bool | None = None
    """The orientation, where the format fixes it."""
    note = ""
    """What the summary should say about how the file was taken."""
    chunks: Shape | None = None
    last_part: tuple[slice | None, Any] = None, None
    """The records that a field read last."""

    def __init__(
        self,
        name: str = "",
        parent: "Entry | None" = None,
        shape: Shape | None = None,
        dtype: Any = object,
        load: Callable[[], np.ndarray] | None = None,
    ) -> None:
        self.name, self.parent, self.shape, self.dtype = name, parent, shape, np.dtype(dtype)
        self.root: Entry = parent.root if parent else self
        self.path: str = f"{parent.path.rstrip('/')}/{name}" if parent else "/"
        self.label = self.path if parent else "the file"
        self.identity: Hashable = self
        """Equal for two links to one group."""
        self.frame_type: Any = (self.dtype.metadata or {}).get("vlen")
        if isinstance(self.frame_type, type):  # h5py's text of any length
            self.dtype = np.dtype("S")
        self.rank = len(shape or ())
        self.is_numeric = shape is not None and self.dtype.kind in "biufc"
        self.is_ragged = self.rank == 1 and isinstance(self.frame_type, np.dtype)
        """Whether it is a list of variable-length rows, whose values are of `frame_type`."""
        self._load = load
        self._members: dict[str, Entry] = {}
        if self.dtype.names and shape is not None:
            self.is_table = True
            for field in self.dtype.names:
                self.adopt(_Field(field, self, (*shape, *self.dtype[field].shape), self.dtype[field].base))

    def add(self, name: str, shape: Shape | None, dtype: Any, load: Callable[[], np.ndarray]) -> "Entry":
        """Make a member."""
        return self.adopt(Entry(name, self, shape, dtype, load))

    def add_values(self, name: str, values: np.ndarray) -> "Entry":
        """Make a member that is in memory."""
        return self.add(name, values.shape, values.dtype, partial(native, values))

    def adopt(self, member: "Entry") -> "Entry":
        """Take in a member. A repeated name gets trailing spaces, so that it is found to be ambiguous."""
        while member.name in self._members:
            member.name += " "
        self._members[member.name] = member
        return member

    def names(self) -> list[str]:
        """The members' names, in file order."""
        return list(self._members)

    def links(self) -> Iterable[str]:
        """The members' names in any order, for one use."""
        return self.names()

    def member(self, name: str) -> "Entry":
        """The member with one of `names()`."""
        return self._members[name]

    def attribute_names(self) -> Iterable[str]:
        """The names that `attribute` knows."""
        return ()

    def attribute(self, name: str) -> Any:
        """An attribute as a plain Python value, or None."""
        return None

    def read(self) -> np.ndarray:
        """All the values, in their stored type and native byte order."""
        if not self._load:
            raise self.fault or FileError(f"{self.label} has no values.", "Name a dataset.")
        return self._load()

    @cached_property
    def kept(self) -> np.ndarray:
        """All the values, read only once. They must not be changed."""
        return self.read()

    def read_part(self, part: slice) -> np.ndarray:
        """A slice of the first axis. Formats that can read just that do so."""
        return self.kept[part].copy()

    def read_across(self, part: slice) -> np.ndarray:
        """A slice of a matrix's second axis. Formats that can read just that do so."""
        return self.kept[:, part].copy()

    def parts(self) -> Iterator[np.ndarray]:
        """All the values, a slice of the first axis at a time."""
        size, *rest = self.shape or (0,)
        step = max(_STEP_VALUES // max(prod(rest), 1), 1)
        return (self.read_part(slice(start, start + step)) for start in range(0, size, step))

    def remember(self, name: Hashable, find: Callable[[], _Fact]) -> _Fact:
        """A fact about it that costs a pass, and so is found only once while the file stays as it is."""
        if (key := (self.path, name)) not in self.root.facts:
            self.root.facts[key] = find()
        return self.root.facts[key]

    def take_column_faults(self) -> dict[int, VoxtoolError]:
        """What is wrong in single columns of an array. It is now the caller's to raise, and not `read`'s."""
        return {}

    def open_boxes(self) -> Callable[[Box], np.ndarray]:
        """A function that reads part of the array. It is called in row-major order."""
        return self.read().__getitem__

    def written_chunks(self) -> np.ndarray | None:
        """The corners of the stored chunks, where all else is zero and too large to look through."""
        return None

    @property
    def address(self) -> Address:
        """The file and the path."""
        return Address(self.root.file, self.path)

    @property
    def source(self) -> str:
        """The address without folders, so that a result does not depend on where its input lay."""
        return str(Address(Path(self.root.file.name), self.path))

    @property
    def pattern(self) -> str:
        """The path, with stars where it stands for a series."""
        name = self.series[0] if self.series else self.name
        return f"{self.parent.pattern.rstrip('/')}/{name}" if self.parent else "/"

    @property
    def is_group(self) -> bool:
        """Whether it holds independent members."""
        return self.shape is None and not self.is_table and not self.fault

    @property
    def is_broken(self) -> bool:
        """Whether there is nothing to read at all; `fault` says why."""
        return self.shape is None and bool(self.fault)

    @property
    def is_from_matlab(self) -> bool:
        """Whether MATLAB wrote it, and so reversed its axes."""
        return self.attribute("MATLAB_class") is not None

    @property
    def is_result(self) -> bool:
        """Whether it is a group that voxtool wrote."""
        return self.is_group and self.attribute("format") == "voxtool"

    @property
    def type_name(self) -> str:
        """The type of its values, in a word or two."""
        if self.is_table:
            return "table"
        if self.is_ragged:
            return f"variable-length {self.frame_type.name}"
        return "text" if self.dtype.kind in "SUT" else self.dtype.name

    @property
    def size_text(self) -> str:
        """Such as `70 x 4 float32`."""
        return f"{format_shape(self.shape or ()) or 'scalar'} {self.type_name}"

    def called(self, name: str) -> list["Entry"]:
        """The member with this name, else those that have it in another letter case."""
        names = [own for own in self.names() if own.strip().lower() == name.lower()]
        exact = [own for own in names if own.rstrip(" ") == name]
        return [self.member(own) for own in exact or names]

    def find(self, path: str) -> "Entry | None":
        """The entry at a path below this one."""
        entry = self
        for part in filter(None, path.split("/")):
            if len(found := entry.called(part)) != 1:
                return None
            entry = found[0]
        return entry

    def has(self, path: str) -> bool:
        """Whether there is anything at a path below this one."""
        return self.find(path) is not None

    def members(self) -> list["Entry"]:
        """Every member."""
        return [self.member(name) for name in self.names()]

    @cached_property
    def _sampled(self) -> "dict[str, tuple[str, int] | None]":
        return dict.fromkeys(self.names()) if self.is_table else find_series(self.names())

    def sample(self) -> "list[Entry]":
        """The members, but of a long series only the first."""
        members = [self.member(name) for name in self._sampled]
        for member, series in zip(members, self._sampled.values(), strict=True):
            member.series = series
        return members

    def levels(self) -> Iterator[list["Entry"]]:
        """This group, then the groups in it, and so on, leaving out nested results and loops."""
        level, seen = [self], {self.identity}
        while level:
            yield level
            groups = {entry.identity: entry for group in level for entry in group.sample() if entry.is_group}
            level = [entry for key, entry in groups.items() if key not in seen and not entry.is_result]
            seen.update(groups)

    def walk(self) -> list["Entry"]:
        """Everything in `levels()`; or, for an array that is a whole file, itself."""
        if self.shape is not None and not self.is_table:
            return [self]
        return [entry for level in self.levels() for group in level for entry in group.sample()]

    def __str__(self) -> str:
        if self.is_table:
            return f"{self.label} (columns {listing(self.names())})"
        if self.shape is None:
            kind = "unreadable" if self.is_broken else "a voxtool result" if self.is_result else "group"
            return f"{self.label} ({kind})"
        return f"{self.label} ({self.size_text})"


class _Field(Entry):
    """One field of an array of records, which are read once for all their fields."""

    parent: Entry

    def read(self) -> np.ndarray:
        return native(self.parent.kept[self.name])

    def read_part(self, part: slice) -> np.ndarray:
        if self.parent.last_part[0] != part:
            self.parent.last_part = part, self.parent.read_part(part)
        return native(self.parent.last_part[1][self.name].copy())


def table_of() -> Entry:
    """A file that is one table, whose columns are still to be added."""
    table = Entry()
    table.is_table = True
    return table


def unreadable(name: str, parent: Entry | None, why: str, remedy: str) -> Entry:
    """An entry with nothing to read. `why` finishes a sentence about it."""
    entry = Entry(name, parent)
    entry.fault = FileError(f"{entry.label} {why}.", remedy)
    return entry


def listing(items: Iterable[object], most: int = _LISTED) -> str:
    """A comma-separated list that stays short."""
    texts = [str(item) for item in items]
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + more or "nothing"


def counted(count: int, noun: str) -> str:
    """Such as `1 frame` or `1,024 frames`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
