"""What the sweep's cases are made of, and the inputs that they share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from tests.helpers import scenes
from tests.helpers.scenes import Scene
from voxtool.backends.device import Device

Call = Callable[[], Any]
WAYMO = (0.1, 0.1, 0.15), (-75.2, -75.2, -2, 75.2, 75.2, 4)
KITTI = (0.05, 0.05, 0.1), (0, -40, -3, 70.4, 40, 1)


@dataclass
class Work:
    """voxtool's call, its peers' by name, and whether its answer agrees with the first peer's."""

    ours: Call
    peers: dict[str, Call] = field(default_factory=dict)
    agrees: Callable[[Any, Any], bool] | None = None


class Case(NamedTuple):
    """One cell. `prepare` makes the inputs, so only those of one cell are in memory."""

    name: str
    size: str
    prepare: Callable[[Device], Work]
    target: float = 1
    """In times the quickest peer's speed."""


def tensor(array: Any, device: Device) -> torch.Tensor:
    """A NumPy or CuPy array as a tensor on the device."""
    return torch.from_dlpack(array).to(device.name)


def same(ours: Any, theirs: Any, tolerance: float = 0) -> bool:
    """Whether two arrays of any library agree, to within a relative error in the 2-norm."""
    ours = torch.from_dlpack(ours.detach() if torch.is_tensor(ours) else ours)
    theirs = torch.as_tensor(theirs).detach().to(ours.device)
    if ours.shape != theirs.shape or not tolerance:
        return ours.shape == theirs.shape and bool((ours == theirs).all())
    return bool((ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm())


def _shuffled(scene: Scene) -> Scene:
    return scene[0].take(np.random.default_rng(0).permutation(len(scene[0])), axis=0), *scene[1:]


_scan = cache(scenes.lidar_points)
lidar = cache(lambda frames: _shuffled(scenes.lidar(frames)))
shell = cache(lambda side: _shuffled(scenes.shell(side)))


@cache
def surface(rows: int) -> Scene:
    """About so many shuffled voxels, in two frames."""
    frame, _, shape = shell(max(round((rows / 5.3) ** 0.5), 3))
    return _shuffled((np.concatenate([frame, frame + np.int32([1, 0, 0, 0])]), 2, shape))


@lru_cache(maxsize=2)
def points(count: int) -> np.ndarray:
    """float32 `[count, 4]`: LiDAR scans laid over each other, or an even sample of one."""
    scans = [_scan(0)]
    while sum(map(len, scans)) < count:
        scans.append(_scan(len(scans)))
    xyz = np.concatenate(scans)
    xyz = xyz[:: len(xyz) // count][:count]
    return np.column_stack([xyz, np.random.default_rng(0).random(count)]).astype(np.float32)
