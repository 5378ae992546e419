"""Scenes kept under build/, because the large ones take longer to make than to time."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import xxhash

from benchmarks.untuned import UNTUNED, Scene
from tests.helpers.scenes import WORKLOADS, lidar

BATCHES = {f"lidar-{frames}": partial(lidar, frames) for frames in (2, 3, 5, 8)}
"""The sizes that training uses, between lidar-1 and lidar-16."""
MAKERS = dict(list(WORKLOADS.items())[:1]) | BATCHES | WORKLOADS | UNTUNED
_HERE = Path(__file__).parent


def _path(name: str) -> Path:
    recipe = xxhash.xxh3_64_hexdigest(
        (_HERE.parent / "tests/helpers/scenes.py").read_bytes() + (_HERE / "untuned.py").read_bytes()
    )
    return _HERE.parent / "build" / "scenes" / f"{name}-{recipe}.npz"


def _store(name: str) -> None:
    coords, batch, shape = MAKERS[name]()
    unfinished = _path(name).with_suffix(".part.npz")
    unfinished.parent.mkdir(parents=True, exist_ok=True)
    np.savez(unfinished, coords=coords, batch=batch, shape=shape)
    unfinished.replace(_path(name))


def load_scenes(names: list[str]) -> dict[str, Scene]:
    """The named scenes of `MAKERS`. Those not yet stored are made in parallel."""
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_store, [name for name in names if not _path(name).exists()]))
    scenes = {}
    for name in names:
        with np.load(_path(name)) as stored:
            scenes[name] = stored["coords"], int(stored["batch"]), tuple(stored["shape"].tolist())
    return scenes
