"""What the suites that time torch layers share."""

import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile


def gpu_ms(work: Callable[[], Any], repeats: int = 1) -> float:
    """How long the GPU is busy with one call."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(repeats):
            work()
        torch.cuda.synchronize()
    events = [each for each in trace.profiler.kineto_results.events() if each.device_type().name == "CUDA"]
    busy = covered = 0
    for start, duration in sorted((each.start_ns(), each.duration_ns()) for each in events):
        busy += max(start + duration - max(start, covered), 0)  # A graph's branches overlap.
        covered = max(covered, start + duration)
    return busy / repeats / 1e6


class Profiles:
    """GPU times to take once all wall times are, since torch's profiler slows every later launch."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Callable[[], Any], Any]] = []

    def add(self, measure: Callable[[], Any]) -> None:
        """`measure` will run with spconv tuned as it is now."""
        ops = sys.modules.get("spconv.pytorch.ops")
        self._waiting.append((measure, ops and (ops, ops.CONV_CPP, ops.GEMM_CPP)))

    def add_column(self, row: dict[str, Any], work: Callable[[], Any]) -> None:
        """The row's `GPU ms` will be that of `work`."""
        self.add(lambda: row.update({"GPU ms": gpu_ms(work)}))

    def take(self) -> None:
        """Run what was added."""
        for measure, tuning in self._waiting:
            if tuning:
                ops, ops.CONV_CPP, ops.GEMM_CPP = tuning
            measure()


@cache
def _tuners() -> list[tuple[type, list[Any]]]:
    """Each of spconv's tuners, and the kernels that it chooses from. Listing those takes seconds."""
    from spconv import algo, algocore

    return [
        (algo.ConvTunerSimple, [*map(algocore.get_conv_algo_desp_from_param, algo.ALL_IMPGEMM_PARAMS)]),
        (algo.GemmTunerSimple, [*map(algocore.get_gemm_algo_desp_from_param, algo.ALL_NATIVE_PARAMS)]),
    ]


def retune_spconv() -> None:
    """spconv keeps the kernels that were quickest on the first rows it saw. This lets it choose again.

    Tuned on another scene, it trains up to six times as slowly, which would flatter voxtool.
    """
    ops = import_module("spconv.pytorch.ops")
    if ops.CONV_CPP is not None:  # The CPU build has nothing to tune.
        ops.CONV_CPP, ops.GEMM_CPP = (tuner(kernels) for tuner, kernels in _tuners())


def run_natively(library: Any, model: torch.nn.Module) -> None:
    """Make a model run on the CPU, where spconv has only its `Native` algorithm."""
    for layer in model.modules():
        if hasattr(layer, "algo"):
            layer.algo = library.ConvAlgo.Native
