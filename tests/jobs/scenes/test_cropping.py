"""`--range` on a large cloud holds and stores little more than what it keeps."""

import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest

import voxtool
from tests.helpers.chains import toml
from tests.helpers.examples import needs
from tests.helpers.running import refuse, succeed
from tests.helpers.terrain import CORNER, FORMATS, terrain, write_terrain
from voxtool.inputs import read_pieces
from voxtool.inputs.formats.forward import ForwardRows

BOX = [*(CORNER + 2).tolist(), *(CORNER + [12, 20.3, 4]).tolist()]  # noqa: RUF005
CROP = f"--voxel-size 0.5 --range {' '.join(map(str, BOX))}"
ARRAYS = ("coords", "features", "labels", "inverse", "counts", "point_voxels")


@pytest.mark.parametrize("name", FORMATS)
def test_it_equals_voxelizing_the_whole(name):
    write_terrain(name)
    assert len(list(read_pieces(name, as_points=True))) == 12
    np.save("labels.npy", np.arange(3000) % 7)
    summary = succeed("voxelize", name, CROP, "--labels labels.npy --max-points 1 -o out.h5")
    found = voxtool.load("out.h5")
    expected = voxtool.voxelize(
        voxtool.read(name, as_points=True, labels="labels.npy"), 0.5, BOX, max_points=1
    )
    for array in ARRAYS:
        np.testing.assert_array_equal(getattr(found, array), getattr(expected, array), array, strict=True)
    drops = {drop: getattr(expected, drop) for drop in ("not_finite", "out_of_range", "over_cap")}
    assert (summary["points"], summary["dropped"]) == (3000, drops)
    assert found.attrs["reduce"] == expected.attrs["reduce"]
    assert summary["reading"] == voxtool.read(name, as_points=True, labels="labels.npy").description
    succeed("verify out.h5")


@pytest.mark.parametrize("flags", ["", "--capacity 900", "--compress zstd"])
def test_networks_crop_too(backend, flags):
    needs(flags.rpartition(" ")[2])
    write_terrain("a.npy")
    Path("net.toml").write_text(toml([{"name": "a", "kernel": 2}], voxel_size=0.5, range=BOX))
    succeed(*f"network a.npy --config net.toml -o out.h5 --device {backend.name} {flags}".split())
    expected = voxtool.network(terrain(), config="net.toml")
    np.testing.assert_array_equal(voxtool.load("out.h5").input_inverse, expected.input_inverse)
    succeed("verify out.h5")


@pytest.mark.parametrize(
    "name", ["a.las", "a.laz", "a.parquet", "a.h5", "by_column.h5", "fortran.npy", "a.bin"]
)
def test_memory_and_the_file_follow_what_is_kept(monkeypatch, name):
    monkeypatch.setattr("voxtool.inputs.interpret.coordinates.PIECE_ROWS", 4096)
    monkeypatch.setattr("voxtool.inputs.formats.laz.STEP_POINTS", 4096)
    monkeypatch.setattr("voxtool.store.datasets.CHUNK_BYTES", 1 << 18)
    write_terrain(name)
    succeed("voxelize", name, CROP, "-o warm.h5")  # Imports are not counted.
    write_terrain(name, terrain(count := 600_000, side=2000))
    tracemalloc.start()
    try:
        summary = succeed("voxelize", name, CROP, "-o out.h5")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10 * count
    assert summary["bytes"] < count / 10
    with h5py.File("out.h5") as file:
        assert file["inverse"].shape == (count,)
        assert np.count_nonzero(file["inverse"][()] >= 0) == file["counts"][()].sum() > 0


def test_a_large_chunk_is_read_once(monkeypatch):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("points", data=terrain(), chunks=(3000, 5), compression="gzip")
    reads, read = [], h5py.Dataset.__getitem__
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda *given: reads.append(1) or read(*given))
    assert (len(list(read_pieces("a.h5", as_points=True))), len(reads)) == (12, 1)


def test_a_rerun_knows_its_own_output_and_no_other():
    write_terrain("a.npy")
    succeed("batch voxelize a.npy -o out", CROP)
    Path("out/report.jsonl").unlink()
    assert succeed("batch voxelize a.npy -o out", CROP)["up_to_date"] == 1
    Path("other").mkdir()
    np.save("other/a.npy", terrain(seed=1))
    assert "other data" in refuse("voxelize other/a.npy -o out/a.voxelize.h5", CROP)


def test_a_fault_is_reported_with_its_row_in_the_file():
    write_terrain("a.npy")
    np.save("labels.npy", (np.arange(3000) == 2345) / 2)
    assert "0.5 in row 2,345" in refuse("voxelize a.npy --labels labels.npy", CROP)


def test_a_decoder_starts_again_only_to_go_back():
    starts = []
    rows = ForwardRows(lambda: starts.append(1) or iter(np.split(np.arange(100), [7, 7, 8, 50])))
    for first, stop, expected in ((0, 9, 1), (0, 9, 1), (9, 60, 1), (99, 100, 1), (3, 5, 2)):
        assert (rows.read(range(first, stop)).tolist(), len(starts)) == (list(range(first, stop)), expected)
    with pytest.raises(voxtool.FileError, match="end after 100"):
        rows.read(range(99, 101))
