"""Kernels' argument structs. Each is described once, in its CUDA source, and read from there. Needs no GPU.

A struct's fields come before its methods. They are pointers, numbers, enums with a stated type, other such
structs, and arrays of any of those. The compiler checks every size and offset that is worked out here.
"""

import re
import struct
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

PACKAGE = Path(__file__).parents[2]
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_NUMBERS = dict(
    zip(("bool", "u8", "u16", "int", "u32", "i64", "u64", "float", "double"), "?BHiIqQfd", strict=True)
)

Pack = Callable[..., bytes]


@cache
def read_source(path: str) -> str:
    """A file with its includes inlined, each once. Both kinds of path are relative to the package."""
    seen = {path}

    def inline(name: str) -> str:
        def include(match: re.Match[str]) -> str:
            if match[1] in seen:
                return ""
            seen.add(match[1])
            line = text.count("\n", 0, match.end()) + 1
            return f'{inline(match[1])}\n#line {line + 1} "{name}"'

        text = (PACKAGE / name).read_text(encoding="utf-8")
        return f'#line 1 "{name}"\n{_INCLUDE.sub(include, text)}'

    return inline(path)


class _Field(NamedTuple):
    name: str
    offset: int
    item: str
    """The `struct` module's code for one value."""
    length: int | None
    nested: "Struct | None"
    is_pointer: bool


def _padded(name: str, values: Any, length: int, zero: Any) -> tuple[Any, ...]:
    if len(values) > length:
        raise TypeError(f"The field {name} holds {length} values, not {len(values)}.")
    return (*values, *[zero] * (length - len(values)))


class Struct:
    """One struct's layout. `pack(field=value, ...)` gives its bytes, and needs every field, by name.

    A pointer is an address, a nested struct is the bytes from its own `pack`, and an array is a sequence,
    which zeros fill up.
    """

    def __init__(self, source: str, name: str) -> None:
        match = re.search(
            rf"struct (?:alignas\((\d+)\) )?{name} {{(.*?)(?:__device__|template|}})", source, re.S
        )
        if not match:
            raise TypeError(f"A kernel's arguments cannot hold a {name}.")
        self.fields: dict[str, _Field] = {}
        self.size, self.alignment, layout = 0, int(match[1] or 1), "="
        for declaration in re.sub(r"\b(const|__restrict__)\b", "", match[2]).split(";")[:-1]:
            kind, names = re.findall(r"^\s*([^,]*[\s*])(\w+(?:\[.*?\])?(?:,.*)?)$", declaration, re.S)[0]
            kind = kind.strip()
            if enum := re.search(rf"enum (?:class )?{re.escape(kind)} : (\w+)", source):
                kind = enum[1]
            code = "Q" if "*" in kind else _NUMBERS.get(kind, "")
            nested = None if code else Struct(source, kind)
            item = f"{nested.size}s" if nested else code
            alignment = nested.alignment if nested else struct.calcsize(item)
            self.alignment = max(self.alignment, alignment)
            for field, terms in re.findall(r"(\w+)(?:\[(.*?)\])?", names):
                length = sum(_constant(source, term) for term in terms.split("+")) if terms else None
                gap = -self.size % alignment
                self.fields[field] = _Field(field, self.size + gap, item, length, nested, "*" in kind)
                layout += f"{gap}x{item * (length or 1)}"
                self.size = struct.calcsize(layout)
        gap = -self.size % self.alignment
        self.size += gap
        self.pack = self._packer(name, struct.Struct(f"{layout}{gap}x"))

    def _packer(self, title: str, layout: struct.Struct) -> Pack:
        """A function written for this struct: Python itself then matches the names, and does so quickest."""
        lines, values = [f"def {title}(*, {', '.join(self.fields)}):"], []
        for name, _, _, length, nested, _ in self.fields.values():
            if length:
                zero = f"bytes({nested.size})" if nested else 0
                lines.append(
                    f"if len({name}) != {length}: {name} = _padded({name!r}, {name}, {length}, {zero})"
                )
            if nested:
                wrong = (
                    f"set(map(len, {name})) != {{{nested.size}}}"
                    if length
                    else f"len({name}) != {nested.size}"
                )
                lines.append(f"if {wrong}: raise TypeError('The field {name} holds another struct.')")
            values.append(f"*{name}" if length else name)
        names: dict[str, Any] = {"_pack": layout.pack, "_padded": _padded}
        exec("\n ".join([*lines, f"return _pack({', '.join(values)})"]), names)
        return names[title]

    def given(self, **fixed: Any) -> Pack:
        """`pack` with these fields already filled in. A call gives the others, and may override these."""
        if unknown := fixed.keys() - self.fields.keys():
            raise TypeError(f"{self.pack.__name__} has no field {min(unknown)}.")
        pack = FunctionType(self.pack.__code__, self.pack.__globals__)
        pack.__kwdefaults__ = fixed
        return pack

    def pointers(self) -> Iterator[int]:
        """The offset of every pointer, those in arrays and nested structs included."""
        for _, offset, item, length, nested, is_pointer in self.fields.values():
            for start in (offset + number * struct.calcsize(item) for number in range(length or 1)):
                if nested:
                    yield from (start + inner for inner in nested.pointers())
                elif is_pointer:
                    yield start

    def checks(self, kind: str) -> Iterator[str]:
        """C++ conditions that hold if the type `kind` has this layout."""
        yield f"sizeof({kind}) == {self.size}"
        for name, offset, item, length, nested, _ in self.fields.values():
            size = struct.calcsize(item) * (length or 1)
            yield f"offsetof({kind}, {name}) == {offset} && sizeof({kind}::{name}) == {size}"
            if nested:
                yield from nested.checks(nested.pack.__name__)


def _constant(source: str, term: str) -> int:
    """A whole number, or the name of one."""
    match = re.search(rf"(?:#define {term.strip()}|constexpr \w+ {term.strip()} =) (\d+)[;\n]", source)
    return int(match[1] if match else term)


@cache
def _code(path: str, defines: str) -> str:
    return re.sub(r"//.*", "", f"{defines}\n{read_source(path)}")


@cache
def read_struct(path: str, name: str, defines: str = "") -> Struct:
    """The struct `name` of the file `path` in the package, or of a file that it includes."""
    return Struct(_code(path, defines), name)


def kernel_arguments(path: str, name: str, defines: str) -> Struct:
    """The struct that is the only parameter of the kernel `name`, such as `gather<int>`."""
    parameter = r"\((?:const|__grid_constant__|\s)+(\w+)(?:<[^()]*>)? \w+\)"
    match = re.search(rf"__global__[^{{;]*\s{name.partition('<')[0]}{parameter}", _code(path, defines))
    if not match:
        raise TypeError(f"{path} has no kernel {name} whose only parameter is a const struct.")
    return read_struct(path, match[1], defines)
