"""What `--device auto` means for a command: whichever device is quicker for the work at hand.

A GPU takes a fixed time to open, so it wins once it saves more than that. Each job estimates its saving
with these rates, which `python -m benchmarks auto` checks. Nothing here imports CuPy to decide.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod, sqrt
from typing import Any

import numpy as np

from voxtool.backends.device import Device, choose_device, start_opening
from voxtool.core.geometry import Geometry
from voxtool.host.cores import usable_cores

OPENING_SECONDS = 0.35
_DATASET_FILES = 100
"""So many files are a dataset, and go to the GPU whatever their size."""
_QUICKER = Device(None, reason="quicker than opening a GPU for this little work")

ROW_BYTES = 16
VOXELS_PER_POINT = 0.5

# The seconds that a GPU saves, with the copies to and from it taken off.
PER_POINT = 110e-9
PER_MERGED_ROW = 100e-9
PER_CELL = 1e-9
PER_FEATURE = 1.2e-9
PER_PRODUCT = 0.015e-9
_PER_LOOKUP = 14e-9
_PER_PAIR = 80e-9
_PER_UNSORTED_ROW = 360e-9


def rulebook_saving(geometry: Geometry, voxels: float) -> tuple[float, float]:
    """The seconds saved on one rulebook, and about how many voxels it leads to, for a surface."""
    if geometry.mode == "submanifold":
        return voxels * geometry.volume * _PER_LOOKUP, voxels
    stride = prod(geometry.stride)
    if geometry.mode == "transposed":
        return voxels * geometry.volume * _PER_PAIR, voxels * max(stride, sqrt(geometry.volume))
    pairs = geometry.volume / stride
    return voxels * pairs * _PER_PAIR, voxels * 0.6 * sqrt(pairs) / max(geometry.stride)


def sorting_saving(rows: np.ndarray) -> float:
    """The further seconds saved on a rulebook's input rows, if a sample of them is out of order."""
    sample = rows[:: len(rows) // 64 + 1].tolist()
    return 0.0 if sample == sorted(sample) else len(rows) * _PER_UNSORTED_ROW


def anticipate(name: str, saving: float) -> None:
    """Check a device's name, and start opening its GPU in the background if that looks like being used.

    A doubtful case waits: opening late loses only the time to read, and opening in vain slows the CPU's run.
    """
    if name != "auto" or saving >= OPENING_SECONDS:
        start_opening(name)


def quicker_device(name: str, saving: float) -> Device:
    """The device called `name`, for work on which a GPU would save `saving` seconds."""
    if name == "auto" and saving < OPENING_SECONDS:
        return _QUICKER
    start_opening(name)  # The driver works while CuPy is imported.
    device = choose_device(name)
    worth_it = name == "auto" and device.gpu is not None
    return replace(device, reason="quicker than the CPU for this much work") if worth_it else device


def dataset_device(name: str, files: Sequence[Any], saving: Callable[[Any], float]) -> Device | str:
    """The CPU for a few small files; else `name`, which an executor opens while its workers start."""
    if name == "auto" and len(files) < _DATASET_FILES:
        savings = list(map(saving, files))
        if max([sum(savings) / usable_cores(), *savings]) < OPENING_SECONDS:
            return _QUICKER
    start_opening(name)
    return name
