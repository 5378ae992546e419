"""From a `.cu` file to machine code, through CuPy's NVRTC and a cache on disk. Needs no GPU.

CuPy's own loader is not used: it forces `-ftz=true`, which flushes subnormals, and its cache ignores headers.
"""

import os
import re
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import xxhash
from cupy.cuda import nvrtc

from voxtool.core.errors import DeviceError
from voxtool.core.progress import COMPILING, report
from voxtool.host.cache import cache_folder
from voxtool.host.cores import usable_cores

PACKAGE = Path(__file__).parents[2]

# Without fused multiply-adds, float results match NumPy's. A kernel that wants them calls fma().
_OPTIONS = ("--std=c++17", "--fmad=false")
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


@dataclass(frozen=True)
class Binary:
    """One compiled kernel."""

    symbol: str
    image: bytes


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


def _target(architecture: int) -> str:
    """Machine code for a card that NVRTC knows; for a newer one, PTX that the driver finishes."""
    known = nvrtc.getSupportedArchs()
    if architecture in known:
        return f"sm_{architecture}"
    if architecture < min(known):
        raise DeviceError(f"This CUDA cannot compile for sm_{architecture}.\nUse a newer GPU, or the CPU.")
    return f"compute_{max(version for version in known if version < architecture)}"


def _run_nvrtc(source: str, name: str, target: str) -> Binary:
    program = nvrtc.createProgram(source, "voxtool.cu", (), ())
    try:
        nvrtc.addNameExpression(program, name)
        try:
            nvrtc.compileProgram(program, (*_OPTIONS, f"--gpu-architecture={target}"))
        except nvrtc.NVRTCError:
            log = nvrtc.getProgramLog(program)
            raise DeviceError(f"The kernel {name} does not compile for {target}:\n{log}") from None
        image = nvrtc.getCUBIN(program) if target.startswith("sm_") else nvrtc.getPTX(program)
        return Binary(nvrtc.getLoweredName(program, name), image + b"\0")  # CuPy drops the last byte.
    finally:
        nvrtc.destroyProgram(program)


def _cache_path(source: str, name: str, target: str) -> Path:
    key = xxhash.xxh3_128_hexdigest(repr((source, name, target, _OPTIONS, nvrtc.getVersion())).encode())
    return cache_folder() / f"{key}.kernel"


def _read_cached(path: Path) -> Binary | None:
    with suppress(OSError):
        stored = path.read_bytes()
        digest, body = stored[:16], stored[16:]
        if digest == xxhash.xxh3_128_digest(body):
            symbol, _, image = body.partition(b"\n")
            return Binary(symbol.decode(), image)
    return None


def _write_cached(path: Path, binary: Binary) -> None:
    body = binary.symbol.encode() + b"\n" + binary.image
    with suppress(OSError):  # A cache that cannot be written only costs time.
        handle, temporary = tempfile.mkstemp(dir=path.parent, suffix=".part")
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(xxhash.xxh3_128_digest(body) + body)
            os.replace(temporary, path)
        except OSError:
            os.unlink(temporary)


def compile_kernels(kernels: Sequence[tuple[str, str, str]], architecture: int) -> list[Binary]:
    """`compile_kernel` for each (path, name, defines). Those not yet cached compile side by side."""
    target = _target(architecture)
    wanted = [(f"{defines}\n{read_source(path)}", name, target) for path, name, defines in kernels]
    binaries = {each: _read_cached(_cache_path(*each)) for each in wanted}
    if missing := [each for each, binary in binaries.items() if binary is None]:
        report(COMPILING, 0, len(missing))
        pool = ThreadPoolExecutor(usable_cores())
        try:
            results = pool.map(_run_nvrtc, *zip(*missing, strict=True))
            for done, (each, compiled) in enumerate(zip(missing, results, strict=True), 1):
                binaries[each] = compiled
                _write_cached(_cache_path(*each), compiled)
                report(COMPILING, done, len(missing))
        finally:
            pool.shutdown(cancel_futures=True)
    return [binary for each in wanted if (binary := binaries[each])]


def compile_kernel(path: str, name: str, defines: str, architecture: int) -> Binary:
    """The kernel `name` (template arguments included) of the file `path`, after the text `defines`."""
    return compile_kernels([(path, name, defines)], architecture)[0]
