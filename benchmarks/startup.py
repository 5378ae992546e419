"""The command itself: how soon `--help` answers, and how little memory the streaming commands hold."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchmarks.harness import Table, against

_COMMAND = [sys.executable, "-c", "import sys; from voxtool.cli import main; sys.exit(main())"]
"""What the installed `voxtool` script runs."""
_MEMORY_LIMIT_MIB = 1024
_PLANE = (1024, 2048)

# The peak comes from the process itself: getrusage's also counts what its parent held when it forked.
_MEASURED = """
import sys
from voxtool.cli import main
code = main()
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0], file=sys.stderr)
sys.exit(code)
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--scratch", help="a folder with 10 GiB free, for the streaming commands' files")


def run(args: argparse.Namespace) -> Iterator[Table]:
    yield _help_time(5 if args.quick else 41)
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        rows = [
            _nonzero(Path(folder), planes=16 if args.quick else 1024),
            _triu(Path(folder), side=2_000 if args.quick else 20_100),
        ]
    yield Table("Streaming commands on the CPU backend: peak host memory", rows)


def _help_time(repeats: int) -> Table:
    commands = [[*_COMMAND, "--help"], [sys.executable, "-c", "import h5py"]]
    times: list[list[float]] = [[], []]
    for _ in range(1 + repeats):
        for command, measured in zip(commands, times, strict=True):
            start = time.perf_counter()
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            measured.append(1e3 * (time.perf_counter() - start))
    ours, theirs = (statistics.median(measured[1:]) for measured in times)
    row = {"voxtool --help, ms": ours, "import h5py, ms": theirs, **against(theirs / ours, 2)}
    return Table(f"Start-up: median of {repeats} new processes, in turn", [row])


def _measure(work: str, output: Path, *arguments: object) -> tuple[dict[str, Any], dict[str, Any]]:
    """Run a command in a process of its own. Returns its row of the table, and its summary."""
    words = [*map(str, arguments), "-o", str(output), "--device", "cpu", "--json"]
    done = subprocess.run(
        [sys.executable, "-c", _MEASURED, *words], check=True, capture_output=True, text=True
    )
    summary, peak = json.loads(done.stdout), int(done.stderr.split()[-1]) / 1024
    row = {"work": work, "written, GiB": summary["bytes"] / 2**30, "time, s": summary["seconds"]}
    return row | {
        "peak, MiB": peak,
        "limit, MiB": _MEMORY_LIMIT_MIB,
        "met": peak < _MEMORY_LIMIT_MIB,
    }, summary


def _nonzero(folder: Path, planes: int) -> dict[str, Any]:
    """One cell in a hundred is set, and all of four planes: no slab can give more rows than those do."""
    volume, output = folder / "volume.h5", folder / "nonzero.h5"
    sparse = (np.random.default_rng(0).random(_PLANE) < 0.01).astype(np.float32)
    full, count = np.ones(_PLANE, np.float32), 0
    with h5py.File(volume, "w") as file:
        dataset = file.create_dataset("volume", (planes, *_PLANE), np.float32)
        for index in range(planes):
            dataset[index] = plane = full if 4 <= index < 8 else sparse
            count += np.count_nonzero(plane)
        work = f"nonzero --values, {dataset.nbytes / 2**30:g} GiB of float32"
    row, summary = _measure(work, output, "nonzero", volume, "--values")
    volume.unlink()
    with h5py.File(output) as file:
        last = file["coords"][-1].tolist()
    output.unlink()
    right = summary["voxels_out"] == count and last == [planes - 1, *np.argwhere(sparse)[-1]]
    return row | {"right": bool(right)}


def _triu(folder: Path, side: int) -> dict[str, Any]:
    output = folder / "triu.h5"
    row, _ = _measure(f"triu-indices {side} {side}", output, "triu-indices", side, side)
    with h5py.File(output) as file:
        pairs, last = file["indices"].shape[1], file["indices"][:, -2].tolist()
    output.unlink()
    return row | {"right": pairs == side * (side + 1) // 2 and last == [side - 2, side - 1]}
