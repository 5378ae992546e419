"""What `--device auto` means for a command: whichever device is quicker for the work at hand.

A GPU takes a fixed time to open, so it wins once it saves more than that. `estimates` says how much a
job would save. Nothing here imports CuPy to decide.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from voxtool.backends.device import Device, choose_device, start_opening
from voxtool.host.cores import usable_cores

OPENING_SECONDS = 0.35
_DATASET_FILES = 100
"""So many files are a dataset, and go to the GPU whatever their size."""
_QUICKER = Device(None, reason="quicker than opening a GPU for this little work")


def anticipate(name: str, saving: float) -> None:
    """Check a device's name, and start opening its GPU in the background if that looks like being used.

    A close case waits: opening late loses only the time to read, and opening in vain slows the CPU's run.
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
