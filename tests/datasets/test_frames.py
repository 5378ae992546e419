"""`collate` and `frames`, against the results of single frames and of the whole batch."""

import multiprocessing
import pickle
from dataclasses import replace
from operator import itemgetter

import h5py
import numpy as np
import pytest

import voxtool
from tests.helpers.oracle import random_voxels
from tests.helpers.results import BOX, assert_same_result, cloud
from tests.helpers.running import ROOT
from voxtool.core.geometry import LAYOUTS
from voxtool.core.results import DROPS
from voxtool.datasets.slicing import ChunkedValues
from voxtool.store import schema
from voxtool.store.verify import verify

POINTS, LABELS = zip(*(cloud(seed, count) for seed, count in enumerate((300, 0, 120, 200))), strict=True)
CAPPED = {"range": BOX, "max_points": 3, "max_voxels": 70, "padded": True}
LAYERS = """
[grid]
voxel_size = 0.25
range = [-2, -2, -1, 2, 2, 1]
max_points = 2
[[layers]]
name = "a"
mode = "submanifold"
kernel = 3
[[layers]]
name = "same"
mode = "submanifold"
kernel = 3
[[layers]]
name = "down"
kernel = 3
stride = 2
padding = 1
[[layers]]
inverse_of = "down"
[[layers]]
name = "up"
mode = "transposed"
kernel = 2
stride = 2
"""


@pytest.fixture
def network(tmp_path):
    (tmp_path / "net.toml").write_text(LAYERS)
    return lambda points, labels, layout: voxtool.network(
        points, config=tmp_path / "net.toml", labels=labels, layout=layout
    )


@pytest.fixture
def in_parts(monkeypatch):
    """Even small arrays stay in the file."""
    monkeypatch.setattr(schema, "SMALL", 30)


def saved(result, path, compress="none"):
    voxtool.save(result, path, compress=compress, force=True)
    assert verify(path).problems == ()
    return voxtool.frames(path)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"axes": "xyz", "max_voxels": 30},
        {"shape": 99},
        CAPPED,
        {"cylindrical": True},
        {"range": BOX, "clamp": True},
    ],
    ids=str,
)
def test_collated_voxels_are_those_of_the_batch(backend, options):
    points = [
        backend.put(each + np.float32(0 if "range" in options else number))
        for number, each in enumerate(POINTS)
    ]
    labels = list(map(backend.put, LABELS))
    frames = [
        voxtool.voxelize(each, 0.3 if "range" not in options else 0.25, labels=names, **options)
        for each, names in zip(points, labels, strict=True)
    ]
    whole = backend.get(voxtool.voxelize(points, frames[0].voxel_size, labels=labels, **options))
    assert_same_result(backend.get(voxtool.collate(frames)), whole, ignoring=())
    if "max_voxels" not in options:
        halves = [voxtool.collate(frames[:3]), frames[3]]
        assert_same_result(backend.get(voxtool.collate(halves)), whole, ignoring=())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_collated_networks_are_those_of_the_batch(network, layout):
    joined = voxtool.collate(map(network, POINTS, LABELS, [layout] * 4))
    assert_same_result(joined, network(POINTS, LABELS, layout), ignoring=())
    assert joined.layers["a"] is joined.layers["same"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("subm", [False, True])
def test_rulebooks_are_collated_on_the_first_frames_device(backend, layout, subm):
    def book(points):
        voxels = voxtool.voxelize(points, 0.25, BOX, max_points=2)
        return voxtool.rulebook(voxels, kernel=3, stride=2 - subm, subm=subm, layout=layout)

    frames = [book(backend.put(each) if number != 2 else each) for number, each in enumerate(POINTS)]
    assert_same_result(backend.get(voxtool.collate(frames)), whole := book(POINTS), ignoring=())
    assert_same_result(voxtool.collate([backend.get(frames[0]), *frames[1:]]), whole, ignoring=())
    inverse = backend.get(voxtool.collate([frame.inverse() for frame in frames]))
    assert_same_result(inverse, voxtool.collate([book(each).inverse() for each in POINTS]), ignoring=())


def test_submanifold_rulebooks_move_with_their_voxels(backend):
    def book(points):
        return voxtool.rulebook(voxtool.voxelize(points, 0.3), kernel=3, subm=True, layout="table")

    points = [backend.put(each + np.float32(number)) for number, each in enumerate(POINTS)]
    assert_same_result(
        backend.get(voxtool.collate(map(book, points))), backend.get(book(points)), ignoring=()
    )


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (
            {"voxel_size": 0.5},
            r"voxel_size: \(0.25, 0.25, 0.25\) in frame 0, and \(0.5, 0.5, 0.5\) in frame 1",
        ),
        (
            {"range": (-2, -2, 0, 2, 2, 2)},
            r"origin: \(-2.0, -2.0, -1.0\) in frame 0, and \(-2.0, -2.0, 0.0\)",
        ),
        ({"shape": (9, 16, 16)}, "8 x 16 x 16 in frame 0, and 9 x 16 x 16 in frame 1"),
        ({"cylindrical": True}, "cylindrical"),
        ({"reduce": "sum"}, "reduce: mean in frame 0, and sum in frame 1"),
        ({"labels": LABELS[0]}, "labels: none in frame 0, and rows"),
        (
            {"features": LABELS[0]},
            r"features: rows of shape \(4,\) in frame 0, and rows of shape \(5,\)",
        ),
    ],
)
def test_frames_that_differ_are_refused(other, message):
    options = {"points": POINTS[0], "voxel_size": 0.25, "range": BOX}
    with pytest.raises(voxtool.DataError, match=message):
        voxtool.collate([voxtool.voxelize(**options), voxtool.voxelize(**options | other)])


def test_what_cannot_be_joined_is_refused():
    voxels = [voxtool.voxelize(POINTS[0] + np.float32(move), 0.25) for move in (0, 1)]
    strided = [voxtool.rulebook(each, kernel=3, stride=2, padding=1) for each in voxels]
    other_kernel = [voxtool.rulebook(voxels[0], kernel=size, subm=True) for size in (3, 5)]
    far = [voxtool.voxelize(POINTS[0] + np.float32(move), 0.25, shape=30) for move in (0, 9)]
    for frames, message in (
        (strided, "origin.*\n.*collate the voxels"),
        (other_kernel, r"kernel: \(3, 3, 3\) in frame 0"),
        (far, "together need a grid of"),
        ([voxels[0], strided[0]], "voxelize in frame 0, and rulebook in frame 1"),
        ([POINTS[0]], "Frame 0 is a ndarray"),
        ([], "one or more"),
    ):
        with pytest.raises(voxtool.DataError, match=message):
            voxtool.collate(frames)


@pytest.mark.usefixtures("in_parts")
@pytest.mark.parametrize("compress", ["none", "gzip"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_stored_networks_frames_are_those_built_alone(network, layout, compress, tmp_path):
    frames = saved(whole := network(POINTS, LABELS, layout), tmp_path / "batch.h5", compress)
    assert len(frames) == 4
    for frame, points, labels in zip(frames, POINTS, LABELS, strict=True):
        alone = network(points, labels, layout)
        assert_same_result(frame, alone)
        assert [frame.attrs[name] for name in DROPS] == [alone.attrs[name] for name in DROPS]
    assert_same_result(voxtool.collate(frames), whole)


@pytest.mark.usefixtures("in_parts")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_frames_whose_rows_are_mixed(layout, tmp_path):
    coords = random_voxels(np.random.default_rng(0), 300, 3, (6, 7, 8))
    for options in ({"kernel": 3, "subm": True}, {"kernel": 2, "stride": 2}):
        book = voxtool.rulebook(coords, 8, batch_size=4, layout=layout, **options)
        forward, inverse = saved(book, tmp_path / "book.h5"), saved(book.inverse(), tmp_path / "inverse.h5")
        for number in range(4):
            rows = coords[coords[:, 0] == number] * np.int32([0, 1, 1, 1])
            alone = voxtool.rulebook(rows, 8, batch_size=1, layout=layout, **options)
            assert_same_result(forward[number], alone)
            assert_same_result(inverse[number], alone.inverse())


@pytest.mark.usefixtures("in_parts")
@pytest.mark.parametrize("is_mixed", [False, True])
def test_many_frames_have_an_index_and_keep_their_values(is_mixed, tmp_path):
    (points, labels), batch = cloud(0, 2000), np.random.default_rng(0).integers(70, size=2000)
    batch = batch if is_mixed else np.sort(batch)
    whole = voxtool.voxelize(points, 0.5, BOX, batch=batch, batch_size=72, labels=labels, max_points=1)
    values = {"class": np.arange(72)[:, None] % 5, "name": np.arange(100, 172).astype("U3")}
    frames = saved(replace(whole, frame_values=values, batch_ids=np.arange(72) * 10), tmp_path / "many.h5")
    with h5py.File(tmp_path / "many.h5") as file:
        assert list(file["frame_starts"]) == ["coords"] + ["points"] * (not is_mixed)
    for number in (0, 33, 69, 71):
        alone = voxtool.voxelize(
            points[batch == number], 0.5, BOX, labels=labels[batch == number], max_points=1
        )
        kept = {"class": np.array([[number % 5]]), "name": values["name"][number : number + 1]}
        assert_same_result(
            frames[number], replace(alone, frame_values=kept, batch_ids=np.array([number * 10]))
        )
    assert voxtool.collate(frames[3:9:2]).frame_values["class"].tolist() == [[3], [0], [2]]
    assert frames[-1].batch_ids.tolist() == [710]
    with pytest.raises(IndexError, match="no frame 72 among 72"):
        frames[72]


def test_a_compressed_file_of_many_small_frames_has_small_chunks(tmp_path):
    points = np.random.default_rng(0).random((600, 32, 4), np.float32)
    frames = saved(voxtool.voxelize(points, 0.125, BOX), tmp_path / "many.h5", "gzip")
    assert_same_result(frames[333], voxtool.voxelize(points[333], 0.125, BOX))
    with h5py.File(tmp_path / "many.h5") as file:
        assert file["features"].chunks[0] * 16 <= 2**16 < file["features"].nbytes


def test_a_count_of_dropped_points_that_is_not_recorded_is_marked(tmp_path):
    points = np.float32([[[np.nan, 0, 0], [0, 0, 0]], [[9, 0, 0], [0, 0, 0]], [[0, 0, 0], [0, 0, 0]]])
    frames = saved(voxtool.voxelize(points, 1, BOX), tmp_path / "drops.h5")
    assert [(frame.not_finite, frame.out_of_range, frame.over_cap) for frame in frames] == [
        (-1, -1, 0)
    ] * 2 + [(0, 0, 0)]
    assert saved(voxtool.collate(frames), tmp_path / "again.h5")[1].inverse.tolist() == [-1, 0]


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_frames_work_in_other_processes(method, tmp_path):
    frames = saved(voxtool.voxelize(POINTS, 0.25, BOX), tmp_path / "batch.h5")
    expected = frames[2]
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert_same_result(pool.apply(itemgetter(2), [pickle.loads(pickle.dumps(frames))]), expected)


def test_a_file_that_is_replaced_is_not_read_with_the_old_index(tmp_path):
    frames = saved(voxtool.voxelize(POINTS, 0.25, BOX), tmp_path / "batch.h5")
    saved(voxtool.voxelize(POINTS[::-1], 0.5, BOX), tmp_path / "batch.h5")
    with pytest.raises(voxtool.FileError, match=r"batch\.h5: It has changed"):
        frames[0]


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    "options", [{}, {"clamp": True}, {"cylindrical": True, "clamp": True, "axes": "xyz"}], ids=str
)
def test_verify_checks_the_arrays_of_points(options, tmp_path):
    voxels = voxtool.voxelize(POINTS, 0.25, labels=LABELS, **CAPPED | options)
    saved(voxels, tmp_path / "right.h5")
    saved(voxtool.rulebook(voxels, kernel=3, shift=True), tmp_path / "right.h5")
    lone, inner = int(voxels.counts.argmin()), int(np.argmax((voxels.coords[:, 1:] % 7 > 0).all(axis=1)))
    kept = int(np.argmax(voxels.inverse >= 0))
    for change, problem in (
        ({"labels": voxels.labels[1:]}, "labels has shape"),
        ({"labels": voxels.labels * 0.5}, "labels is float64"),
        (
            {"voxel_points": changed(voxels.voxel_points, (lone, 2, 3), 1)},
            f"voxel_points[{lone}] is not padded",
        ),
        (
            {"voxel_points": changed(voxels.voxel_points, (inner, 0, 2), 5)},
            f"voxel_points[{inner}] has a point of another",
        ),
        ({"point_voxels": changed(voxels.point_voxels, kept, -1)}, f"point_voxels[{kept}] disagrees"),
        ({"point_batch": changed(voxels.point_batch, kept, 3)}, f"point_batch[{kept}] is not the frame"),
        ({"frame_values": {"class": np.arange(3)}}, "frame_values/class does not have one value"),
    ):
        voxtool.save(replace(voxels, **change), tmp_path / "wrong.h5", force=True)
        (found,) = verify(tmp_path / "wrong.h5").problems
        assert problem in found


def test_verify_checks_the_index(network, tmp_path, monkeypatch):
    many = network(POINTS[2][:, None], None, "pairs")
    assert_same_result(saved(many, tmp_path / "right.h5")[77], network(POINTS[2][77:78], None, "pairs"))
    with monkeypatch.context() as patch:
        patch.setattr("voxtool.store.frame_index.starts_of", lambda column, frames: np.arange(frames + 1) * 2)
        voxtool.save(many, tmp_path / "wrong.h5")
    assert (
        "/layers/down/frame_starts/out_indices is not where the frames begin"
        in verify(tmp_path / "wrong.h5").problems
    )


@pytest.mark.parametrize("kind", ["voxelize", "coalesce", "network", "rulebook-paddle"])
def test_results_of_the_first_release_have_frames(kind):
    path = ROOT / "tests" / "fixtures" / "v1" / f"{kind}.h5"
    whole, frames = voxtool.load(path), voxtool.frames(path)
    assert len(frames) == (whole.batch_size or 1)
    assert sum(len(frame.coords) for frame in frames) == len(whole.coords)
    if whole.batch_size:
        assert np.array_equal(
            np.unique(voxtool.collate(frames).coords, axis=0), np.unique(whole.coords, axis=0)
        )


def test_columns_with_other_names_are_refused():
    def named(names):
        return replace(voxtool.voxelize(POINTS[0], 0.25, features=LABELS[0]), attrs={"feature_names": names})

    first, unnamed = named(("x", "y", "z", "i", "ring")), named(None)
    with pytest.raises(voxtool.DataError, match="z, i, ring in frame 1, and x, y, z, Ring, i in frame 2"):
        voxtool.collate([unnamed, first, named(("x", "y", "z", "Ring", "i"))])
    with pytest.raises(voxtool.DataError, match="differ in their columns"):
        voxtool.collate([first, named(("x", "y", "z", "time", "ring"))])
    assert voxtool.collate([first, unnamed, named(("X", "Y", "Z", "I", "ring"))]).batch_size == 3


def test_collated_types_are_those_of_the_batch():
    points, labels = [POINTS[0], np.zeros((0, 4))], [LABELS[0], np.zeros(0, int)]
    frames = [voxtool.voxelize(each, 0.25, labels=names) for each, names in zip(points, labels, strict=True)]
    assert_same_result(voxtool.collate(frames), voxtool.voxelize(points, 0.25, labels=labels))
    frames = [voxtool.voxelize(POINTS[0], 0.25, labels=LABELS[0].astype(kind)) for kind in ("u8", "i8")]
    with pytest.raises(voxtool.DataError, match="uint64 in frame 0, and int64 in frame 1"):
        voxtool.collate(frames)


def test_a_batch_keeps_values_of_varying_shape_as_lists(tmp_path):
    def plain(result):
        return {
            name: [None if item is None else item.tolist() for item in each]
            for name, each in result.frame_values.items()
        }

    boxes = [np.arange(7.0 * count).reshape(count, 7) for count in (1, 0, 3)]
    with h5py.File(tmp_path / "drive.h5", "w") as file:
        for number in range(3):
            group = file.create_group(f"frame{number}")
            group["points"], group["boxes"], group["pose"] = POINTS[0], boxes[number], np.eye(4)
        file["frame1"].attrs["note"] = "rain"
    expected = {
        "boxes": [each.tolist() for each in boxes],
        "pose": [np.eye(4).tolist()] * 3,
        "note": [None, b"rain", None],
    }
    address = f"{tmp_path}/drive.h5::/*/points"
    frames = [voxtool.voxelize(each, 0.25) for each in voxtool.frames(address)]
    assert frames[2].frame_values["boxes"].shape == (1, 3, 7)
    batch = voxtool.collate(frames)
    assert (plain(batch), batch.frame_values["pose"].shape) == (expected, (3, 4, 4))
    for points in (voxtool.read(address), voxtool.frames(address), list(voxtool.frames(address))):
        assert_same_result(batch, whole := voxtool.voxelize(points, 0.25), ("attrs", "frame_values"))
        assert plain(whole) == expected
    assert plain(voxtool.collate([voxtool.collate(frames[:2]), frames[2]])) == expected
    assert voxtool.network(voxtool.frames(address)[:2], preset="second-kitti").batch_size == 2

    stored = saved(batch, tmp_path / "batch.h5")
    assert plain(voxtool.load(tmp_path / "batch.h5")) == plain(voxtool.collate(stored)) == expected
    assert [plain(frame) for frame in stored] == [plain(frame) for frame in frames]


def test_readings_keep_their_columns_apart_and_take_a_batch(tmp_path):
    (tmp_path / "a.csv").write_text("x,y,z,i,ring\n0.5,0.5,0.5,5,9\n")
    (tmp_path / "b.csv").write_text("x,y,z,ring,i\n0.5,0.5,0.5,9,5\n")
    first, second = voxtool.read(tmp_path / "a.csv"), voxtool.read(tmp_path / "b.csv")
    with pytest.raises(voxtool.DataError, match="differ in their columns"):
        voxtool.voxelize([first, second], 1)
    with pytest.raises(voxtool.DataError, match="differ in their columns"):
        voxtool.collate([voxtool.voxelize(first, 1), voxtool.voxelize(second, 1)])
    assert voxtool.voxelize(first, 1, batch=[2]).coords.tolist() == [[2, 0, 0, 0]]
    assert voxtool.voxelize([first, first], 1, batch_size=4).batch_size == 4


def test_small_compressed_frames_share_their_chunks(tmp_path, monkeypatch):
    points = np.random.default_rng(0).random((300, 32, 4), np.float32)
    whole = voxtool.rulebook(voxtool.voxelize(points, 0.25, BOX), kernel=3, subm=True)
    frames, decoded, decode = saved(whole, tmp_path / "many.h5", "gzip"), [], ChunkedValues._decode
    monkeypatch.setattr(ChunkedValues, "_decode", lambda *given: (decoded.append(1), decode(*given))[1])
    assert_same_result(voxtool.collate(frames), whole)
    with h5py.File(tmp_path / "many.h5") as file:
        chunks = sum(each.id.get_num_chunks() for each in file.values() if getattr(each, "chunks", None))
    assert 0 < len(decoded) <= chunks
