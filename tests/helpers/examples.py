"""A small result of every kind, layout and mode, and ways to compare and tamper with results."""

import json
from dataclasses import fields, replace
from functools import cache

import h5py
import numpy as np
import pytest

import voxtool
from tests.helpers.oracle import random_voxels
from voxtool.core.geometry import LAYOUTS

GRID = (6, 7, 8)
MODES = {
    "regular": {"kernel": 3, "stride": (2, 1, 2), "padding": 1},
    "submanifold": {"kernel": (3, 3, 5), "dilation": (2, 1, 1), "subm": True},
    "transposed": {"kernel": 2, "stride": 2, "transposed": True, "output_padding": 1},
}


def small_network(coords, layout="pairs"):
    first = voxtool.rulebook(coords, GRID, kernel=3, subm=True, layout=layout)
    down = voxtool.rulebook(coords, GRID, kernel=2, stride=2, layout=layout)
    layers = {"subm": first, "down": down, "down_inverse": down.inverse(), "again": first}
    return voxtool.Network(coords=coords, spatial_shape=GRID, batch_size=first.batch_size, layers=layers)


@cache
def _examples():
    rng = np.random.default_rng(0)
    coords = random_voxels(rng, 60, 2, GRID)
    features = rng.random((len(coords), 2), np.float32)
    points = rng.normal(0, 1, (80, 4)).astype(np.float32)
    points[0, 0] = np.nan
    found = {}
    for layout in LAYOUTS:
        for mode, options in MODES.items():
            book = found[f"{mode}-{layout}"] = voxtool.rulebook(coords, GRID, layout=layout, **options)
            found[f"{mode}-{layout}-inverse"] = book.inverse()
        found[f"empty-{layout}"] = voxtool.rulebook(coords[:0], kernel=3, layout=layout)
        found[f"network-{layout}"] = small_network(coords, layout)
    book = found["regular-pairs"]
    return found | {
        "paddle-int64": voxtool.rulebook(coords.astype(np.int64), GRID, kernel=2, layout="paddle"),
        "rulebook-with-all": replace(
            book,
            features=features,
            input_inverse=np.arange(-1, len(coords), dtype=np.int32),
            batch_ids=np.array([b"left", b"right"]),
            attrs={"shift": (1, -2, 3), "feature_names": ("a", "é")},
        ),
        "coalesce": voxtool.coalesce(coords[:, :2], features.astype(np.complex64)),
        "coalesce-bare": voxtool.coalesce(coords[:, :1]),
        "voxelize": voxtool.voxelize(points, 1, (-2, -2, -2, 2, 2, 2), max_points=2),
        "nonzero": voxtool.nonzero(points > 0, values=True),
        "nonzero-padded": voxtool.nonzero(np.eye(3), values=True, count=5),
        "nonzero-rank-0": voxtool.nonzero(np.float16(2), values=True),
        "triu": voxtool.triu_indices(9, 7, -2, start=3),
        "conv": voxtool.conv(features, np.ones((27, 2, 3), np.float32), book),
    }


NAMES = [
    *(f"{mode}-{layout}{end}" for mode in MODES for layout in LAYOUTS for end in ("", "-inverse")),
    *(f"{kind}-{layout}" for kind in ("empty", "network") for layout in LAYOUTS),
    *("paddle-int64", "rulebook-with-all", "coalesce", "coalesce-bare", "voxelize"),
    *("nonzero", "nonzero-padded", "nonzero-rank-0", "triu", "conv"),
]


def example(name):
    return _examples()[name]


def needs(compression):
    """Skip where files with this compression cannot be both written and read."""
    if compression == "zstd":
        pytest.importorskip("zstandard")
        pytest.importorskip("hdf5plugin")


def assert_same(found, expected):
    assert type(found) is type(expected)
    assert {name: found.attrs[name] for name in expected.attrs} == expected.attrs
    for name in {item.name for item in fields(expected)} - {"attrs"}:
        value, wanted = getattr(found, name), getattr(expected, name)
        if name == "layers":
            assert list(value) == list(wanted)
            for layer in wanted:
                assert_same(value[layer], wanted[layer])
        elif isinstance(wanted, np.ndarray):
            assert (value.dtype, value.shape) == (wanted.dtype, wanted.shape), name
            assert value.tobytes() == wanted.tobytes(), name
        else:
            assert value == wanted, name


def stored_bytes(path):
    """For each dataset of a root result that has any, the file offsets of its stored bytes."""
    with h5py.File(path) as file:
        spans = {}
        for name in json.loads(file.attrs["checksums"]):
            stored = file[name].id
            if file[name].chunks:
                chunk = stored.get_chunk_info(0)
                spans[name] = range(chunk.byte_offset, chunk.byte_offset + chunk.size)
            elif file[name].size:
                spans[name] = range(stored.get_offset(), stored.get_offset() + stored.get_storage_size())
        return spans


def flip(path, offset, bits=1):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ bits]))
