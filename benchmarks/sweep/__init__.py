"""Every public function, layer and command, at three sizes a hundredfold apart, from worst to best.

A cell's ratio is the quickest peer's time over voxtool's, and its answer is compared with a peer's. Cells
with no peer follow, the slowest first. On the CPU, both sides get one thread.
"""

import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from benchmarks.harness import Table, against, median_ms, medians_in_turn
from benchmarks.sweep import cells, files, functions, layers, targets
from benchmarks.sweep.cases import Case
from voxtool.backends.device import Device

PARTS = ("targets", "functions", "cells", "layers", "files")
_GPU_SIZES, _CPU_SIZES = (300, 30_000, 3_000_000), (30, 3_000, 300_000)
_MS_PER_CELL, _FEWEST_IN_TURN, _MOST_REPEATS = 200, 21, 105


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--part", action="append", choices=PARTS, help="only these parts of the sweep")
    parser.add_argument("--cell", default="", metavar="REGEX", help="only the cells whose 'name, size' match")
    parser.add_argument("--kitti-scan", type=Path, metavar="FRAME.bin", help="in place of a generated scan")


def measure(case: Case, device: Device) -> dict[str, Any]:
    """One cell's row."""
    torch.manual_seed(0)
    work = case.prepare(device)
    calls = [work.ours, *work.peers.values()]
    answers = [call() for call in calls]
    agrees = work.agrees(*answers[:2]) if work.peers and work.agrees else None
    del answers
    once = [median_ms(call, device, 1, 0) for call in calls]
    repeats = min(int(_MS_PER_CELL / sum(once)), _MOST_REPEATS)
    if repeats >= _FEWEST_IN_TURN:
        ms, *theirs = medians_in_turn(calls, device, repeats)
    else:
        ms, *theirs = [median_ms(call, device, repeats, 0) for call in calls] if repeats else once
    row = {"work": case.name, "size": case.size, "ms": ms}
    if not theirs:
        return row
    peer_ms, peer = min(zip(theirs, work.peers, strict=True))
    return row | {"peer": peer, "peer ms": peer_ms, **against(peer_ms / ms, case.target), "agrees": agrees}


def _table(title: str, cases: Iterable[Case], args: Namespace) -> Table:
    rows = []
    for case in cases:
        if re.search(args.cell, f"{case.name}, {case.size}"):
            print(f"{case.name}, {case.size}", file=sys.stderr, flush=True)
            rows.append(measure(case, args.device))
    rows.sort(key=lambda row: (0, row["ratio"] / row["target"]) if "ratio" in row else (1, -row["ms"]))
    return Table(title, rows)


def swept(parts: Iterable[str], sizes: Iterable[int], folder: Path) -> Iterator[Case]:
    """The cells of these parts, at each size."""
    for rows in sizes:
        each = {
            "functions": functions.cases(rows),
            "cells": cells.cases(rows),
            "layers": layers.cases(rows),
            "files": files.cases(rows, folder),
        }
        yield from (case for part in parts for case in each.get(part, ()))


def run(args: Namespace) -> Iterator[Table]:
    parts, sizes = args.part or PARTS, _CPU_SIZES if args.device.gpu is None else _GPU_SIZES
    torch.set_num_threads(1)  # spconv's CPU build gives wrong rows with more.
    chosen = targets.cases(args.device, args.kitti_scan) if "targets" in parts and not args.quick else ()
    with TemporaryDirectory() as folder:
        tables = [
            _table("Targets", chosen, args),
            _table("The sweep", swept(parts, sizes[: 1 if args.quick else None], Path(folder)), args),
        ]
    yield from (table for table in tables if table.rows)
    if any(row.get("agrees") is False for table in tables for row in table.rows):
        raise SystemExit("Some answers differ from their peers'.")
