"""A saved SpUNet: `batch infer` beside a plain script on spconv, and the CPU beside `voxtool.torch`.

The suite `generated` times `load_model` on a GPU, beside the C.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

import voxtool
import voxtool.torch
from benchmarks.commands import timed
from benchmarks.harness import Table, against, median_ms
from benchmarks.spconv_inference import VOXEL_SIZE, segmenter
from tests.helpers.running import read
from tests.helpers.scenes import shell
from voxtool.backends.device import Device

_OPTIONS: dict[str, Any] = {"voxel_size": VOXEL_SIZE, "axes": "xyz"}
_DISTINCT_SCANS = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--scans", type=int, default=3000, help="for batch infer (default: 3000)")


def room(side: int) -> np.ndarray:
    """Shuffled points with three colours on a shell, three for every two voxels."""
    cells, rng = shell(side)[0][:, 1:], np.random.default_rng(side)
    cells = rng.permutation(np.concatenate([cells, cells[::2]]))
    xyz = (cells + rng.uniform(0.1, 0.9, cells.shape)) * VOXEL_SIZE
    return np.hstack([xyz, rng.random(xyz.shape)], dtype=np.float32)


def _tensor(points: np.ndarray, dtype: Any) -> Any:
    return voxtool.torch.tensor(voxtool.voxelize(points, preset="spunet-scannet"), dtype=dtype)


def calibrated() -> Any:
    """The model, with BatchNorms that keep its classes from all being one."""
    torch.manual_seed(0)
    model = segmenter(voxtool.torch)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm1d):
            module.momentum = 1
    model(_tensor(room(48), torch.float32))
    return model.eval()


def write_scans(folder: Path, count: int, side: int) -> None:
    """Most files are hard links, so that all are in the page cache."""
    folder.mkdir()
    for number in range(count):
        if number < _DISTINCT_SCANS:
            np.save(folder / f"{number:06}.npy", room(side + 2 * number - _DISTINCT_SCANS))
        else:
            os.link(folder / f"{number % _DISTINCT_SCANS:06}.npy", folder / f"{number:06}.npy")


def cpu_table(model: Any, folder: Path, side: int) -> Table:
    points, path = room(side), folder / "float32.h5"
    voxtool.torch.save_model(model, _tensor(room(24), torch.float32), path, **_OPTIONS)
    loaded = voxtool.load_model(path, device="cpu")
    works = [lambda: loaded(points).features, lambda: model(_tensor(points, torch.float32)).features.numpy()]
    found, expected = (work() for work in works)
    if np.linalg.norm(found - expected) > 1e-3 * np.linalg.norm(expected):
        raise SystemExit("The saved model's answer differs from torch's.")
    ours, theirs = (median_ms(work, Device(None), 5, 0) for work in works)
    row = {"voxels": len(found), "load_model ms": ours, "voxtool.torch ms": theirs}
    return Table("SpUNet from points on the CPU, in float32", [row | against(theirs / ours, 1)])


def batch_table(folder: Path, device: Device) -> Table:
    """From the `scans`, `model.h5` and `weights.pt` in the folder."""
    scans, ours, theirs = (folder / name for name in ("scans", "ours", "theirs"))
    options = "--model", folder / "model.h5", "--classes", "--device", device.name
    timed("infer", scans / "000000.npy", "-o", folder / "first.h5", *options)  # This compiles the kernels.
    seconds, summary = timed("batch", "infer", scans, "-o", ours, *options)
    script = [sys.executable, "-m", "benchmarks.spconv_inference", scans, folder / "weights.pt", theirs]
    start = time.perf_counter()
    subprocess.run([*script, device.name], check=True)
    plain = time.perf_counter() - start
    found, expected = (read(each / "000001.infer.h5") for each in (ours, theirs))
    agreement = float((found["labels"] == expected["labels"]).mean())
    if agreement < 0.95 or not all(np.array_equal(found[n], expected[n]) for n in ("coords", "inverse")):
        raise SystemExit(f"The answers differ from spconv's: {agreement:.1%} of the classes agree.")
    row = {"scans": summary["written"], "voxels": len(found["labels"]), "s": seconds, "spconv s": plain}
    row |= against(plain / seconds, None if device.gpu is None else 2) | {"same class": agreement}
    return Table("batch infer --classes, SpUNet in float16, whole process", [row])


def prepare_batch(model: Any, folder: Path, scans: int, side: int) -> None:
    """What `batch_table` needs. It leaves the model in float16."""
    write_scans(folder / "scans", scans, side)
    torch.save(model.half().state_dict(), folder / "weights.pt")
    voxtool.torch.save_model(model, _tensor(room(side), torch.float16), folder / "model.h5", **_OPTIONS)


@torch.no_grad()
def run(args: argparse.Namespace) -> Iterator[Table]:
    model = calibrated()
    with tempfile.TemporaryDirectory() as name:
        yield cpu_table(model, folder := Path(name), 24 if args.quick else 96)
        if args.quick or args.device.gpu is not None:
            prepare_batch(model, folder, *((3, 40) if args.quick else (args.scans, 192)))
            yield batch_table(folder, args.device)
