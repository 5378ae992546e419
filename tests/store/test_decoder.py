"""`load` without libhdf5, against `load` with it."""

from contextlib import suppress
from dataclasses import replace

import h5py
import numpy as np
import pytest

import voxtool
from tests.helpers.examples import NAMES, assert_same, example, flip, needs
from voxtool.store import datasets, decoder, results, stored


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.h5"


@pytest.fixture
def both(monkeypatch):
    """Loads a result with each reader alone, and checks that they agree."""

    def load(path):
        found = []
        for owner, name in ((stored, "open_result"), (decoder, "File")):
            with monkeypatch.context() as patch:
                patch.delattr(owner, name)
                found.append(voxtool.load(path))
        assert_same(*found)
        assert repr(found[0].attrs) == repr(found[1].attrs)
        return found[0]

    return load


@pytest.mark.parametrize("compress", ["none", "gzip", "zstd"])
@pytest.mark.parametrize("name", NAMES)
def test_every_result(path, both, name, compress):
    needs(compress)
    results.write_result(example(name), f"{path}::/a/b", compress=compress, sync=False)
    assert_same(both(f"{path}::/a/b"), example(name))


@pytest.mark.parametrize("compress", ["none", "gzip", "zstd"])
@pytest.mark.parametrize("dtype", [*"?bhiqBHIQefdFD", "S3", "S4", "U2"])
def test_every_type_in_many_chunks(path, both, monkeypatch, dtype, compress):
    needs(compress)
    monkeypatch.setattr(datasets, "CHUNK_BYTES", 256)
    rng = np.random.default_rng(0)
    # Each row of chunks has another number of bytes in use.
    values = rng.integers(2**63, size=(64, 7, 11)) >> np.arange(64)[:, None, None]
    with np.errstate(over="ignore"):
        result = replace(
            example("conv"), features=values.astype(dtype), coords=np.int32(values[:, 0, :4] == 1)
        )
    results.write_result(result, path, compress=compress, sync=False)
    np.testing.assert_array_equal(both(path).features, result.features, strict=True)


def test_attributes_of_every_type(path, both):
    attrs = {"z": "é\udce9", "a": "", "b": ["x", ""], "c": True, "d": (), "e": 2**63, "f": [[1.5], [2]]}
    voxtool.save(replace(example("conv"), attrs=attrs), path)
    assert both(path).attrs["f"] == ([1.5], [2])


def test_a_file_that_libhdf5_has_changed_is_left_to_it(path):
    voxtool.save(result := example("network-pairs"), path)
    with h5py.File(path, "r+") as file:
        file["layers/down"].attrs["note"] = np.float32(2)
        file["mine"] = [1]
    assert voxtool.load(path).layers["down"].attrs["note"] == 2
    np.testing.assert_array_equal(voxtool.load(path).coords, result.coords)


@pytest.mark.parametrize("compress", ["none", "gzip"])
def test_a_flipped_bit_anywhere_changes_no_value(path, compress):
    voxtool.save(result := example("voxelize"), path, compress=compress)
    expected = voxtool.load(path)
    data, loaded = path.read_bytes(), 0
    for at in (
        at for at in range(0, len(data), 3) if data[at] != 0xFF and any(data[max(at - 8, 0) : at + 8])
    ):
        flip(path, at)
        found = None
        with suppress(Exception), decoder.opened(path) as file:
            found = stored.ResultReader().read(file.root)
        if found:
            loaded += 1
            assert_same(replace(found, attrs={name: found.attrs[name] for name in expected.attrs}), result)
        flip(path, at)
    assert loaded
