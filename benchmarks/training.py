"""A training step beside spconv's, with a different shuffled batch on each step: eager, and `graphed`.

Without spconv, it gives voxtool's own times. The last table follows the example's loss and memory.
"""

import argparse
import gc
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np
import torch

import voxtool.torch
from benchmarks.harness import Table, against, synchronizer
from benchmarks.layers import QUICK, WORKLOADS, Workload, difference
from benchmarks.peers import Profiles, retune_spconv
from examples import train_segmentation as example
from tests.helpers.scenes import lidar
from tests.helpers.sparse_layers import unet
from voxtool.backends.device import Device


class Case(NamedTuple):
    workload: Workload
    float32_target: float | None
    graphed_target: float | None
    repeats: int = 0


CASES = (
    Case(WORKLOADS[0], None, 10),
    Case(WORKLOADS[0]._replace(name="CenterPoint, 4 frames", scene=cache(partial(lidar, 4))), 3.2, 6),
    Case(WORKLOADS[2], 4.5, 7.5),
    Case(WORKLOADS[2]._replace(name="the same with Mix3D"), None, 7, repeats=1000),
    Case(WORKLOADS[3], None, 6),
)
_QUICK = (Case(QUICK[0]._replace(name="a small U-Net", model=unet, channels=4), None, None, repeats=20),)
_BATCHES, _TURNS = 6, 3
_SLACK = 1.5
"""How many times the eager step's distance from float32 a graphed step may have."""


def batches(case: Case, device: Device) -> list[tuple[Any, ...]]:
    """The arguments of `SparseConvTensor`s: the scene less up to 5% of its rows, each in its own order."""
    rows, frames, shape = case.workload.scene()
    rows, found = torch.from_numpy(rows).to(device.name), []
    generator = torch.Generator(device.name).manual_seed(0)
    for number in range(_BATCHES):
        kept = rows[number * len(rows) // 100 :]
        order = torch.randperm(len(kept), generator=generator, device=device.name)
        indices = kept[torch.cat([order, order[: case.repeats]])]
        features = torch.randn(len(indices), case.workload.channels, generator=generator, device=device.name)
        found.append((features, indices, shape, frames))
    return found


class Trainer:
    """A model with the same weights whatever its library. Each call is a step on the next batch."""

    def __init__(
        self, library: Any, case: Case, batches: Sequence[Any], autocast: bool, graphed: bool = False
    ):
        kind = batches[0][0].device.type
        self.library, self.batches, self._turns = library, batches, cycle(batches)
        self._autocast = partial(torch.autocast, kind, enabled=autocast)
        torch.manual_seed(0)
        with torch.device(batches[0][0].device):
            self.model = case.workload.model(library)
        self._parameters, self._gradient = list(self.model.parameters()), torch.empty(0, 0)
        if graphed:
            with self._autocast():
                self.model = library.graphed(self.model, library.SparseConvTensor(*batches[0]))

    def __call__(self, batch: tuple[Any, ...] | None = None) -> Any:
        for parameter in self._parameters:
            parameter.grad = None
        with self._autocast():
            output = self.model(self.library.SparseConvTensor(*batch or next(self._turns)))
        features = output.features
        if len(features) > len(
            self._gradient
        ):  # A loss's gradient, which the first batch is the largest for.
            generator = torch.Generator(features.device).manual_seed(1)
            noise = torch.randn(features.shape, generator=generator, device=features.device)
            self._gradient = noise.to(features.dtype) / 64
        features.backward(self._gradient[: len(features)])
        return output.replace_feature(features.detach())

    def answer(self) -> tuple[Any, Any]:
        """The output and all the gradients, for a batch that is not the example."""
        self(self.batches[0])
        return self(self.batches[3]), torch.cat([each.grad.flatten() for each in self._parameters])


def _errors(found: tuple[Any, Any], expected: tuple[Any, Any]) -> list[float]:
    pairs = (found[0].features.float(), expected[0].features), (found[1], expected[1])
    return [((ours - wanted).norm() / wanted.norm()).item() for ours, wanted in pairs]


def medians(steps: Sequence[Callable[[], Any]], counts: Sequence[int], device: Device) -> list[float]:
    """Wall milliseconds between synchronisations. The steps take turns, so that drift meets them all."""
    wait, times = synchronizer(device), [list[float]() for _ in steps]
    for _ in range(_TURNS if device.gpu is not None else 1):
        for step, count, found in zip(steps, counts, times, strict=False):
            for _ in range(count):
                wait()
                start = time.perf_counter()
                step()
                wait()
                found.append(1e3 * (time.perf_counter() - start))
    return [float(np.median(each)) for each in times]


def _held_megabytes() -> float:
    """What torch holds now, from which it then counts the peak."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_allocated() / 1e6


def _measured(make: Callable[[], Trainer], on_gpu: bool) -> tuple[Trainer, tuple[Any, Any], float | None]:
    """A trainer, its answer, and the most memory that it takes in a step, with its weights and buffers."""
    before = _held_megabytes() if on_gpu else 0
    (trainer := make())()
    if on_gpu:
        _held_megabytes()
        trainer(trainer.batches[0])
    peak = torch.cuda.max_memory_allocated() / 1e6 - before if on_gpu else None
    return trainer, trainer.answer(), peak


def _rows(
    case: Case, device: Device, spconv: Any, profiles: Profiles
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The case's row of each table that it is in."""
    given, on_gpu = batches(case, device), device.gpu is not None
    ours = partial(Trainer, voxtool.torch, case, given)
    made = {"float32": _measured(partial(ours, False), on_gpu)}
    made |= {
        name: _measured(partial(ours, True, name == "graphed"), on_gpu) for name in ("autocast", "graphed")
    }
    exact = made["float32"][1]
    eager_errors, errors = (_errors(made[name][1], exact) for name in ("autocast", "graphed"))
    right = dict.fromkeys(made, True)
    right["graphed"] = all(found <= _SLACK * eager for found, eager in zip(errors, eager_errors, strict=True))

    targets = {"float32": case.float32_target, "autocast": None, "graphed": case.graphed_target}
    for names in (["float32"] if case.float32_target or not on_gpu else [], ["autocast", "graphed"]):
        steps = [made[name][0] for name in names]
        if names and spconv:
            retune_spconv()
            theirs = Trainer(spconv, case, given, names != ["float32"])
            # spconv picks any row of a repeated cell.
            agrees = difference(exact[0], theirs.answer()[0]) < 0.05 or bool(case.repeats)
            right |= {name: right[name] and agrees for name in names}
            steps.append(theirs)
        counts = [(3 if name == "graphed" else 1) * _BATCHES if on_gpu else 1 for name in (*names, "spconv")]
        times = medians(steps, counts, device)
        for name, ms in zip(names, times, strict=False):
            trainer, answer, peak = made[name]
            row = {"workload": case.workload.name, "ms": ms}
            if on_gpu:
                profiles.add_column(row, trainer)
            row |= {"spconv ms": times[-1]} | against(times[-1] / ms, targets[name]) if spconv else {}
            row["peak MB"] = peak
            if name != "float32":
                row |= dict(zip(("output error", "gradient error"), _errors(answer, exact), strict=True))
            row["right"] = right[name]
            yield name, row
    if on_gpu and made["graphed"][0].model.ungraphed_calls:
        raise SystemExit("A batch did not fit the graph.")


def _example(device: Device, steps: int) -> Table:
    """Memory counts from what torch holds after a few steps of another model, such as cuBLAS's workspace."""
    table, on_gpu, period = Table("examples/train_segmentation.py"), device.gpu is not None, steps // 6

    def training(graphed: bool) -> Iterator[Any]:
        torch.manual_seed(0)
        model, scenes = example.UNet(voxtool.torch).to(device.name), torch.Generator().manual_seed(0)
        return example.train(model, voxtool.torch, scenes, device.name, steps, graphed)

    list(islice(training(False), 2))
    table.rows = [{"steps": f"{start + 1} to {start + period}"} for start in range(0, steps, period)]
    for name in ("eager", "graphed"):
        before, run = _held_megabytes() if on_gpu else 0, training(name == "graphed")
        for row in table.rows:
            row[f"{name} mean loss"] = float(np.mean([loss.item() for loss, _ in islice(run, period)]))
            if on_gpu:
                row[f"{name} peak MB"] = torch.cuda.max_memory_allocated() / 1e6 - before
                _held_megabytes()
        del run
    if on_gpu:
        most = max(row["eager peak MB"] for row in table.rows)
        for row in table.rows:
            ratio = row["graphed peak MB"] / most
            row |= {"times the eager run's peak": ratio, "at most": 1.5, "met": bool(ratio <= 1.5)}
    return table


def run(args: argparse.Namespace) -> Iterator[Table]:
    device, on_gpu = args.device, args.device.gpu is not None
    # spconv's CPU build has no working backward pass.
    spconv = import_module("spconv.pytorch") if on_gpu and find_spec("spconv") else None
    tables = {
        "float32": Table("Forward and backward in float32, with no edit"),
        "autocast": Table("Under autocast, with no edit; errors are against float32"),
        "graphed": Table("Under autocast, graphed"),
    }
    profiles = Profiles()
    for case in CASES if on_gpu and not args.quick else _QUICK:
        for name, row in _rows(case, device, spconv, profiles):
            tables[name].rows.append(row)
    profiles.take()
    yield from (table for table in tables.values() if table.rows)
    yield (table := _example(device, 300 if on_gpu and not args.quick else 6))
    if not all(row["right"] for each in tables.values() for row in each.rows):
        raise SystemExit("An answer is too far from spconv's, or from the eager step's.")
    if not all(abs(row["graphed mean loss"] / row["eager mean loss"] - 1) < 0.1 for row in table.rows):
        raise SystemExit("The graphed loss does not follow the eager loss.")
