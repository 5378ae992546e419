"""From a `.cu` file to machine code, through CuPy's NVRTC and a cache on disk. Needs no GPU.

CuPy's own loader is not used: it forces `-ftz=true`, which flushes subnormals, and its cache ignores headers.
"""

import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import xxhash
from cupy.cuda import nvrtc

from voxtool.backends.cuda.structs import kernel_arguments, read_source
from voxtool.core.errors import DeviceError, or_use_cpu
from voxtool.core.progress import COMPILING, report
from voxtool.core.text import Lines
from voxtool.host.cache import cache_folder, is_ours
from voxtool.host.cores import usable_cores
from voxtool.host.threads import Threads


class KernelSpec(NamedTuple):
    """Which kernel, and how it is compiled and launched."""

    path: str
    """Its file, within the package."""
    name: str
    """With any template arguments, such as `gather<int>`."""
    defines: str = ""
    """Text to put before the file's."""
    fma: bool = False
    """Whether multiplications and additions may fuse. Without that, float results match NumPy's."""
    target: str = ""
    """In place of the card's own: `sm_90a` for special instructions, `compute_75` for older cards' code."""
    shared: int = 0
    """Bytes of dynamic shared memory per block, up to `runtime.shared_memory_limit`."""


class Binary(NamedTuple):
    """One compiled kernel."""

    symbol: str
    image: bytes


def _job(spec: KernelSpec, target: str) -> tuple[str, str, str, bool]:
    """What NVRTC is given: the source, which ends by checking the arguments' layout, and the options."""
    lines = [
        spec.defines,
        read_source(spec.path),
        "#ifndef offsetof\n#define offsetof(T, field) __INTADDR__(&((T*)0)->field)\n#endif",
        "template <class T> __device__ T only_parameter(void (*)(T));",
        f"using KernelArguments = decltype(only_parameter(&{spec.name}));",
        *(
            f'static_assert({check}, "{check}");'
            for check in kernel_arguments(*spec[:3]).checks("KernelArguments")
        ),
    ]
    return "\n".join(lines), spec.name, spec.target or target, spec.fma


def _target(architecture: int) -> str:
    """Machine code for a card that NVRTC knows; for a newer one, PTX that the driver finishes."""
    known = nvrtc.getSupportedArchs()
    if architecture in known:
        return f"sm_{architecture}"
    if architecture < min(known):
        raise DeviceError(f"This CUDA cannot compile for sm_{architecture}.", or_use_cpu("Use a newer GPU"))
    return f"compute_{max(version for version in known if version < architecture)}"


def _run_nvrtc(source: str, name: str, target: str, fma: bool) -> Binary:
    program = nvrtc.createProgram(source, "voxtool.cu", (), ())
    try:
        nvrtc.addNameExpression(program, name)
        try:
            nvrtc.compileProgram(program, ("--std=c++17", f"--fmad={str(fma).lower()}", f"-arch={target}"))
        except nvrtc.NVRTCError:
            log = nvrtc.getProgramLog(program)
            raise DeviceError(Lines(f"The kernel {name} does not compile for {target}:\n{log}")) from None
        image = nvrtc.getCUBIN(program) if target.startswith("sm_") else nvrtc.getPTX(program)
        return Binary(nvrtc.getLoweredName(program, name), image + b"\0")  # CuPy drops the last byte.
    finally:
        nvrtc.destroyProgram(program)


def _cache_path(job: tuple[str, str, str, bool]) -> Path:
    key = xxhash.xxh3_128_hexdigest(repr((job, nvrtc.getVersion())).encode())
    return cache_folder() / f"{key}.kernel"


def _digest(path: Path, body: bytes) -> bytes:
    """It covers the name too, so that one kernel cannot be renamed into another's place."""
    return xxhash.xxh3_128_digest(path.name.encode() + body)


def _read_cached(path: Path) -> Binary | None:
    with suppress(OSError), path.open("rb") as file:
        digest, body = file.read(16), file.read()
        if is_ours(os.fstat(file.fileno())) and digest == _digest(path, body):
            symbol, _, image = body.partition(b"\n")
            return Binary(symbol.decode(), image)
    return None


def _write_cached(path: Path, binary: Binary) -> None:
    body = binary.symbol.encode() + b"\n" + binary.image
    with suppress(OSError):  # A cache that cannot be written only costs time.
        handle, temporary = tempfile.mkstemp(dir=path.parent, suffix=".part")
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_digest(path, body) + body)
            os.replace(temporary, path)
        except OSError:
            os.unlink(temporary)


def compile_kernels(kernels: Sequence[KernelSpec], architecture: int) -> list[Binary]:
    """The kernels for a card such as 90. Those not yet cached compile side by side."""
    target = _target(architecture)
    wanted = [_job(spec, target) for spec in kernels]
    binaries = {each: _read_cached(_cache_path(each)) for each in wanted}
    if missing := [each for each, binary in binaries.items() if binary is None]:
        report(COMPILING, 0, len(missing))
        pool = Threads(usable_cores())
        try:
            results = pool.map(_run_nvrtc, *zip(*missing, strict=True))
            for done, (each, compiled) in enumerate(zip(missing, results, strict=True), 1):
                binaries[each] = compiled
                _write_cached(_cache_path(each), compiled)
                report(COMPILING, done, len(missing))
        finally:
            pool.shutdown(cancel_futures=True)
    return [binary for each in wanted if (binary := binaries[each])]
