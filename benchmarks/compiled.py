"""`torch.compile(fullgraph=True)` beside the eager layers. Compiling takes minutes."""

import argparse
from collections.abc import Iterator
from functools import partial

import torch

import voxtool.torch
from benchmarks.harness import Table, medians_in_turn
from benchmarks.layers import QUICK, WORKLOADS, difference, infer, inputs, train


def run(args: argparse.Namespace) -> Iterator[Table]:
    device, cases = args.device, []
    narrow = torch.float32 if device.gpu is None else torch.float16
    for workload in QUICK if args.quick else WORKLOADS[::2]:
        for task, dtype in (("inference", narrow), ("training", torch.float32)):
            torch.manual_seed(0)
            model = workload.model(voxtool.torch).to(device.name, dtype).train(task == "training")
            others = [list(model.parameters())] if model.training else []
            others.append(inputs(workload, device, False, dtype))
            eager, compiled = (
                partial(train if model.training else infer, voxtool.torch, each, *others)
                for each in (model, torch.compile(model, fullgraph=True, dynamic=True))
            )
            if not difference(compiled(), eager()) < 0.05:
                raise SystemExit(f"The compiled answers of {workload.name} differ.")
            cases.append(({"workload": workload.name, "task": task}, [eager, compiled]))
    table = Table("On a GPU, inference is in float16 and training under autocast")
    for row, works in cases:
        times = medians_in_turn(works, device, 7)
        table.rows.append(row | dict(zip(("eager ms", "compiled ms"), times, strict=True)))
    yield table
