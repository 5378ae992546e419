"""`frames` on a folder of raw scans, and with a transform."""

import pickle
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pytest

import voxtool
from tests.helpers.results import BOX, assert_same_result, cloud

POINTS, LABELS = zip(*(cloud(seed, 50) for seed in range(5)), strict=True)


@pytest.fixture(autouse=True)
def _scans(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("scans/deep").mkdir(parents=True)
    POINTS[0].tofile("scans/9.bin")
    np.save("scans/10.npy", np.stack(POINTS[1:4]))
    POINTS[4].tofile("scans/deep/0.bin")


def assert_points(frames, numbers):
    for frame, number in zip(frames, numbers, strict=True):
        np.testing.assert_array_equal(frame.points, POINTS[number], strict=True)


def test_a_folder_gives_its_files_frames_in_natural_order(monkeypatch):
    frames = voxtool.frames("scans", width=4)
    monkeypatch.chdir("/")
    assert_points(frames, range(5))
    assert_points(pickle.loads(pickle.dumps(frames))[::-2], [4, 2, 0])


def test_input_options_choose_the_scans_and_their_labels():
    for name, number in (("9", 0), ("deep/0", 4)):
        np.save(f"scans/{name}-labels.npy", LABELS[number])
    Path("scans/10.npy").unlink()
    frames = voxtool.frames("scans", labels="{stem}-labels.npy", width=4)
    assert [frame.labels.tolist() for frame in frames] == [LABELS[0].tolist(), LABELS[4].tolist()]
    assert_points(voxtool.frames("scans", include="deep/*.bin", width=4), [4])
    with pytest.raises(voxtool.OptionError, match="no input option colour"):
        voxtool.frames("scans", include="*.bin", colour=1)


def test_a_dataset_may_be_named_in_every_file():
    Path("drives").mkdir()
    for number in range(2):
        with h5py.File(f"drives/{number}.h5", "w") as file:
            file["front"], file["rear"] = POINTS[number], POINTS[number + 2]
    assert_points(voxtool.frames("drives::/rear"), [2, 3])


def test_text_of_several_frames_needs_its_batch_column():
    Path("text").mkdir()
    Path("text/a.csv").write_text("batch,x,y,z\n0,0.5,0,0\n1,1.5,0,0\n")
    with pytest.raises(voxtool.DataError, match=r"a.csv: It has 2 frames.\n.*batch_column"):
        voxtool.frames("text")[0]
    assert [frame.points[0, 0] for frame in voxtool.frames("text", batch_column="batch")] == [0.5, 1.5]


def test_a_folder_of_results_without_a_report_gives_results():
    Path("saved").mkdir()
    voxtool.save(whole := voxtool.voxelize(POINTS[:2], 0.25, BOX), "saved/a.h5")
    assert_same_result(voxtool.collate(voxtool.frames("saved")), whole)


@pytest.mark.parametrize(("path", "numbers"), [("scans", slice(5)), ("scans/10.npy", slice(1, 4))])
def test_a_transform_makes_the_items(path, numbers):
    frames = voxtool.frames(path, transform=partial(voxtool.voxelize, voxel_size=0.25, range=BOX), width=4)
    frames = pickle.loads(pickle.dumps(frames))
    assert_same_result(voxtool.collate(frames), voxtool.voxelize(POINTS[numbers], 0.25, BOX))
    assert_same_result(frames[1:][0], frames[1])


def test_a_transform_runs_at_every_read_and_its_errors_are_not_the_end():
    voxtool.save(voxtool.voxelize(POINTS, 0.25, BOX), "voxels.h5")
    seen = []
    frames = voxtool.frames("voxels.h5", transform=seen.append)
    assert (len(seen), frames[0], frames[0], len(seen)) == (0, None, None, 2)
    with pytest.raises(IndexError):
        list(voxtool.frames("voxels.h5", transform=lambda frame: frame.coords[999]))
    with pytest.raises(voxtool.OptionError, match="takes a function"):
        voxtool.frames("voxels.h5", transform="flip")
