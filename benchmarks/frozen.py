"""`voxtool.torch.freeze` beside spconv's inference, with a different frame on each call."""

import argparse
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

import voxtool.torch
from benchmarks.harness import Table, against, synchronizer
from benchmarks.layers import QUICK, WORKLOADS, difference, infer, inputs, models
from benchmarks.peers import Profiles, retune_spconv
from voxtool.backends.device import Device

_TARGETS = (10, 4.5, 5, 3.5)
_FRAMES, _TURNS = 8, 4


def _frames(features: Any, indices: Any, *grid: Any) -> list[tuple[Any, ...]]:
    """The scene with up to 7% of its rows cut from the front, and features of its own each time."""
    starts = (number * len(indices) // 100 for number in range(_FRAMES))
    return [(torch.randn_like(features[start:]), indices[start:].clone(), *grid) for start in starts]


def _times(work: Callable[[Any], Any], frames: Sequence[Any], calls: int, device: Device) -> list[float]:
    wait, times = synchronizer(device), []
    for call in range(-2, calls):
        wait()
        start = time.perf_counter()
        work(frames[call % len(frames)])
        wait()
        times.append(1e3 * (time.perf_counter() - start))
    return times[2:]


def _call(frozen: Any, arguments: tuple[Any, ...]) -> Any:
    return frozen(voxtool.torch.SparseConvTensor(*arguments))


def run(args: argparse.Namespace) -> Iterator[Table]:
    device, on_gpu = args.device, args.device.gpu is not None
    dtype, calls = (torch.float16, 50) if on_gpu else (torch.float32, 1)
    table, profiles = Table(f"Frozen backbones in {dtype}, from device input to a checked result"), Profiles()
    for workload, target in zip(WORKLOADS if on_gpu and not args.quick else QUICK, _TARGETS, strict=False):
        retune_spconv()
        (_, ours), (spconv, theirs) = (
            (each, model.to(dtype).eval()) for each, model in models(workload, device)
        )
        frames = _frames(*inputs(workload, device, False, dtype))
        example = voxtool.torch.SparseConvTensor(*frames[0])
        usual, roomy = (voxtool.torch.freeze(ours, example, headroom=each) for each in (1.5, 3))
        works = [partial(_call, usual), partial(_call, roomy), partial(infer, spconv, theirs)]
        error = difference(works[0](frames[3]), works[2](frames[3]))
        counts = (calls, calls // 2 + 1, calls // 8 + 1)
        turns = [
            [_times(work, frames, count, device) for work, count in zip(works, counts, strict=True)]
            for _ in range(_TURNS)
        ]
        times = [np.concatenate(each) for each in zip(*turns, strict=True)]
        ms, roomy_ms, spconv_ms = (float(np.median(each)) for each in times)
        row = {"workload": workload.name, "ms": ms, "99th percentile": float(np.percentile(times[0], 99))}
        if on_gpu:
            profiles.add_column(row, partial(works[0], frames[1]))
            if usual.ungraphed_calls:
                raise SystemExit("A frame did not fit the graph.")
        row |= {"ms at twice the headroom": roomy_ms, "spconv ms": spconv_ms}
        row |= against(spconv_ms / ms, target if on_gpu else None) | {"error": error}
        table.rows.append(row)
    profiles.take()
    yield table
    if not all(row["error"] < 0.05 for row in table.rows):
        raise SystemExit("The answers differ from spconv's.")
