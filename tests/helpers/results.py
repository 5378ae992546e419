"""Comparing whole results, and seeded point clouds to make them from."""

from collections.abc import Mapping
from dataclasses import fields

import h5py
import numpy as np

from tests.helpers.reference import assert_same_bits

BOX = (-2, -2, -1, 2, 2, 1)


def cloud(seed, count=400, classes=4):
    """float32 `[count, 4]` points in clumps, some of them outside `BOX`, and a label for each."""
    rng = np.random.default_rng(seed)
    centres = rng.uniform((-2.3, -2.3, -1.1), (2.3, 2.3, 1.1), (count // 8 + 1, 3))
    xyz = centres[rng.integers(len(centres), size=count)] + rng.normal(0, 0.12, (count, 3))
    return np.float32(np.column_stack([xyz, rng.random(count)])), rng.integers(
        classes, size=count, dtype=np.uint16
    )


def assert_same_result(found, expected, ignoring=("attrs",)):
    """Field for field, and bit for bit."""
    assert type(found) is type(expected)
    for name in {item.name for item in fields(expected)} - set(ignoring):
        ours, theirs = getattr(found, name), getattr(expected, name)
        assert (ours is None) == (theirs is None), name
        if isinstance(theirs, Mapping):
            assert list(ours) == list(theirs), name
            for key, value in theirs.items():
                if name == "layers":
                    assert_same_result(ours[key], value, ignoring)
                else:
                    np.testing.assert_array_equal(ours[key], value, strict=True)
        elif isinstance(theirs, np.ndarray) and theirs.dtype.kind not in "SU":
            assert_same_bits(ours, theirs)
        else:
            assert np.array_equal(ours, theirs), name


def read_with_h5py(path):
    """Every dataset and attribute of a file, the checksums among them."""
    found = {}

    def note(name, item):
        found[name] = {key: np.asarray(value).tolist() for key, value in item.attrs.items()}
        if isinstance(item, h5py.Dataset):
            found[name]["/"] = item.dtype, item.shape, item.chunks, item[...].tobytes()

    with h5py.File(path) as file:
        note("/", file)
        file.visititems(note)
    return found
