"""Each frame's voxels and pairs along a network, with the frames of many files in one launch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from voxtool.backends.arrays import on_gpu, to_host
from voxtool.backends.device import Call, Device
from voxtool.core.errors import VoxtoolError
from voxtool.core.geometry import Shape
from voxtool.host.memory import check_host_memory
from voxtool.networks.chain import Step, walk
from voxtool.networks.config import Config
from voxtool.networks.levels import first_level, steps_from
from voxtool.ops.rulebook import Level, count


@dataclass(frozen=True)
class FileVoxels:
    """One file's voxels, not yet checked."""

    coords: np.ndarray
    shape: Shape
    """The file's grid, which the network may replace."""
    batch_size: int


@dataclass(frozen=True)
class Placement:
    """The grid that the network gives a file's frames."""

    shape: Shape
    roomy: bool
    """Whether no layer meets the grid's far edges, so that any larger grid gives the same counts."""

    @property
    def group(self) -> Shape | int:
        """Equal for files that can be counted together."""
        return len(self.shape) if self.roomy else self.shape


def place(config: Config, frames: FileVoxels) -> Placement | None:
    """Where `frames` lie, or None if they must be counted alone, because they are empty or look wrong."""
    coords, dims = frames.coords, len(frames.shape)
    if not len(coords) or config.dims not in (None, dims):
        return None
    # Seen as unsigned, negative numbers are large. Either kind would land in another file's frames.
    if coords[:, 0].view(f"u{coords.itemsize}").max() >= frames.batch_size:
        return None
    if config.shape:
        return Placement(config.shape * (dims // len(config.shape)), roomy=False)
    if not config.follows_voxels:
        return Placement(frames.shape, roomy=False)
    last = tuple(int(axis.max()) for axis in coords.T[1:])
    try:
        shape = config.grid_around(tuple(cell + 1 for cell in last))
        return Placement(shape, _stays_inside(config.chain.steps_for(dims), last, shape))
    except VoxtoolError:
        return None


def _stays_inside(steps: Sequence[Step], last: Shape, shape: Shape) -> bool:
    def follow(step: Step, source: tuple[Shape, Shape]) -> tuple[bool, tuple[Shape, Shape]]:
        if step.mode == "submanifold":
            return True, source
        last = tuple(step.geometry.furthest_output(axis, cell) for axis, cell in enumerate(source[0]))
        shape = step.geometry.output_shape(source[1])
        return all(cell < size for cell, size in zip(last, shape, strict=True)), (last, shape)

    return all(walk(steps, (last, shape), follow, onto=lambda *_: True)[0])


def count_alone(config: Config, frames: FileVoxels, call: Call) -> np.ndarray:
    """int64 `[frames, 1 + steps, 2]`: the input's voxels, then each step's output voxels and pairs."""
    steps = len(config.chain.steps)
    check_host_memory(48 * frames.batch_size * (1 + steps), f"Counting {frames.batch_size:,} frames")
    return _completed(config, call(partial(_count_steps, config), frames, False), _voxels_per_frame(frames))


def count_together(
    config: Config, files: Sequence[FileVoxels], shape: Shape, call: Call, join: Callable[..., Any]
) -> list[np.ndarray]:
    """`count_alone` for each of one group's files, on a grid that holds them all.

    So that `join` may put off its copy until `call` sends the rows, the frames are renumbered in place.
    Only a failure puts the numbers back.
    """
    inputs = np.concatenate([_voxels_per_frame(frames) for frames in files])
    dtype = np.result_type(*{frames.coords.dtype for frames in files})
    parts = [np.require(frames.coords, dtype, "W") for frames in files]
    starts = list(accumulate(frames.batch_size for frames in files[:-1]))
    for part, start in zip(parts[1:], starts, strict=True):
        part[:, 0] += start
    try:
        found = call(partial(_count_joined, config), join(parts), shape, len(inputs))
        return np.split(_completed(config, found, inputs), starts)
    except Exception:
        for part, start in zip(parts[1:], starts, strict=True):
            part[:, 0] -= start
        raise


def _count_joined(config: Config, rows: Any, shape: Shape, frames: int, device: Device) -> Any:
    return _count_steps(config, FileVoxels(np.asarray(rows), shape, frames), True, device)


def count_made(
    config: Config, make: Callable[[Any, Device], FileVoxels], source: Any, call: Call
) -> np.ndarray:
    """`count_alone` of the voxels that `make(source, device)` leaves on the device."""
    return _completed(config, *call(partial(_make_and_count, config, make), source))


def _make_and_count(config: Config, make: Any, source: Any, device: Device) -> tuple[Any, np.ndarray]:
    frames = make(source, device)
    found = _count_steps(config, frames, False, device)
    if config.chain.steps[0].mode == "submanifold":  # Its outputs are the inputs, which can then stay there.
        return found, found[0][0]
    return found, _voxels_per_frame(replace(frames, coords=to_host(frames.coords)))


def _count_steps(config: Config, frames: FileVoxels, placed: bool, device: Device) -> dict[int, np.ndarray]:
    """`[2, frames]` for each step but the inverses. `placed` frames already have the network's grid."""
    with device.current():
        coords = frames.coords if on_gpu(frames.coords) else device.put(frames.coords)
        grid = coords, frames.shape, frames.batch_size
        first = Level.of(*grid) if placed else first_level(config, *grid)
        steps = steps_from(config, first, "counts")
        found, _ = walk(
            steps,
            first,
            lambda step, source: count(source, step.geometry, step.keep_index),
            onto=lambda step, source, target: count(source, step.geometry, onto=target)[0],
        )
        return {
            number: to_host(found[number]) for number, step in enumerate(steps) if step.inverse_of is None
        }


def _voxels_per_frame(frames: FileVoxels) -> np.ndarray:
    if frames.batch_size == 1:
        return np.array([len(frames.coords)])
    return np.bincount(frames.coords[:, 0], minlength=frames.batch_size)


def _completed(config: Config, found: dict[int, np.ndarray], inputs: np.ndarray) -> np.ndarray:
    # Row `n` has step n - 1, whose output is level n unless it keeps or restores an earlier one.
    counts = np.zeros((len(inputs), 1 + len(config.chain.steps), 2), np.int64)
    counts[:, 0, 0] = inputs
    for number, step in enumerate(config.chain.steps):
        if step.inverse_of is None:
            counts[:, 1 + number] = found[number].T
        else:
            counts[:, 1 + number, 0] = counts[:, step.target, 0]
            counts[:, 1 + number, 1] = counts[:, 1 + step.inverse_of, 1]
    return counts
