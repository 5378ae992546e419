"""How long a first GPU run compiles, and that later runs on other data compile nothing."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import numpy as np

import voxtool
from benchmarks.harness import Table
from voxtool.backends.device import choose_device
from voxtool.core import progress

LAYERS = {
    "3x3x3": {"kernel": 3},
    "3x3x3, submanifold": {"kernel": 3, "subm": True},
    "3x3x3, stride 2": {"kernel": 3, "stride": 2, "padding": 1},
}
LIMITS = dict.fromkeys(LAYERS, 2) | {"second-kitti": 8, "centerpoint-waymo": 8, "spunet-scannet": 8}
LIMITS |= {"SpUNet, a training step": 10}


def _training_step(coords: np.ndarray, side: int, device: str) -> None:
    import torch

    import voxtool.torch as spconv
    from tests.helpers.backbones import spunet

    features, rows = torch.randn(len(coords), 6, device=device), torch.tensor(coords, device=device)
    with torch.autocast("cuda"):
        output = spunet(spconv).to(device)(spconv.SparseConvTensor(features, rows, [side] * 3, 1))
    with torch.autograd.set_multithreading_enabled(False):  # Only this thread's compiles are heard.
        output.features.sum().backward()


def _compile_seconds(job: str, device: str, rows: int) -> tuple[int, float]:
    """Run `job` on `rows` random points or voxels. Returns the kernels compiled, and the time for that."""
    rng, put, marks = np.random.default_rng(0), choose_device(device).put, []

    def listen(task: str, done: int, total: int) -> None:
        if task == progress.COMPILING and done in (0, total):
            marks.append((done, time.perf_counter()))

    with progress.listening(listen):
        side = max(rows // 2, 64)
        coords = np.unique(rng.integers(0, (1, side, side, side), (rows, 4), np.int32), axis=0)
        if job.startswith("SpUNet"):
            _training_step(coords, side, device)
        elif job in LAYERS:
            voxtool.rulebook(put(coords), side, batch_size=1, **LAYERS[job])
        else:
            voxtool.network(put(rng.uniform(-3, 3, (rows, 4)).astype(np.float32)), preset=job)
    spans = list(zip(marks[::2], marks[1::2], strict=True))
    return sum(end[0] for _, end in spans), sum(end[1] - start[1] for start, end in spans)


def _twice(job: str, device: str, cache: str) -> list[str]:
    """A first run, then one in a new process on other data."""
    command = f'for rows in 100 400000; do "$0" -m benchmarks.compiling "$1" {device} $rows; done'
    fresh = {"VOXTOOL_CACHE_DIR": cache, "CUPY_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
    arguments = ["sh", "-ec", command, sys.executable, job]
    return subprocess.check_output(arguments, env=os.environ | fresh, text=True).splitlines()


def run(args: argparse.Namespace) -> Iterator[Table]:
    if args.device.gpu is None:
        return
    table = Table("Compiling, from an empty cache")
    with tempfile.TemporaryDirectory() as folder:
        for number, job in enumerate(LIMITS):  # In turn, since each may use every core.
            (kernels, seconds), (later, _) = map(
                json.loads, _twice(job, args.device.name, f"{folder}/{number}")
            )
            row = {"work": job, "kernels": kernels, "seconds": seconds, "at most": LIMITS[job]}
            table.rows.append(row | {"kernels later": later, "met": seconds < LIMITS[job] and not later})
    yield table


if __name__ == "__main__":
    print(json.dumps(_compile_seconds(sys.argv[1], sys.argv[2], int(sys.argv[3]))))
