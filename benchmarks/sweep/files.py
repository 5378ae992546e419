"""The commands, and the functions that read and write files. Commands run in this process, so warm."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from shutil import rmtree
from typing import Any

import h5py
import numpy as np

import voxtool
from benchmarks.sweep.cases import WAYMO, Case, Work, points, same, surface
from tests.helpers.running import succeed, write
from voxtool.backends.device import Device

_PRESET = "--preset centerpoint-waymo"
_WRITING = {
    "rulebook": "{voxels} --kernel 3 --subm",
    "network": f"{{points}} {_PRESET}",
    "voxelize": "{points} --voxel-size 0.1",
    "coalesce": "{voxels}",
    "nonzero": "{volume}",
    "triu-indices": "{side} {side}",
    "conv": "{book} --features {layer}::/features --weights {layer}",
}
_OTHERS = {
    "batch": f"network {{points}} {_PRESET} -o {{out}} --device {{device}}",
    "stats": f"{{points}} {_PRESET} --device {{device}}",
    "info": "{points}",
    "verify": "{book}",
    "plot": "{book} -o {out}/book.png",
    "presets": "",
    "doctor": "",
}


@cache
def _inputs(folder: Path, rows: int) -> dict[str, Any]:
    (cells, batch, shape), rng = surface(rows), np.random.default_rng(0)
    (folder := folder / str(rows)).mkdir()
    voxtool.save(voxtool.rulebook(cells, shape, batch_size=batch, kernel=3, subm=True), folder / "book.h5")
    layer = {"features": (len(cells), 16), "weights": (27, 16, 16)}
    volume = rng.integers(20, size=[round((20 * rows) ** (1 / 3))] * 3, dtype=np.uint8) == 0
    return {
        "voxels": write(folder / "voxels.h5", coords=cells),
        "points": write(folder / "points.h5", points=points(rows)),
        "volume": write(folder / "volume.h5", volume=volume),
        "layer": write(
            folder / "layer.h5", **{name: rng.random(size, np.float32) for name, size in layer.items()}
        ),
        "book": folder / "book.h5",
        "side": round((2 * rows) ** 0.5),
        "out": folder / "out",
    }


def _command(line: str, folder: Path, rows: int, device: Device) -> Work:
    inputs = _inputs(folder, rows)
    words = [word.format(**inputs, device=device.name) for word in line.split()]

    def call() -> None:
        rmtree(inputs["out"], ignore_errors=True)  # A rerun would keep the result.
        inputs["out"].mkdir()
        succeed(*words)

    return Work(call)


def _plainly(path: Path) -> dict[str, np.ndarray]:
    with h5py.File(path) as file:
        return {name: dataset[()] for name, dataset in file.items() if isinstance(dataset, h5py.Dataset)}


def _read(inputs: dict[str, Any], device: Device) -> Work:
    path = inputs["points"]
    return Work(
        partial(voxtool.read, path, as_points=True),
        {"h5py": partial(_plainly, path)},
        lambda ours, theirs: same(ours.points, theirs["points"]),
    )


def _load(inputs: dict[str, Any], device: Device) -> Work:
    path = inputs["book"]
    return Work(
        partial(voxtool.load, path),
        {"h5py": partial(_plainly, path)},
        lambda ours, theirs: same(ours.rulebook, theirs["rulebook"]),
    )


def _save(inputs: dict[str, Any], device: Device) -> Work:
    """It has no peer, since plain h5py neither checksums nor syncs."""
    voxels = voxtool.voxelize(device.put(_plainly(inputs["points"])["points"]), *WAYMO)
    return Work(partial(voxtool.save, voxels, inputs["book"].with_name("saved.h5"), force=True))


_FUNCTIONS: dict[str, Callable[[dict[str, Any], Device], Work]] = {
    "read": _read,
    "load": _load,
    "save": _save,
    "frames": lambda inputs, device: Work(lambda: voxtool.frames(inputs["book"])[0]),
    "stats": lambda inputs, device: Work(
        partial(voxtool.stats, [inputs["points"]], preset="centerpoint-waymo", device=device.name)
    ),
}


def cases(rows: int, folder: Path) -> Iterator[Case]:
    """`folder` takes their files."""
    lines = {
        name: f"{line} -o {{out}}/result.h5 --device {{device}}" for name, line in _WRITING.items()
    } | _OTHERS
    for name, line in lines.items():
        yield Case(f"voxtool {name}", f"{rows:,}", partial(_command, f"{name} {line}", folder, rows))
    for name, work in _FUNCTIONS.items():
        yield Case(name, f"{rows:,}", lambda device, work=work: work(_inputs(folder, rows), device))
