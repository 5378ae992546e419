"""The text of the generated files: the templates with their blanks filled, then the tables.

A name from a model file reaches the C only as a string literal.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from voxtool.core.errors import OptionError

if TYPE_CHECKING:
    from voxtool.codegen.program import Program

_FOLDER = Path(__file__).with_name("templates")
_TEMPLATES = "model.h", "model.c", "model_example.c", "CMakeLists.txt"
_BYTES_PER_LINE, _BYTES_AT_ONCE = 1000, 1_000_000
_PLAIN = set(range(32, 127)) - set(b'"\\?')
_SPELLINGS = np.array([(b"%c" if byte in _PLAIN else b"\\%03o") % byte for byte in range(256)])[:, None].view(
    np.uint8
)
"""`[256, 4]`: each byte as it stands in a string literal, then zeros."""
_TAKEN = re.compile(
    "all|clean|help|install|package|test"  # CMake's own targets.
    "|cuda.*|std.*|alloca|assert|ctype|endian|errno|features|float|limits|locale|math|memory|pthread|sched"
    "|signal|strings?|time|unistd|wchar"  # Headers that ours would hide.
)


def check_name(name: str) -> None:
    """Refuse what cannot name the files and start the C's identifiers."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        cause = f"The name {name!r} is not a letter followed by up to 63 letters, digits and underscores."
    elif _TAKEN.fullmatch(name):
        cause = f"The name {name!r} belongs to a system header or to CMake."
    else:
        return
    raise OptionError(cause, lambda option: f"Give another, such as {option('name', 'detector')}.")


def files(
    name: str, programs: Sequence["Program"], points: int, width: int, cuda_major: int
) -> dict[str, list[bytes]]:
    """Each file's name, and its text in pieces."""
    outputs = programs[0].outputs
    blanks = {
        "MAX_POINTS": points,
        "POINT_WIDTH": width,
        "OUTPUTS": len(outputs),
        "MAX_RANK": max(len(each.shape) for each in outputs),
        "LANES": programs[0].lanes,
        "CUDA_MAJOR": cuda_major,
        "ARCHITECTURES": ", ".join(f"sm_{each.architecture}" for each in programs),
    }
    texts = {template: [_filled(template, name, blanks)] for template in _TEMPLATES}
    texts["model.c"] += _tables(programs)
    return {template.replace("model", name): pieces for template, pieces in texts.items()}


def _filled(template: str, name: str, blanks: Mapping[str, object]) -> bytes:
    """A template, with `name` in place of the prefix `model`, and each `@BLANK@` filled."""
    text, words = (_FOLDER / template).read_text(), {"model": name, "MODEL": name.upper()}
    text = re.sub(r"\b(model|MODEL)(?=_|\.[ch]\b)", lambda match: words[match[0]], text)
    return re.sub(r"@(\w+)@", lambda match: str({**blanks, "NAME": name}[match[1]]), text).encode()


def _tables(programs: Sequence["Program"]) -> Iterator[bytes]:
    """The end of the C source, in pieces. Architectures share equal data, such as the weights."""
    blobs: dict[bytes, str] = {}
    for program in programs:
        images = [kernel.binary.image for kernel in program.kernels]
        for blob in (*images, *(buffer.contents for buffer in program.buffers), bytes(program.arguments)):
            if blob and blob not in blobs:
                yield from _blob(name := f"data{len(blobs)}", blob)
                blobs[blob] = f"{name}.bytes"
    for program in programs:
        yield _program(program, blobs).encode()
    choices = "".join(
        f"    if (architecture == {each.architecture}) return &program{each.architecture};\n"
        for each in programs
    )
    yield f"static const Program* program_for(int architecture) {{\n{choices}    return NULL;\n}}\n".encode()


def _literals(data: bytes, per_line: int) -> bytes:
    """Lines of string literals, in which no byte can end one, or start an escape or a trigraph."""
    lines = -(-len(data) // per_line) or 1
    cells = np.zeros((lines * per_line, 4), np.uint8)
    cells[: len(data)] = _SPELLINGS[np.frombuffer(data, np.uint8)]
    text = np.pad(cells.reshape(lines, -1), ((0, 0), (1, 2)), constant_values=ord('"'))
    text[:, -1] = ord("\n")
    return text[text != 0].tobytes()


def _string(text: str) -> str:
    data = text.encode(errors="replace")
    return _literals(data, len(data) + 1).decode().rstrip("\n")


def _blob(name: str, data: bytes) -> Iterator[bytes]:
    """As a string, which compiles far faster than numbers do. The union aligns it."""
    yield f"static const union {{ char bytes[{len(data) + 1}]; uint64_t word; }} {name} = {{\n".encode()
    for start in range(0, len(data), _BYTES_AT_ONCE):
        yield _literals(data[start : start + _BYTES_AT_ONCE], _BYTES_PER_LINE)
    yield b"};\n\n"


def _braced(fields: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, fields))}}}"


def _program(program: "Program", blobs: Mapping[bytes, str]) -> str:
    arrays: dict[str, Sequence[Iterable[object]]] = {
        "Buffer": [
            (max(each.nbytes, 1), blobs.get(each.contents or b"", "NULL"), int(each not in program.lasting))
            for each in program.buffers
        ],
        "Kernel": [
            (_string(each.binary.symbol), blobs[each.binary.image], each.spec.shared)
            for each in program.kernels
        ],
        "Pointer": program.pointers,
        "Step": program.steps,
        "Room": [(_string(layer), rows.slot, rows.capacity) for layer, rows in program.rooms],
        "Output": [
            (
                _braced(
                    [_string(name), _string(dtype), item_bytes, len(shape), _braced(shape), "NULL", "NULL"]
                ),
                *rest,
            )
            for name, dtype, item_bytes, shape, *rest in program.outputs
        ],
    }
    number = program.architecture
    names, text = {kind: f"{kind.lower()}s{number}" for kind in arrays}, ""
    for kind, rows in arrays.items():
        lines = "".join(f"    {_braced(row)},\n" for row in rows)
        text += f"static const {kind} {names[kind]}[] = {{\n{lines}}};\n\n"
    counts = [len(rows) for kind, rows in arrays.items() if kind != "Output"]
    counts += [len(program.arguments) // 8, len(program.events)]
    places = program.intake, program.status_address, program.status_bytes
    fields = number, *names.values(), blobs[bytes(program.arguments)], *counts, *places
    return f"{text}static const Program program{number} = {_braced(fields)};\n\n"
