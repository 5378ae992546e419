"""One submanifold 3x3x3 layer in float16 beside FlexGEMM, with its rulebook kept, and built on each call.

The figures are the GPU's busy time. FlexGEMM tunes over `TILES`, as all of its own take many minutes.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from statistics import geometric_mean
from typing import Any

import torch

import voxtool
from benchmarks.conv import MAIN, SUBMANIFOLD, Case, Layer, close, warm_ms
from benchmarks.harness import Table, against
from voxtool.backends.device import Device

CELLS = [("lidar-8/2", 32), ("shell-512", 32), ("shell-512", 64), ("shell-512", 128), ("shell-128", 256)]
TILES = [
    (64, 32, 32, 5, 2),
    (128, 32, 32, 4, 4),
    (128, 64, 32, 4, 4),
    (256, 64, 64, 5, 4),
    (128, 128, 32, 4, 4),
    (128, 128, 64, 5, 4),
    (128, 256, 64, 3, 8),
]
"""Three sizes, the stages and the warps."""
EACH_TARGET, MEAN_TARGET = 1.5, 1.75


def _flexgemm() -> Callable[..., Any]:
    """Its convolution, which then tunes afresh and keeps nothing on disk."""
    triton, library = import_module("triton"), import_module("flex_gemm")
    tuning = library.utils.autotuner
    tuning.AUTOSAVE_AUTOTUNE_CACHE = False
    library.kernels.triton.spconv.config.autotune_config[:] = [
        triton.Config({"B1": rows, "B2": columns, "BK": depth}, num_stages=stages, num_warps=warps)
        for rows, columns, depth, stages, warps in TILES
    ]
    bench = import_module("triton.testing").do_bench
    tuning.TritonPersistentCacheAutotuner.do_bench = staticmethod(partial(bench, warmup=1, rep=5))
    return library.ops.spconv.sparse_submanifold_conv3d


def _rows(layer: Layer, device: Device, convolve: Callable[..., Any]) -> Iterator[dict[str, Any]]:
    case = Case(layer, device, False)
    grid, bias = torch.Size([case.batch, layer.channels[0], *case.shape]), torch.zeros_like(case.gradient[0])
    plain = (
        case.features,
        case.weight,
        bias,
    )  # Its backward pass needs a bias, but need not give its gradient.
    learning = case.features.detach().requires_grad_(), case.weight.detach().requires_grad_(), bias

    def theirs(training: bool, kept: Any) -> tuple[Any, ...]:
        features, *parameters = learning if training else plain
        output, rulebook = convolve(features, case.coords, grid, *parameters, kept)
        return (
            rulebook,
            output,
            *(torch.autograd.grad(output, learning[:2], case.gradient) if training else ()),
        )

    def ours(training: bool, kept: Any) -> Any:
        if not kept:
            given = {"batch_size": case.batch, "layout": "table"} | SUBMANIFOLD
            case.book = voxtool.rulebook(case.coords, case.shape, **given)
        return case.training() if training else case.forward()

    rulebook, *expected = theirs(True, None)
    output, of_features, of_weights = map(torch.from_dlpack, case.training())
    agrees = all(map(close, (output, of_features, of_weights.permute(2, 0, 1)), expected))
    for kept in (rulebook, None):
        for training in (False, True):
            ms, peer_ms = (warm_ms(partial(each, training, kept)) for each in (ours, theirs))
            yield {
                "scene": layer.scene,
                "channels": layer.channels[0],
                "rulebook": "kept" if kept else "built",
                "passes": "with gradients" if training else "forward",
                "ms": ms,
                "FlexGEMM ms": peer_ms,
                **against(peer_ms / ms, EACH_TARGET),
                "agrees": agrees,
            }


def run(args: argparse.Namespace) -> Iterator[Table]:
    if args.device.gpu is None:
        return
    convolve, layers = _flexgemm(), [each for each in MAIN if (each.scene, each.channels[0]) in CELLS]
    rows = [
        row for layer in layers[: 1 if args.quick else None] for row in _rows(layer, args.device, convolve)
    ]
    mean = geometric_mean(row["ratio"] for row in rows if row["rulebook"] == "kept")
    summary = {"scene": "geometric mean", "rulebook": "kept"} | against(mean, MEAN_TARGET)
    yield Table("Submanifold 3x3x3 in float16, beside FlexGEMM", [*rows, summary])
    if not all(row["agrees"] for row in rows):
        raise SystemExit("The answers differ from FlexGEMM's.")
