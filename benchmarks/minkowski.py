"""A MinkUNet34C through `voxtool.minkowski`, beside the same layers through `voxtool.torch`.

Every call starts from plain tensors, so it includes making the sparse tensor and its rulebooks. On the CPU,
one thread runs, and MinkowskiEngine itself is timed too if it is installed.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

import voxtool.minkowski
import voxtool.torch
from benchmarks.harness import Table, against, medians_in_turn
from tests.helpers.minkunet import MINKUNET_34C, SMALL, minkunet, spconv_twin
from tests.helpers.scenes import lidar, shell

_CHANNELS, _CLASSES, _PERIOD = 4, 20, 16
_WITHIN = 1 / 1.15


class Scene:
    """Shuffled rows. Both interfaces get the same cells, those of MinkowskiEngine's centred on zero."""

    def __init__(self, name: str, rows: np.ndarray, device: str) -> None:
        rows = np.random.default_rng(0).permutation(rows)
        self.frames, *self.shape = (rows.max(0) // [1, *[_PERIOD] * 3] + 1) * [1, *[_PERIOD] * 3]
        middle = np.array([0, *self.shape], np.int32) // (2 * _PERIOD) * _PERIOD
        self.rows, self.signed = (torch.from_numpy(each).to(device) for each in (rows, rows - middle))
        self.name, self.features = (
            f"{name}, {len(rows):,} voxels",
            torch.randn(len(rows), _CHANNELS).to(device),
        )

    def for_spconv(self, features: torch.Tensor) -> Any:
        return voxtool.torch.SparseConvTensor(features, self.rows, self.shape, self.frames)

    def for_minkowski(self, features: torch.Tensor, ME: Any = voxtool.minkowski) -> Any:
        return ME.SparseTensor(features, self.signed)


def _infer(model: Any, make: Callable[[], Any]) -> torch.Tensor:
    with torch.no_grad():
        return model(make()).features


def _train(model: Any, make: Callable[[], Any], parameters: list[torch.Tensor]) -> torch.Tensor:
    x = make()
    with torch.autocast("cuda", enabled=x.features.is_cuda):
        output = model(x).features
    torch.autograd.grad(output.float().square().mean(), parameters)
    return output.detach()


def _works(
    make: Callable[[], Any], tensor: Callable[[Any], Any], features: torch.Tensor, captured: bool
) -> dict[str, Any]:
    """On a GPU, inference is in float16 and training under autocast."""
    narrow = features.half() if features.is_cuda else features
    evaluated, trained = make().to(narrow).eval(), make().to(features)
    for_inference, for_training = partial(tensor, narrow), partial(tensor, features)
    works = {
        "inference": partial(_infer, evaluated, for_inference),
        "training": partial(_train, trained, for_training, list(trained.parameters())),
    }
    if captured:
        frozen = voxtool.torch.freeze(evaluated, for_inference())
        with torch.autocast("cuda", enabled=features.is_cuda):
            fast = voxtool.torch.graphed(trained, for_training())
        works["frozen inference"] = partial(_infer, frozen, for_inference)
        works["graphed training"] = partial(_train, fast, for_training, list(trained.parameters()))
    return works


def _error(found: torch.Tensor, expected: torch.Tensor) -> float:
    return ((found.double() - expected.double()).norm() / expected.double().norm()).item()


def _cpu_ms(works: list[Callable[[], Any]]) -> list[float]:
    """The least CPU time of seven turns, which other processes disturb less than they do the wall time."""
    times = np.empty((7, len(works)))
    for turn, number in np.ndindex(times.shape):
        start = time.process_time()
        works[number]()
        times[turn, number] = 1e3 * (time.process_time() - start)
    return times.min(0).tolist()


def run(args: argparse.Namespace) -> Iterator[Table]:
    if args.device.gpu is not None and not args.quick:
        yield from _compared(args, Scene("two LiDAR frames", lidar(2)[0], args.device.name))
    else:
        for side in (24,) if args.quick else (20, 40, 64):
            yield from _compared(args, Scene("a shell", shell(side)[0], args.device.name))


def _compared(args: argparse.Namespace, scene: Scene) -> Iterator[Table]:
    on_gpu = args.device.gpu is not None
    sizes = _CHANNELS, _CLASSES, SMALL if args.quick else MINKUNET_34C
    torch.manual_seed(0)
    model, captured = minkunet(voxtool.minkowski, *sizes), on_gpu or args.quick
    twin = partial(spconv_twin, voxtool.torch, model, *sizes)
    ours = _works(partial(deepcopy, model), scene.for_minkowski, scene.features, captured)
    peers = {"spconv's interface": (_works(twin, scene.for_spconv, scene.features, captured), _WITHIN)}
    if not on_gpu and find_spec("MinkowskiEngine"):
        ME = import_module("MinkowskiEngine")

        def original() -> Any:
            (made := minkunet(ME, *sizes)).load_state_dict(model.state_dict())
            return made

        peers["MinkowskiEngine"] = (
            _works(original, partial(scene.for_minkowski, ME=ME), scene.features, False),
            1,
        )
    threads = torch.get_num_threads()
    table = Table(f"A MinkUNet on {scene.name}" + ("" if on_gpu else ", in CPU time on one thread"))
    torch.set_num_threads(1)
    try:
        for peer, (theirs, target) in peers.items():
            for task, work in theirs.items():
                error, pair = _error(ours[task](), work()), [ours[task], work]
                ms, peer_ms = medians_in_turn(pair, args.device, 21) if on_gpu else _cpu_ms(pair)
                row = {"task": task, "ms": ms, "beside": peer, "its ms": peer_ms}
                table.rows.append(
                    row | against(peer_ms / ms, None if args.quick else target) | {"error": error}
                )
    finally:
        torch.set_num_threads(threads)
    yield table
    if not all(row["error"] < (0.05 if on_gpu else 1e-4) for row in table.rows):
        raise SystemExit("The answers differ.")
