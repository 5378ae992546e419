"""Damaged and strange files give a result or a clean error, and nothing else.

Seeded, and quick by default. For a long run: VOXTOOL_FUZZ_SECONDS=600 pytest tests/inputs/test_fuzz.py
"""

import os
import random
import re
import time
import warnings
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.helpers.input_files import WRITERS, random_points
from tests.helpers.making import hdf5, ragged
from tests.helpers.spellings import MESH, SPELLINGS
from voxtool.core.errors import VoxtoolError
from voxtool.core.warnings import collecting
from voxtool.inputs import ReadOptions, describe, open_volume, read_array, read_coordinates, read_rows

SECONDS = float(os.environ.get("VOXTOOL_FUZZ_SECONDS", 0))
PIECES = [
    *(bytes([byte]) for byte in b'\0\n\r\t ,;."#-x0e\xff'),
    *(b"%d" % number for number in (-1, 0, 1, 3, 2**31, 2**32, 2**63, 10**30)),
    *b"nan inf 1e999 1,5 batch rgb features list double O U _ () \xef\xbb\xbf \xd9\xa3 \xc2\xb2".split(),
]
OPTIONS = {
    "columns": [("x", "y"), ("0", "1", "2"), ("z", "x", "y", "batch"), ("1",), ("coords",)],
    "batch_column": ["x", "0", "batch", "id", "values"],
    "by_column": [True],
    "features": ["", "/x", "values", "/g", "3", "z,values"],
    "labels": ["x", "3", "values", "/g/x", "batch"],
    "frames": [(0, 1), (1, 3), (2, None)],
    "delimiter": [",", " ", ";"],
    "decimal": [",", "."],
    "header": [True, False],
    "width": [1, 3, 5],
    "dims": [1, 2, 4],
    "shape": [(9,), (9, 9), (9, 9, 9)],
}


def mutate(data, rng):
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(min(len(data), rng.choice([150, 9999])) + 1)
        words = [
            match.span() for match in re.finditer(rb"[\w.]+|[^\n]*\n" if at % 2 else rb"[^\n]*\n", data[:600])
        ]
        start, stop = (
            rng.choice(words) if words and rng.random() < 0.5 else (at, at + rng.choice([0, 1, 4, 9999]))
        )
        piece = rng.choice(
            [rng.choice(PIECES), rng.choice(PIECES), rng.randbytes(1), b"", data[start:stop] * 2]
        )
        data = data[:start] + piece + data[stop:]
    return data


def damaged_file(samples, rng):
    name, data = rng.choice(samples)
    Path(name).write_bytes(mutate(data, rng))
    return name


def strange_array(rng):
    shape = tuple(rng.choice([0, 1, 3, 3, 4, 4, 7]) for _ in range(rng.choice([0, 1, 1, 1, 2, 2, 2, 3, 4])))
    fields = [
        (name, rng.choice(["i2", "f4", "S2", "2f8"]))
        for name in rng.sample(["x", "y", "z", "batch", "rgb"], 4)
    ]
    dtype = np.dtype(
        rng.choice(["i4", "i4", ">i8", "u8", "f2", "f4", "f8", "?", "c8", "S3", "g", fields, fields])
    )
    if rng.random() < 0.15:
        return ragged([np.ones(rng.choice([3, 4]), "f4") for _ in range(3)])
    array = np.ones(shape, dtype)
    if dtype.kind == "f":
        array[...] = rng.choice([2, 0.5, np.nan, np.inf, -1, 6e4])
    return array


def strange_hdf5(_, rng):
    """A sound file with senseless contents. The HDF5 library's own parser is not ours to test."""
    names = [
        "coords",
        "points",
        "x",
        "y",
        "z",
        "X",
        "batch",
        "features",
        "values",
        "batch_ids",
        "g/x",
        "g/y",
        "g/data",
    ]
    contents = {name: strange_array(rng) for name in rng.sample(names, rng.choice([1, 2, 3, 6]))}
    if rng.random() < 0.3:
        contents |= dict.fromkeys("xyz", strange_array(rng))
    attributes = (
        "shape spatial_shape batch_size layout format MATLAB_class MATLAB_empty dtype voxel_size axes shift"
    )
    values = [
        3,
        -1,
        [9, 9, 9],
        [9, 9],
        [[1.5]],
        [],
        np.nan,
        "voxtool",
        "paddle",
        "bfloat16",
        b"9 9 9",
        h5py.Empty("f"),
    ]
    holders = ["", *contents]
    for name in rng.sample(attributes.split(), rng.choice([0, 1, 3])):
        contents[f"{rng.choice(holders)}@{name}"] = rng.choice(values)
    return hdf5(contents)


def scan(name, options):
    with open_volume(name, options) as volume:
        volume.checksum()


@pytest.fixture
def samples():
    names = [name for name in WRITERS if not name.endswith((".h5", ".las", ".laz"))]
    for name in names:
        WRITERS[name](Path(name), random_points(9))
    texts = [("in.csv", text if isinstance(text, bytes) else text.encode()) for text in SPELLINGS.values()]
    mesh = ("in.ply", MESH.format("binary_big_endian").encode() + b"\1" + bytes(100))
    return [mesh, *((name, Path(name).read_bytes()) for name in names)] * 4 + texts


@pytest.mark.parametrize(("make", "cases"), [(damaged_file, 1500), (strange_hdf5, 500)])
def test_only_results_or_clean_errors(samples, make, cases):
    readers = [read_coordinates, partial(read_coordinates, as_points=True)] * 2
    readers += [read_rows, describe, scan, lambda name, options: read_array(name)]
    deadline, results = time.monotonic() + SECONDS / 2, 0
    for seed in count():
        if seed >= cases and time.monotonic() > deadline:
            break
        rng = random.Random(seed)
        name = make(samples, rng)
        address = name + rng.choice(["", "", "", "", "::/*", "::/*/x"]) * (make is strange_hdf5)
        chosen = rng.sample(sorted(OPTIONS), rng.choice([0, 0, 1, 2, 3]))
        options = ReadOptions(**{key: rng.choice(OPTIONS[key]) for key in chosen})
        try:
            with warnings.catch_warnings(action="error"), collecting(), suppress(VoxtoolError):
                rng.choice(readers)(address, options)
                results += 1
        except Exception as error:
            error.add_note(f"seed {seed}, {address}, {options}, {Path(name).read_bytes()[:300]!r}")
            raise
    print(f"{seed:,} files, {results:,} results")
    assert seed / 20 < results < seed
