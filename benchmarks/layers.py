"""`voxtool.torch` beside spconv on whole backbones, rulebooks included: inference, training and memory."""

import argparse
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch

import voxtool.torch
from benchmarks.harness import Table, against, median_ms, peak_host_bytes
from benchmarks.peers import Profiles, gpu_ms, retune_spconv, run_natively
from tests.helpers import backbones
from tests.helpers.scenes import Scene, lidar, shell
from voxtool.backends.device import Device


class Workload(NamedTuple):
    name: str
    model: Callable[[Any], Any]
    channels: int
    scene: Callable[[], Scene]


@cache
def _room(side: int) -> Scene:
    rows, batch, _ = shell(side)
    return rows, batch, (side + 96,) * 3


_frames = cache(lidar)
WORKLOADS = (
    Workload("CenterPoint, 1 frame", backbones.centerpoint, 5, partial(_frames, 1)),
    Workload("CenterPoint, 8 frames", backbones.centerpoint, 5, partial(_frames, 8)),
    Workload("SpUNet, shell(256)", backbones.spunet, 6, partial(_room, 256)),
    Workload("SpUNet, shell(512)", backbones.spunet, 6, partial(_room, 512)),
)
QUICK = (Workload("SpUNet, shell(24)", backbones.spunet, 6, partial(_room, 24)),)
ON_CPU = (WORKLOADS[0], Workload("SpUNet, shell(128)", backbones.spunet, 6, partial(_room, 128)))
_INFERENCE_TARGETS = (2, 2, 2, 2)
_TRAINING_TARGETS = (1.6, 2, 2.5, 3)
_TRAINING_GPU_TARGETS = (2, 2.5, 3, 3)


def models(workload: Workload, device: Device) -> list[tuple[Any, Any]]:
    """(library, model) for voxtool and for spconv, with the same weights: one seed gives both the same."""
    if device.gpu is None:
        torch.set_num_threads(1)  # spconv's CPU build gives wrong rows with more.
    pairs = []
    for library in (voxtool.torch, import_module("spconv.pytorch")):
        torch.manual_seed(0)
        with torch.device(device.name):
            pairs.append((library, workload.model(library)))
        if device.gpu is None:
            run_natively(library, pairs[-1][1])
    return pairs


def inputs(workload: Workload, device: Device, shuffled: bool, dtype: Any) -> tuple[Any, ...]:
    """The arguments of a `SparseConvTensor`."""
    rows, batch, shape = workload.scene()
    rows = np.random.default_rng(0).permutation(rows) if shuffled else rows
    features = torch.randn(len(rows), workload.channels, generator=torch.Generator().manual_seed(0))
    return features.to(device.name, dtype), torch.from_numpy(rows).to(device.name), shape, batch


def _peak_megabytes(work: Callable[[], Any]) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def difference(found: Any, expected: Any) -> float:
    """The relative error of one sparse tensor against another, whose rows may be in another order."""
    from tests.helpers.spconv_models import by_coordinate

    (rows, features), (expected_rows, expected_features) = by_coordinate(found), by_coordinate(expected)
    if not torch.equal(rows, expected_rows):
        return float("inf")
    return ((features.float() - expected_features.float()).norm() / expected_features.float().norm()).item()


def infer(library: Any, model: Any, arguments: tuple[Any, ...]) -> Any:
    with torch.no_grad():
        return model(library.SparseConvTensor(*arguments))


def train(library: Any, model: Any, parameters: list[Any], arguments: tuple[Any, ...]) -> Any:
    with torch.autocast("cuda"):
        output = model(library.SparseConvTensor(*arguments))
    features = output.features
    torch.autograd.grad(features, parameters, features.detach())
    return output.replace_feature(features.detach())


def _profile(row: dict[str, Any], works: list[Any], target: float | None) -> None:
    ours, theirs = map(gpu_ms, works)
    row |= {"GPU ms": ours, "spconv GPU ms": theirs}
    row |= {f"GPU {name}": value for name, value in against(theirs / ours, target).items()}


def _compare(works: list[Any], device: Device, repeats: int, target: float | None) -> dict[str, Any]:
    error = difference(works[0](), works[1]())
    turns = [[median_ms(work, device, 1, 0) for work in works] for _ in range(repeats)]
    ms, spconv_ms = np.median(turns, 0).tolist()
    row = {"ms": ms, "spconv ms": spconv_ms}
    if device.gpu is not None:
        row |= against(spconv_ms / ms, target)
        row |= dict(zip(("peak MB", "spconv peak MB"), map(_peak_megabytes, works), strict=True))
    else:
        row |= {"peak MB": peak_host_bytes(works[0]) / 1e6, "spconv peak MB": peak_host_bytes(works[1]) / 1e6}
    return row | {"error": error}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--repeats", type=int, default=7, help="timed passes of each model (default: 7)")


def run(args: argparse.Namespace) -> Iterator[Table]:
    device, on_gpu = args.device, args.device.gpu is not None
    inference = Table(f"Inference in {'float16' if on_gpu else 'float32'}")
    training = Table("Forward and backward under autocast")
    dtype, profiles = torch.float16 if on_gpu else torch.float32, Profiles()
    for number, workload in enumerate(QUICK if args.quick else WORKLOADS if on_gpu else ON_CPU):
        retune_spconv()
        for shuffled in (False, True):
            row = {"workload": workload.name, "rows": "shuffled" if shuffled else "sorted"}
            targets = [
                None if shuffled else each[number]
                for each in (_INFERENCE_TARGETS, _TRAINING_TARGETS, _TRAINING_GPU_TARGETS)
            ]
            pairs = models(workload, device)
            if on_gpu:  # spconv's CPU build has no working backward pass.
                arguments = inputs(workload, device, shuffled, torch.float32)
                works = [partial(train, *pair, list(pair[1].parameters()), arguments) for pair in pairs]
                training.rows.append(row | _compare(works, device, args.repeats, targets[1]))
                profiles.add(partial(_profile, training.rows[-1], works, targets[2]))
                trained, pairs = pairs[1][1].state_dict(), models(workload, device)
                for _, model in pairs:
                    model.load_state_dict(trained)
            arguments = inputs(workload, device, shuffled, dtype)
            works = [partial(infer, library, model.to(dtype).eval(), arguments) for library, model in pairs]
            inference.rows.append(row | _compare(works, device, args.repeats, targets[0]))
            if on_gpu:
                profiles.add(partial(_profile, inference.rows[-1], works, None))
    profiles.take()
    yield from (table for table in (inference, training) if table.rows)
    if not all(row["error"] < 0.05 for row in (*inference.rows, *training.rows)):
        raise SystemExit("The answers differ from spconv's.")
