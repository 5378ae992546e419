"""Reading a file a few frames at a time costs what reading it whole does."""

import h5py
import numpy as np
import pytest

import voxtool
from voxtool.inputs import ReadOptions, api, formats, read_coordinates
from voxtool.inputs.formats.hdf5_tree import Hdf5Dataset
from voxtool.inputs.interpret import window

POINTS = np.random.default_rng(0).integers(1, 999, (40, 200, 3)) / 8


@pytest.fixture
def calls(monkeypatch):
    monkeypatch.setattr(formats, "_SETTLED_SECONDS", 0)

    def count(owner, name):
        seen, real = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: (seen.append(1), real(*given))[1])
        return seen

    return count


@pytest.mark.parametrize("suffix", ["csv", "npz"])
def test_parts_share_one_opening_until_a_file_changes(tmp_path, calls, suffix):
    path, labels, openings = tmp_path / f"many.{suffix}", tmp_path / "labels.npy", calls(api, "open_root")
    for version, (frames, label) in enumerate(
        [(POINTS[:3], 1), (POINTS[:4] + 1, 1), (POINTS[:4] + 1, 300)], 1
    ):
        if label == 1 and suffix == "npz":
            np.savez_compressed(path, points=frames)
        elif label == 1:
            rows = np.c_[np.repeat(np.arange(len(frames)), 200), frames.reshape(-1, 3)]
            np.savetxt(path, rows, "%g", ",", header="batch,x,y,z", comments="")
        np.save(labels, np.full(200 * len(frames), label, np.min_scalar_type(label)))
        for number, points in enumerate(frames):
            options = ReadOptions(frames=(number, number + 1), labels=str(labels))
            part = read_coordinates(path, options, as_points=True)
            assert (part.points.tolist(), set(part.labels.tolist())) == (points.tolist(), {label})
        assert len(openings) == version


@pytest.mark.parametrize("has_room", [True, False])
def test_interleaved_frames_are_read_in_one_pass(tmp_path, calls, monkeypatch, has_room):
    with h5py.File(tmp_path / "hits.h5", "w") as file:
        file["event"], file["points"] = np.tile(np.arange(40), 200), POINTS.transpose(1, 0, 2).reshape(-1, 3)
    monkeypatch.setattr(window, "available_host_bytes", lambda: has_room << 30)
    frames = voxtool.frames(tmp_path / "hits.h5", batch_column="event")
    frames[0]
    reads = calls(Hdf5Dataset, "_convert")
    assert [frame.points.tolist() for frame in frames] == POINTS.tolist()
    assert bool(reads) != has_room
