"""Files of many frames, read whole, in part and one frame at a time."""

import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest

import voxtool
from tests.helpers.making import POINTS, VOXELS, hdf5, ragged, read, refusal, same, save_frames, text
from tests.helpers.running import succeed
from voxtool.inputs import ReadOptions, count_frames, describe, formats, read_rows
from voxtool.inputs.formats import hdf5_tree
from voxtool.inputs.interpret import window

LABELS = np.arange(70, dtype=np.int16) * 3 % 11
EVEN, UNEVEN = np.repeat(np.arange(7), 10), np.repeat(np.arange(7), [9, 0, 1, 4, 30, 7, 19])
FILLED = np.repeat(np.arange(7), [9, 2, 1, 4, 28, 7, 19])
MIXED = np.random.default_rng(0).permutation(FILLED)
RECORDS = np.rec.fromarrays([*POINTS.T, LABELS], names="x,y,z,i,label").view(np.ndarray)
RECORDS = RECORDS.astype(RECORDS.dtype.descr)
STACKED = POINTS.reshape(7, 10, 4)


def cut(values):
    return [values[frame == UNEVEN] for frame in range(7)]


def columns(prefix=""):
    return {prefix + name: RECORDS[name] for name in RECORDS.dtype.names}


def events(ids):
    return np.rec.fromarrays([ids, *columns().values()], names=["event", *columns()])


def groups(make):
    frames = (make(points, labels) for points, labels in zip(cut(POINTS), cut(LABELS), strict=True))
    return {
        f"scan_{5 * at}/{name}": array for at, frame in enumerate(frames) for name, array in frame.items()
    }


def saved(name, save, *arrays, **named):
    save(name, *arrays, **named)
    return name


BY_EVENT = {"batch_column": "event"}
KINDS = {
    "stacked": (lambda: hdf5({"data": STACKED, "label": LABELS.reshape(7, 10)}), {}, EVEN),
    "stacked, flat labels": (lambda: hdf5({"data": STACKED, "label": LABELS}), {}, EVEN),
    "stacked by column": (
        lambda: hdf5({"data": STACKED.swapaxes(1, 2), "label": LABELS.reshape(7, 1, 10)}),
        {"by_column": True},
        EVEN,
    ),
    "stacked records": (lambda: hdf5({"t": RECORDS.reshape(7, 10)}), {}, EVEN),
    "stacked, numbered labels": (
        lambda: saved("in.npy", np.save, np.c_[POINTS, LABELS].reshape(7, 10, 5)),
        {"labels": "4"},
        EVEN,
    ),
    "stacked in an archive": (
        lambda: saved("in.npz", np.savez_compressed, data=STACKED, label=LABELS),
        {},
        EVEN,
    ),
    "events": (lambda: hdf5({"hits": events(FILLED * 10 - 20)}), BY_EVENT, FILLED),
    "events out of order": (lambda: hdf5({"hits": events(6 - FILLED)}), BY_EVENT, 6 - FILLED),
    "interleaved events": (lambda: hdf5({"hits": events(MIXED.astype("S"))}), BY_EVENT, MIXED),
    "a dataset to a column": (lambda: hdf5(columns("g/") | {"g/batch": UNEVEN}), {}, UNEVEN),
    "a batch beside": (lambda: hdf5({"points": POINTS, "batch": UNEVEN, "label": LABELS}), {}, UNEVEN),
    "by column": (lambda: hdf5({"points": POINTS.T, "batch": MIXED, "label": LABELS[None]}), {}, MIXED),
    "a numbered batch": (
        lambda: hdf5({"points": np.c_[FILLED, POINTS], "label": LABELS}),
        {"batch_column": "0"},
        FILLED,
    ),
    "text": (
        lambda: text(
            "event,x,y,z,i,label\n" + "".join(",".join(map(str, row)) + "\n" for row in events(MIXED))
        ),
        BY_EVENT,
        MIXED,
    ),
    "flattened rows": (
        lambda: hdf5(
            {"points": ragged([part.ravel() for part in cut(POINTS)]), "label": ragged(cut(LABELS))}
        ),
        {},
        UNEVEN,
    ),
    "flattened rows, flat labels": (
        lambda: hdf5(
            {
                "points": ragged([part.ravel() for part in cut(POINTS[:, :3])]),
                "features": ragged(cut(POINTS[:, 3])),
                "label": LABELS,
            }
        ),
        {},
        UNEVEN,
    ),
    "variable-length records": (lambda: hdf5({"events": ragged(cut(RECORDS))}), {}, UNEVEN),
    "variable-length columns": (
        lambda: hdf5({k: ragged(cut(v)) for k, v in columns("g/").items()}),
        {"features": "i"},
        UNEVEN,
    ),
    "a batch in variable-length records": (
        lambda: hdf5({"e": ragged(cut(events(MIXED).view(np.ndarray).astype(events(MIXED).dtype.descr)))}),
        BY_EVENT,
        MIXED,
    ),
    "groups": (lambda: hdf5(groups(lambda p, k: {"points": p, "label": k})) + "::/*/points", {}, UNEVEN),
    "groups, by a pattern of labels": (
        lambda: hdf5(groups(lambda p, k: {"a/points": p, "b/k": k})) + "::/scan_*/a",
        {"labels": "/*/b/k"},
        UNEVEN,
    ),
    "groups by column": (
        lambda: hdf5(groups(lambda p, k: {"points": p.T, "points@layout": "columns", "label": k})) + "::/*",
        {},
        UNEVEN,
    ),
}


@pytest.fixture(autouse=True)
def _in_small_steps(monkeypatch):
    monkeypatch.setattr(window, "_STEP_ROWS", 16)
    monkeypatch.setattr(window, "_GAP_ROWS", 3)
    monkeypatch.setattr(window, "RAGGED_STEP", 2)


def check(found, batch, start, stop):
    wanted = (batch >= start) & (batch < stop)
    same(found.points, POINTS[wanted])
    same(found.labels, LABELS[wanted])
    same(found.batch, batch[wanted] - start)
    assert (found.batch_size, found.first_frame, found.labels.dtype.kind) == (stop - start, start, "i")


@pytest.mark.parametrize("kind", KINDS)
def test_any_range_of_frames_is_that_part_of_the_whole(kind):
    make, options, batch = KINDS[kind]
    address, options = make(), {"labels": "label"} | options
    check(whole := voxtool.read(address, **options), batch, 0, 7)
    assert count_frames(address, ReadOptions(**options), as_points=True) == 7
    for start, stop in ((0, 7), (0, 1), (1, 2), (1, 5), (6, 99)):
        check(found := voxtool.read(address, frames=f"{start}:{stop}", **options), batch, start, min(stop, 7))
        same(found.batch_ids, None if whole.batch_ids is None else whole.batch_ids[start:stop])
    frames = pickle.loads(pickle.dumps(voxtool.frames(address, **options)))
    assert len(frames) == 7
    for index in (3, 1, 6, 3):
        check(frame := frames[index], batch, index, index + 1)
        frame.points[...], frame.labels[...] = 0, 0  # as an augmentation would


@pytest.mark.parametrize("kind", ["stacked", "events", "a dataset to a column", "flattened rows", "groups"])
def test_one_frame_reads_only_its_own_values(kind, monkeypatch):
    make, options, batch = KINDS[kind]
    frames, sizes = voxtool.frames(make(), labels="label", **options), []
    frames[0]
    for name in ("read", "read_part"):
        original = getattr(hdf5_tree.Hdf5Dataset, name)

        def counting(*arguments, original=original):
            sizes.append(len(values := original(*arguments)))
            return values

        monkeypatch.setattr(hdf5_tree.Hdf5Dataset, name, counting)
    check(frames[5], batch, 5, 6)
    assert set(sizes) <= {1, 7} if kind not in ("stacked", "flattened rows") else set(sizes) == {1}


def test_a_batch_column_is_indexed_once_until_the_file_changes(monkeypatch):
    monkeypatch.setattr(formats, "_SETTLED_SECONDS", -1)
    scans, steps = [], window.Window.steps
    monkeypatch.setattr(window.Window, "steps", lambda plan: scans.append(1) or steps(plan))
    hdf5({"hits": events(FILLED)})
    for frame in range(7):
        assert len(read("in.h5", True, frames=(frame, frame + 1), **BY_EVENT).coords) == sum(frame == FILLED)
    assert len(scans) == 1
    hdf5({"hits": events(6 - FILLED), "more": 1})
    assert len(read("in.h5", True, frames=(0, 1), **BY_EVENT).coords) == 19


@pytest.mark.parametrize("stored", [VOXELS, VOXELS.T, VOXELS * 1.0])
def test_voxels_are_cut_by_their_first_column(stored):
    features = np.arange(24.0).reshape(6, 4)
    turned = features.T if len(stored) == 4 else features
    hdf5({"coords": stored, "features": turned, "@spatial_shape": [9, 9, 10], "@batch_size": 3})
    frames = voxtool.frames("in.h5")
    assert [(len(f.coords), f.batch_size, f.spatial_shape) for f in frames] == [
        (n, 1, (9, 9, 10)) for n in (2, 4, 0)
    ]
    same(frames[1].coords, VOXELS[2:] - [1, 0, 0, 0])
    same(frames[1].features, features[2:])


def test_groups_of_voxels_share_a_grid():
    hdf5({"f1/coords": VOXELS[:2, 1:], "f2/coords": VOXELS[2:, 1:]})
    found = voxtool.read("in.h5::/*")
    same(found.coords, VOXELS)
    assert (found.spatial_shape, found.batch_ids.tolist(), found.source) == (
        (8, 9, 10),
        [b"f1", b"f2"],
        "in.h5::/*",
    )
    hdf5({f"f{n}/coords": VOXELS[:, 1:] for n in (1, 2)} | {"f1@shape": [9, 9, 10], "f2@shape": [9, 9, 20]})
    assert "grid: (9, 9, 10) in /f1/coords, (9, 9, 20) in /f2" in refusal("in.h5::/*")


def test_matches_that_are_no_batch():
    hdf5({"a/points": POINTS, "b/points": POINTS[:, :3], "c/stack": STACKED})
    assert "columns: 4 in /a/points, 3 in /b/points" in refusal("in.h5::/*/points", True)
    assert "holds 7 frames" in refusal("in.h5::/*/stack", True)
    assert "Nothing in it matches /*/xyz" in refusal("in.h5::/*/xyz", True)
    same(read(hdf5({"a*": POINTS, "ab": -POINTS}) + "::/a*", True).coords, POINTS)


def test_a_small_frame_lies_the_way_the_others_do():
    hdf5({"1": POINTS[:5].T, "2": POINTS.T})
    same(voxtool.frames("in.h5::/*")[0].points, POINTS[:5])


def test_frames_that_are_not_there():
    hdf5({"data": STACKED})
    assert "It has 7 frames, so --frames 7: selects none" in refusal("in.h5", True, frames=(7, None))
    for wrong in ("3:3", "-1:", "a", "1:2:3", "", slice(0, 4, 2), 1.5):
        with pytest.raises(voxtool.OptionError, match="frames="):
            voxtool.read("in.h5", frames=wrong)
    for right in ("2:3", 2, slice(2, 3), range(2, 3), (2, 3)):
        same(voxtool.read("in.h5", frames=right).points, STACKED[2])
    frames = voxtool.frames("in.h5", frames="2:")
    assert [frame.first_frame for frame in frames[::-2]] == [6, 4, 2]
    with pytest.raises(IndexError, match="no frame 5 among the 5"):
        frames[5]
    frames.close()
    hdf5({"data": STACKED[:3]})
    with pytest.raises(voxtool.FileError, match="had 7 frames, and now has 3"):
        frames[0]


def test_a_file_without_frames_is_one():
    POINTS.tofile("in.bin")
    (frame,) = voxtool.frames("in.bin")
    same(frame.points, POINTS)
    assert voxtool.read("in.bin", frames=0).source_checksum == voxtool.read("in.bin").source_checksum


def test_a_frame_keeps_the_values_beside_it():
    beside = {"label": np.arange(7, dtype="u1")[:, None], "name": np.array(list("abcdefg"), "S")}
    hdf5(
        {
            "data": STACKED,
            "face": LABELS.reshape(7, 10),
            "classes": np.arange(40),
            "long": np.ones(7, "c16,c16"),
        }
        | beside
    )
    assert {name: value.tolist() for name, value in voxtool.frames("in.h5")[3].frame_values.items()} == {
        "label": [[3]],
        "name": [b"d"],
    }
    before = voxtool.read("in.h5")
    same(before.frame_values["label"], beside["label"])
    hdf5({"data": STACKED} | beside | {"label": beside["label"] + 1})
    assert voxtool.read("in.h5").source_checksum != before.source_checksum


@pytest.mark.skipif(np.dtype(np.longdouble).itemsize == 8, reason="needs a wider float than float64")
def test_a_value_that_no_result_can_hold_is_left_behind():
    assert not voxtool.read(hdf5({"data": STACKED, "time": np.ones(7, np.longdouble)})).frame_values


def test_a_result_hands_on_its_labels_and_frame_values():
    hdf5({"coords": VOXELS, "labels": LABELS[:6], "frame_values/town": [b"a", b"b"], "@format": "voxtool"})
    found = voxtool.read("in.h5", frames=1)
    same(found.labels, LABELS[2:6])
    assert found.frame_values["town"].tolist() == [b"b"]


def test_a_group_keeps_its_small_arrays_and_attributes():
    contents = groups(
        lambda p, k: {"points": p, "ring": k, "pose": np.eye(4) * len(p), "points@count": len(p)}
    )
    found = voxtool.read(
        hdf5(contents | {f"scan_{5 * at}@town": "Li\xe8ge" for at in range(7)}) + "::/*/points"
    )
    assert sorted(found.frame_values) == ["count", "pose", "town"]
    same(found.frame_values["pose"][:, 0, 0], np.bincount(UNEVEN))
    same(voxtool.frames("in.h5::/*/points")[3].frame_values["pose"], 4 * np.eye(4)[None])
    assert found.frame_values["town"][0].decode() == "Li\xe8ge"


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_workers_read_side_by_side(method):
    np.save("in.npy", STACKED)
    for frames in (voxtool.frames("in.npy"), voxtool.frames(hdf5({"data": STACKED}))):
        context, order = multiprocessing.get_context(method), list(range(7)) * 30
        with ThreadPoolExecutor(3) as threads:
            same([frame.points for frame in threads.map(frames.__getitem__, order)], STACKED[order])
        workers = [context.Process(target=save_frames, args=(frames, order, f"{n}.npy")) for n in range(2)]
        for step in ("start", "join"):
            for worker in workers:
                getattr(worker, step)()
        for index in range(2):
            same(np.load(f"{index}.npy"), STACKED[order])
            Path(f"{index}.npy").unlink()


@pytest.mark.parametrize("name", ["event_{}", "{:x}f"])
def test_a_crowd_of_groups_is_summarised(name, monkeypatch):
    with h5py.File("in.h5", "w") as file:
        file["settings/gain"] = [1, 2]
        for index in range(250):
            file[name.format(index * 0x1234567 + 16**9 if "x}" in name else index) + "/hits"] = POINTS
    opened, original = [], hdf5_tree.Hdf5Group._open
    monkeypatch.setattr(hdf5_tree.Hdf5Group, "_open", lambda *args: opened.append(1) or original(*args))
    found, pattern = describe("in.h5"), "/*/hits" if "x}" in name else "/event_*/hits"
    assert sorted(item.path for item in found.datasets) == [pattern, "/settings/gain"]
    assert found.reading.startswith("250 frames, the first as")
    assert f"'FILE::{pattern}'" in found.reading
    assert f"'FILE::{pattern}'" in refusal("in.h5", True)
    assert len(opened) < 100


def test_a_few_numbered_groups_suggest_their_pattern():
    assert "'FILE::/scan_*/points'" in refusal(hdf5({f"scan_{n}/points": POINTS for n in range(3)}), True)
    assert "*" not in refusal("in.h5", reader=read_rows)


def test_the_commands_take_frames_and_patterns():
    address = KINDS["groups"][0]()
    succeed("voxelize", address, "--voxel-size 1 --frames 3:5 -o part.h5 --device cpu")
    expected = voxtool.voxelize(POINTS[10:44], 1, batch=UNEVEN[10:44] - 3)
    same((found := voxtool.load("part.h5")).coords, expected.coords)
    assert found.batch_ids.tolist() == [b"scan_15", b"scan_20"]
    succeed("verify part.h5")
    assert "7 frames" in succeed("info", address)["contents"]["reading"]
