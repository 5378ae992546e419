"""Timing, memory and tables, shared by the benchmark suites.

A suite is a module with `run(args) -> Iterator[Table]`, and optionally `add_arguments(parser)`.
`args.device` is a `voxtool.backends.device.Device`, and `args.quick` asks for small sizes.
"""

import ctypes
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from voxtool.backends.device import Device


@dataclass
class Table:
    """Rows of measurements. Keys are column headings, with their units."""

    title: str
    rows: list[dict[str, Any]] = field(default_factory=list)

    def markdown(self) -> str:
        columns = list(dict.fromkeys(key for row in self.rows for key in row))
        cells = [columns, ["---"] * len(columns)]
        cells += [[_format(row.get(column)) for column in columns] for row in self.rows]
        return f"### {self.title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in cells)


def _format(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bool):
        return "yes" if value else "NO"
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 100 else f"{value:.3g}"


def against(ratio: float, target: float | None) -> dict[str, Any]:
    """The columns that compare a ratio with the least that it should be."""
    return {"ratio": ratio, "target": target, "met": None if target is None else bool(ratio >= target)}


def synchronizer(device: Device) -> Callable[[], None]:
    """A function that waits for all work on the device."""
    if device.gpu is None:
        return lambda: None
    import cupy

    return cupy.cuda.runtime.deviceSynchronize


def _times(work: Callable[[], Any], device: Device, repeats: int, warmups: int) -> list[float]:
    wait, times = synchronizer(device), []
    for _ in range(warmups + repeats):
        wait()
        start = time.perf_counter()
        result = work()
        wait()
        times.append(1e3 * (time.perf_counter() - start))
        del result
    return times[warmups:]


def median_ms(work: Callable[[], Any], device: Device, repeats: int = 21, warmups: int = 3) -> float:
    """The median wall time of `work` between synchronisations, warm."""
    return statistics.median(_times(work, device, repeats, warmups))


def medians_in_turn(works: list[Callable[[], Any]], device: Device, repeats: int = 21) -> list[float]:
    """`median_ms` of several, which take turns so that drift in the machine's speed meets them all."""
    turns = 7
    rounds = [[_times(work, device, -(-repeats // turns), 2) for work in works] for _ in range(turns)]
    return [statistics.median(chain.from_iterable(times)) for times in zip(*rounds, strict=True)]


@cache
def copy_bandwidth(device: Device) -> float:
    """Bytes read plus written per second by a 1 GiB copy on the GPU."""
    import cupy

    size, api = 1 << 30, cupy.cuda.runtime
    source, target = cupy.arange(size // 4, dtype="int32"), cupy.empty(size, "uint8")
    ms = median_ms(
        lambda: api.memcpy(target.data.ptr, source.data.ptr, size, api.memcpyDeviceToDevice), device
    )
    return 2 * size / ms * 1e3


def peak_host_bytes(work: Callable[[], Any]) -> int:
    """How far `work` raises this process's resident memory, from an emptied heap. Linux only."""

    def status(name: str) -> int:
        return 1024 * int(Path("/proc/self/status").read_text().partition(f"{name}:")[2].split()[0])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = status("VmRSS")
    work()
    return status("VmHWM") - before


def peak_gpu_bytes(work: Callable[[], Any]) -> int:
    """The most memory that `work` holds at once from CuPy's pool, its result included."""
    import cupy

    class Peak(cupy.cuda.MemoryHook):
        name, held, most = "peak", 0, 0

        def malloc_postprocess(self, mem_size: int, **_: Any) -> None:
            self.held += mem_size
            self.most = max(self.most, self.held)

        def free_postprocess(self, mem_size: int, **_: Any) -> None:
            self.held -= mem_size

    with Peak() as peak:
        work()
    return peak.most
