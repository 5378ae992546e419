"""Radius, angle and height in NumPy. cylinder.cu takes the same steps.

Two libraries' `atan2` differ in the last bit, which can move a point to another cell. This one uses only
operations that IEEE 754 defines exactly, and is within two units in the last place.
"""

from math import pi

import numpy as np

_TAN_PI_8 = 0.41421356237309503
_TERMS = 21
_CHUNK = 1 << 14
"""Points per step: the temporaries stay in the cache."""


def _angle(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    across, up = abs(x), abs(y)
    low, high = np.minimum(across, up), np.maximum(across, up)
    far = low > _TAN_PI_8 * high  # Then measure from the diagonal, so that the series converges quickly.
    ratio = np.where(far, low - high, low) / np.where(far, low + high, high)
    ratio[high == 0] = 0
    square, series = ratio * ratio, np.zeros(len(x))
    for term in range(_TERMS - 1, 0, -1):
        np.subtract(1 / (2 * term + 1), series, out=series)
        series *= square
    angle = ratio - ratio * series + far * (pi / 4)
    angle = np.where(up > across, pi / 2 - angle, angle)
    return np.copysign(np.where(np.signbit(x), pi - angle, angle), y)


def cylindrical(points: np.ndarray) -> np.ndarray:
    """float64 `[N, 3]`: each point's radius, its angle from -pi to pi, and its z."""
    positions = np.empty((len(points), 3))
    with np.errstate(all="ignore"):
        for first in range(0, len(points), _CHUNK):
            x, y, z = points[first : first + _CHUNK, :3].T.astype(np.float64, order="C")
            positions[first : first + _CHUNK] = np.array([np.sqrt(x * x + y * y), _angle(x, y), z]).T
    return positions
