"""Whatever is read from a result is checked: by `load`, by `frames`, and where the result is an input."""

import shutil
from dataclasses import replace

import h5py
import numpy as np
import pytest

import voxtool
from tests.helpers.examples import NAMES, example
from tests.helpers.results import BOX, assert_same_result
from tests.helpers.running import ROOT
from voxtool.core.geometry import LAYOUTS
from voxtool.store import schema
from voxtool.store.encoder.messages import datatype
from voxtool.store.verify import verify

POINTS = np.random.default_rng(0).uniform(-1, 1, (12, 1500, 4)).astype(np.float32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.h5"


def book(points, layout="pairs"):
    return voxtool.rulebook(voxtool.voxelize(points, 0.125, BOX), kernel=(1, 1, 3), subm=True, layout=layout)


def add_one(path, name, share):
    """Through HDF5, so that a compressed chunk's own checksum is right."""
    with h5py.File(path, "r+") as file:
        at = np.unravel_index(int(file[name].size * share), file[name].shape)
        file[name][at] += 1


@pytest.mark.parametrize("compress", ["none", "gzip"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_frame_is_right_or_refused_and_far_frames_are_not_read(path, layout, compress):
    whole, alone = book(POINTS, layout), [book(points, layout) for points in POINTS]
    refused = {}
    for name, array in vars(whole).items():
        if isinstance(array, np.ndarray) and array.size > schema.SMALL and name != "point_batch":
            voxtool.save(whole, path, compress=compress, force=True)
            add_one(path, name := name.removeprefix("input_"), 0.84)
            refused[name] = 0
            for number, expected in enumerate(alone):
                try:
                    assert_same_result(voxtool.frames(path)[number], expected)
                except voxtool.FileError as error:
                    refused[name] += "does not match its checksum" in str(error)
    assert 1 <= refused["features"] <= 2
    assert all(refused[name] for name in refused.keys() & {"inverse", "rulebook", "pair", "pair_bwd"})


def test_frames_of_a_file_that_libhdf5_has_rewritten(path):
    voxtool.save(whole := book(POINTS), path)
    with h5py.File(path, "r+") as file:
        values = file.pop("rulebook")[:]
        file.create_dataset("rulebook", data=values, chunks=(2, 500), compression="lzf")
    assert_same_result(voxtool.collate(voxtool.frames(path)), whole)


def test_damage_that_misleads_the_search_for_a_frames_pairs_is_noticed(path):
    voxtool.save(whole := book(POINTS), path)
    start, stop = whole.offsets[1:3]
    with h5py.File(path, "r+") as file:
        file["rulebook"][0, (start + stop) // 2] = 0  # The search looks here first.
    with pytest.raises(voxtool.FileError, match="/rulebook does not match its checksum"):
        voxtool.frames(path)[1]


def test_a_file_of_version_0_1_is_checked_whole(path, monkeypatch):
    monkeypatch.setattr(schema, "SMALL", 30)
    shutil.copy(ROOT / "tests/fixtures/v1-batch/voxels/drive.frame000000.voxelize.h5", path)
    assert_same_result(voxtool.collate(voxtool.frames(path)), voxtool.load(path))
    add_one(path, "features", 0.9)
    for read in (lambda: voxtool.frames(path)[0], lambda: voxtool.read(path, frames=0)):
        with pytest.raises(voxtool.FileError, match="/features does not match its checksum"):
            read()


@pytest.mark.parametrize("compress", ["none", "gzip"])
def test_a_result_is_checked_as_an_input(path, compress):
    voxtool.save(voxtool.voxelize(POINTS, 0.125, BOX), path, compress=compress)
    add_one(path, "features", 0.99)
    expected = voxtool.voxelize(POINTS[5], 0.125, BOX)
    np.testing.assert_array_equal(voxtool.read(path, frames=5).features, expected.features)
    for frames in (None, 11):
        with pytest.raises(voxtool.FileError, match="/features does not match its checksum"):
            voxtool.read(path, frames=frames)
    with h5py.File(path, "r+") as file:
        del file.attrs["checksums"]
    assert voxtool.read(path).batch_size == 12


@pytest.mark.parametrize("name", [name for name in NAMES if name.endswith(("pairs", "voxelize", "triu"))])
def test_any_changed_attribute_fails_and_an_added_one_does_not(path, name):
    voxtool.save(example(name), path)
    with h5py.File(path, "r+") as file:
        holders = ["/", *(f"layers/{layer}" for layer in file.attrs.get("layers", ())[:1]), *file]
        found = [(holder, *item) for holder in holders for item in file[holder].attrs.items()]
        file.attrs["note"] = "mine"
    assert verify(path).ok
    for holder, attribute, value in found:
        if attribute in ("format", "format_version", "kind", "layers"):
            continue
        shutil.copy(path, changed := path.with_name("changed.h5"))
        with h5py.File(changed, "r+") as file:
            file[holder].attrs[attribute] = f"{value}x" if isinstance(value, str) else value + 1
        with pytest.raises(voxtool.FileError, match="damaged or was edited"):
            voxtool.load(changed)
        assert not verify(changed).ok


@pytest.mark.parametrize("read", [voxtool.read, voxtool.frames])
def test_a_changed_grid_is_refused_by_every_reader(path, read):
    voxtool.save(voxtool.voxelize(POINTS[:2, :9], 0.125, BOX), path)
    with h5py.File(path, "r+") as file:
        file["coords"].attrs["batch_size"] = 3
    with pytest.raises(voxtool.FileError, match="/coords has an attribute, batch_size, that does not match"):
        read(path)


def test_attributes_of_every_type_meet_their_checksums(path):
    attrs = {"a": [1, 2.5], "b": np.float32(0.1), "c": True, "d": (), "e": ["é", "\udce9"], "f": np.nan}
    attrs |= {
        "g": np.uint8([[1], [2]]),
        "h": 2**63,
        "i": np.str_("x"),
        "j": np.longdouble(0.5),
        "k": (True, 2),
    }
    voxtool.save(replace(example("conv"), attrs=attrs), path)
    assert voxtool.load(path).attrs.keys() >= attrs.keys()


def test_a_type_that_has_lost_its_sign_is_refused(path):
    voxtool.save(voxtool.voxelize(POINTS[0, :9] * 9, 0.125, BOX), path)
    path.write_bytes(path.read_bytes().replace(datatype(np.dtype("i4")), datatype(np.dtype("u4"))))
    with pytest.raises(voxtool.FileError, match="has a type that does not match its checksum"):
        voxtool.load(path)


def test_an_array_whose_address_is_damaged(path):
    voxtool.save(book(POINTS), path)
    with h5py.File(path) as file:
        start, size = file["features"].id.get_offset(), file["features"].nbytes
    old, new = (np.uint64([at, size]).tobytes() for at in (start, path.stat().st_size - 64))
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(voxtool.FileError):
        voxtool.frames(path)[0]
