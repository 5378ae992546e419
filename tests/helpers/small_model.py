"""A small model file, made without torch, with sparse and dense outputs."""

import json
from dataclasses import replace

import numpy as np

import voxtool
from voxtool.core.geometry import Geometry
from voxtool.networks.chain import StepList
from voxtool.networks.model import (
    AcrossChannels,
    Concatenation,
    Convolution,
    Densifying,
    Elementwise,
    Model,
    Value,
)
from voxtool.networks.model.encoding import encode

GRID = {"dims": 3, "voxel_size": [1, 1, 1], "range": [0, 0, 0, 16, 16, 16], "max_points": 3}


def save_small_model(
    path, grid=GRID, names=("scores", "map"), layer=None, width=8, rows=100, groups=(1, 1), searched=False
):
    """It takes 4 columns. `layer` renames the strided layer, and `rows` is a usual frame's voxels.

    `groups` are those of the strided layer and of its inverse. With `searched`, those two are a parent layer
    and a transposed layer onto the input.
    """
    rng, steps = np.random.default_rng(0), StepList()
    fine = steps.forward("fine", 0, Geometry.create(3, 3, subm=True))
    down = steps.forward("down", 0, Geometry.create(3, 3, 2, 1, parents=searched))
    level, back = steps[down].target, Geometry.create(3, 3, 2, 1, transposed=True)
    up = steps.forward("up", level, back, onto=0) if searched else steps.inverse("up", down)
    places = [(0, (4,)), (0, (width,)), (level, (width,)), (0, (width,)), (0, (2 * width,))]
    places += [(0, (2 * width,)), (0, (5,)), (None, (1, width, 8, 8, 8))]
    x = Value(0, "float32", 4, 0, (4,))
    half, a, coarse, b, joined, normal, scores, dense = (
        Value(number, "float16", 2, *place) for number, place in enumerate(places, 1)
    )

    def weight(*shape):
        return (rng.normal(size=shape) / np.sqrt(np.prod(shape[:2]))).astype("f2")

    operations = [
        Elementwise(half, "copy", (x,)),
        Convolution(a, half, weight(27, 4, width), "float16", fine, rng.normal(size=width), relu=True),
        Convolution(coarse, a, weight(27, width // groups[0], width), "float16", down),
        Convolution(b, coarse, weight(27, width // groups[1], width), "float16", up),
        Concatenation(joined, (a, b)),
        AcrossChannels(normal, joined, "layer_norm", 1e-5, *rng.normal(size=(2, 2 * width))),
        Convolution(scores, normal, weight(1, 2 * width, 5), "float16"),
        Densifying(dense, coarse, (0, 4, 1, 2, 3)),
    ]
    outputs = [scores, dense][: len(names)]
    model = Model(x, (1, 16, 16, 16), steps.finished(), operations[: 6 + len(names)], outputs)
    stored = encode(model, grid, names, {0: rows, level: rows})
    if layer:
        stored = _renamed(stored, layer)
    voxtool.save(stored, path)
    return path


def _renamed(stored, name):
    old, new = json.loads(stored.operations[2])["layer"], json.dumps(name, ensure_ascii=False)[1:-1]
    texts = {key: getattr(stored, key).tolist() for key in ("network", "operations")}
    return replace(
        stored, **{key: np.array([each.replace(old, new) for each in texts[key]]) for key in texts}
    )
