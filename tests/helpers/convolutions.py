"""What the tests of the convolution share."""

from itertools import product

import numpy as np

from tests.helpers.reference import dtype_named
from voxtool.ops.conv.tiles import Card

TOLERANCES = {"float16": 1e-3, "bfloat16": 8e-3, "tf32": 1e-3, "float32": 1e-5, "float64": 1e-13}
CARDS = [
    Card(0, architecture, kibibytes << 10, 40)
    for architecture, kibibytes in [(75, 64), (86, 99), (80, 163), (89, 99), (90, 227), (100, 227), (120, 99)]
]
CHANNELS = (3, 16, 20, 32, 64, 70, 96, 128, 224, 256)


def dtype_of(precision):
    return dtype_named("float32" if precision == "tf32" else precision)


def relative_error(found, expected):
    assert found.shape == expected.shape
    return np.linalg.norm(found.astype(np.float64) - expected) / np.linalg.norm(expected)


def tiles_of(rule, card, precision):
    """Each tile that the rule chooses, after the channels that it is for."""
    for channels in [*zip(CHANNELS, CHANNELS, strict=True), *product(CHANNELS, CHANNELS)]:
        found = rule(card, precision, *channels)
        for tile in found.values() if isinstance(found, dict) else [found]:
            yield channels, tile
