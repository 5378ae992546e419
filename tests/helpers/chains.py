"""Random networks, and their rulebooks by the oracle."""

import json
from types import SimpleNamespace

import numpy as np

from tests.helpers.oracle import brute_force_rulebook

SEARCHED_LAYERS = [
    {"name": "even", "mode": "submanifold", "kernel": 2},
    {"name": "down", "mode": "parent", "kernel": 3, "stride": 2},
    {"name": "cross", "mode": "submanifold", "kernel": 3, "cross": True},
    {"name": "up", "mode": "transposed", "kernel": 3, "stride": 2, "padding": 1, "onto": "input"},
    {"name": "pool", "mode": "parent", "kernel": 2, "stride": 2},
    {"name": "spread", "kernel": 3, "stride": 2, "padding": 1, "cross": True, "from": "input"},
    {"name": "across", "mode": "submanifold", "kernel": 3, "onto": "pool"},
    {"inverse_of": "across"},
]


def toml(layers, **grid):
    tables = [("[grid]", grid), *(("[[layers]]", layer) for layer in layers)]
    return "".join(
        f"{head}\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())
        for head, table in tables
    )


def random_layers(rng, dims, count=5):
    """Layers of every mode, with branches. No grid can vanish, because padding makes up for the kernel."""
    layers = []
    for number in range(count):
        mode = str(rng.choice(["submanifold", "regular", "regular", "transposed"]))
        kernel = rng.choice([1, 3] if mode == "submanifold" else [1, 2, 3], dims)
        layer = {"name": f"l{number}", "mode": mode, "kernel": kernel.tolist(), "channels": [2, number + 1]}
        if mode != "submanifold":
            padding = kernel // 2 if mode == "regular" else (kernel - 1) // 2
            layer |= {"stride": rng.integers(1, 3, dims).tolist(), "padding": padding.tolist()}
        if rng.random() < 0.3 or mode == "transposed":
            layer["from"] = "input"
        layers.append(layer)
        if rng.random() < 0.3:
            layers.append({"inverse_of": layer["name"], "channels": 3})
    return layers


def expected_layers(layers, coords, shape):
    """The oracle's answer for each layer, by name."""
    books, shapes, rows = {}, {}, (coords, shape)
    for layer in layers:
        if "from" in layer:
            rows = (coords, shape)
        if other := layer.get("inverse_of"):
            name, book = f"{other}_inverse", books[other]
            swapped = {"coords": book.out_indices, "out_indices": book.coords, "out_shape": shapes[other]}
            books[name] = SimpleNamespace(
                **vars(book) | swapped | {"rulebook": np.array(book.rulebook[::-1])}
            )
        else:
            name, mode = layer["name"], layer["mode"]
            options = {key: layer[key] for key in ("kernel", "stride", "padding") if key in layer}
            modes = {"subm": mode == "submanifold", "transposed": mode == "transposed"}
            books[name], shapes[name] = brute_force_rulebook(*rows, **options, **modes), rows[1]
        rows = books[name].out_indices, books[name].out_shape
    return books
