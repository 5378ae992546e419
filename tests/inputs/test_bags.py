"""ROS 1 bags, ROS 2 bags and MCAP files, as rosbags writes them."""

import gc
import gzip
import json
import pickle
import re
import sys
import tempfile
import time
import tracemalloc
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import voxtool
from tests.helpers.input_files import random_points
from tests.helpers.making import refusal, same, text
from tests.helpers.optional import OnFirstUse
from tests.helpers.running import refuse, start, succeed, voxtool as run
from voxtool.inputs import formats
from voxtool.inputs.formats.recording import Messages
from voxtool.jobs.batch.report import read_entries

rosbag1, rosbag2, typesys = (OnFirstUse(f"rosbags.{name}") for name in ("rosbag1", "rosbag2", "typesys"))
CLOUD, STRING = "sensor_msgs/msg/PointCloud2", "std_msgs/msg/String"
KINDS = ["ros1", "ros1 lz4", "sqlite3", "sqlite3 MESSAGE", "mcap", "mcap STORAGE", "mcap FILE"]
START = 1_700_000_000 * 10**9 + 1
XYZI = np.dtype([(name, "<f4") for name in ("x", "y", "z", "intensity")])
GRID = "--voxel-size 4 --range -100 -100 -100 100 100 100 --device cpu"
CODES = ["i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"]


@cache
def store(is_ros_1):
    return typesys.get_typestore(typesys.Stores.ROS1_NOETIC if is_ros_1 else typesys.Stores.ROS2_HUMBLE)


def cloud(records, row_padding=0, **changes):
    """The fields of a message with these `[width]` or `[height, width]` records."""
    records, dtype = np.atleast_2d(records), records.dtype
    fields = [
        (name, offset, CODES.index(kind.base.str[1:]) + 1, int(np.prod(kind.shape)))
        for name, (kind, offset) in dtype.fields.items()
    ]
    data = b"".join(row.tobytes() + b"\xff" * row_padding for row in records)
    return {
        "height": records.shape[0],
        "width": records.shape[1],
        "fields": fields,
        "is_bigendian": dtype["x"].str[0] == ">",
        "point_step": dtype.itemsize,
        "row_step": records.shape[1] * dtype.itemsize + row_padding,
        "data": np.frombuffer(data, np.uint8),
        "is_dense": False,
    } | changes


def scan(number, count=30):
    return random_points(count + number % 7, number)


def scans(count, points=30):
    return [cloud(scan(number, points).view(XYZI)[:, 0]) for number in range(count)]


def serialized(is_ros_1, contents, stamp):
    types = store(is_ros_1).types
    if isinstance(contents, str):
        message = types[STRING](contents)
    else:
        time = types["builtin_interfaces/msg/Time"](*divmod(stamp, 10**9))
        header = types["std_msgs/msg/Header"](*[0] * is_ros_1, time, "lidar")
        fields = [types["sensor_msgs/msg/PointField"](*field) for field in contents["fields"]]
        message = types[CLOUD](header=header, **contents | {"fields": fields})
    serialize = store(is_ros_1).serialize_ros1 if is_ros_1 else store(is_ros_1).serialize_cdr
    return serialize(message, message.__msgtype__)


def bag(topics, kind="ros1", name="drive"):
    """Message n has the stamp START + n. Every three in a row are recorded at one time."""
    storage, _, compression = kind.partition(" ")
    if is_ros_1 := storage == "ros1":
        writer = rosbag1.Writer(name := f"{name}.bag")
        if compression:
            writer.set_compression(writer.CompressionFormat.LZ4)
    else:
        writer = rosbag2.Writer(name, version=9, storage_plugin=rosbag2.StoragePlugin[storage.upper()])
        if compression:
            writer.set_compression(rosbag2.CompressionMode[compression], rosbag2.CompressionFormat.ZSTD)
    with writer:
        for topic, messages in topics.items():
            type_name = STRING if messages and isinstance(messages[0], str) else CLOUD
            connection = writer.add_connection(topic, type_name, typestore=store(is_ros_1))
            for number, contents in enumerate(messages):
                writer.write(
                    connection, START + 10**9 + number // 3, serialized(is_ros_1, contents, START + number)
                )
    return name


@pytest.fixture
def settled(monkeypatch):
    """A file that was just written is taken to be as final as an old one."""
    monkeypatch.setattr(formats, "_SETTLED_SECONDS", 0)


@pytest.mark.parametrize("kind", KINDS)
def test_each_message_is_a_frame(kind):
    name = bag({"/chat": ["hello"] * 9, "/lidar/points": scans(50), "/silent": []}, kind)
    found = voxtool.read(name)
    same(found.points, np.concatenate([scan(number) for number in range(50)]))
    same(np.bincount(found.batch), [len(scan(number)) for number in range(50)])
    assert found.frame_values["stamp"].tolist() == list(range(START, START + 50))
    assert (found.feature_names, found.source) == (list(XYZI.names), f"{name}::/lidar/points")
    frames = voxtool.frames(f"{name}::/lidar/points")
    for number in np.random.default_rng(0).permutation(50):
        same(frames[number].points, scan(number))
        assert frames[number].frame_values["stamp"].tolist() == [START + number]
    same(pickle.loads(pickle.dumps(frames))[-1].points, scan(49))
    same(voxtool.read(name, frames="31:33").points, np.r_[scan(31), scan(32)])


@pytest.mark.parametrize("kind", ["ros1", "sqlite3", "mcap", "sqlite3 MESSAGE", "mcap MESSAGE"])
def test_a_bags_one_file_alone_or_gzipped(kind):
    name = Path(bag({"/points": scans(20)}, kind))
    file = name if name.is_file() else next(name.glob("drive*"))
    for address in (file, text(gzip.compress(file.read_bytes()), f"{file.name}.gz")):
        same(voxtool.frames(address)[19].points, scan(19))


@pytest.mark.parametrize("alone", [False, True])
def test_a_path_that_sqlite_would_take_for_a_uri(alone):
    Path("run #3 at 100%41?").mkdir()
    name = Path(bag({"/points": scans(2)}, "sqlite3")).rename("run #3 at 100%41?/drive")
    same(voxtool.frames(name / "drive.db3" if alone else name)[1].points, scan(1))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["run #3", "100%41", "why?"])
def test_a_bag_whose_own_name_sqlite_would_take_for_a_uri(kind, name):
    """A ROS 2 bag's files are named after it. rosbags cannot write them, so they are renamed here."""
    written = Path(bag({"/points": scans(3)}, kind, "NAME"))
    path = written.rename(written.name.replace("NAME", name))
    files = [file.rename(path / file.name.replace("NAME", name)) for file in path.glob("NAME*")]
    for metadata in path.glob("metadata.yaml"):
        metadata.write_text(re.sub("NAME(.*)", rf"'{name}\1'", metadata.read_text()))
    for address in (path, *(files if kind in ("sqlite3", "mcap") else ())):
        same(voxtool.frames(address)[2].points, scan(2))
    assert succeed("batch voxelize", path, "-o out", GRID)["failed"] == 0


def test_a_packed_bag_is_unpacked_once_and_a_batch_leaves_no_copy(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(scratch := tmp_path_factory.mktemp("scratch")))
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    Path("bags").mkdir()
    bag({"/points": scans(40)}, "mcap FILE", "bags/zstd")
    Path("bags/gzip.bag.gz").write_bytes(gzip.compress(Path(bag({"/points": scans(40)})).read_bytes()))
    time.sleep(formats._SETTLED_SECONDS)  # Only then does a worker keep a bag open until it is killed.
    process = start(f"batch voxelize bags -o out {GRID}")
    assert process.wait() == 0, process.communicate()
    process.communicate()
    assert len(voxtool.frames("out")) == 80
    assert not [file for file in scratch.rglob("*") if file.is_file()]
    readers = [voxtool.frames("bags/zstd") for _ in range(2)]
    assert len(list(scratch.rglob("*.mcap*"))) == 1
    same(readers[1][39].points, scan(39))


def test_a_damaged_packed_bag():
    file = next(Path(bag({"/points": scans(40)}, "mcap FILE")).glob("*.zstd"))
    for data in (file.read_bytes()[:5000], b"not zstd"):
        file.write_bytes(data)
        assert "damaged" in (message := refusal("drive", True)) or "reindex" in message


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("row_padding", [0, 10])
def test_an_organised_cloud_with_padding_and_a_vendors_fields(order, row_padding):
    names = ["x", "y", "z", "t", "ring", "rgb", "normal"]
    kinds = [order + kind for kind in ("f4", "f4", "f4", "u4", "u2", "f4", "2f8")]
    layout = {"names": names, "formats": kinds, "offsets": [0, 4, 8, 20, 26, 16, 29], "itemsize": 48}
    records = np.full((4, 5 * 48), 0xEE, np.uint8).view(np.dtype(layout))
    expected = np.c_[random_points(20)[:, :3], np.arange(20) + 2**31 + 1, np.arange(20) // 5]
    expected[7, :3] = np.nan
    for name, values in zip(names, expected.T, strict=False):
        records[name] = values.reshape(4, 5)
    records["rgb"], records["normal"] = np.uint32(0x102030).view("f4"), [0.1, 0.2]
    found = voxtool.read(bag({"/points": [cloud(records, row_padding)]}))
    same(found.points, np.c_[expected, np.tile([16, 32, 48, 0.1, 0.2], (20, 1))])
    assert found.feature_names[3:] == ["t", "ring", "red", "green", "blue", "normal_0", "normal_1"]
    chosen = voxtool.read("drive.bag", features="t", labels="ring")
    same(np.c_[chosen.points, chosen.labels], expected)


def test_empty_messages_and_whole_numbers_are_points_too():
    empty = cloud(np.zeros(0, XYZI), fields=[], point_step=0)
    whole = cloud(np.ones(2, XYZI), row_step=0)
    name = bag({"/points": [empty] * 20 + [whole, empty]})
    found = voxtool.read(name)
    assert (found.batch_size, found.batch.tolist(), found.points.tolist()) == (22, [20, 20], [[1] * 4] * 2)
    assert voxtool.frames(name)[0].points.shape == (0, 4)


def test_a_topic_must_be_named_where_there_are_several():
    name = bag({"/points": scans(2), "/points/kept": scans(1), "chat": ["hello"]})
    assert "/points (2 sensor_msgs/PointCloud2 messages), /points/kept (1" in refusal(name, True)
    assert [len(voxtool.frames(f"{name}::{topic}")) for topic in ("/points", "points/kept")] == [2, 1]
    for topic in ("/chat", "/nothing"):
        assert f"no point clouds in {topic}, but in /points" in refusal(f"{name}::{topic}", True)
    assert "std_msgs/String" in json.dumps(succeed("info", name))


def test_a_topic_with_and_without_its_slash_is_one():
    first, second = scans(2)
    name = bag({"points": [first] * 4, "/points": [second]})
    expected = np.concatenate([scan(number) for number in (0, 0, 0, 1, 0)])
    for topic in "", "::/points", "::points":
        same(voxtool.read(name + topic).points, expected)


def test_a_bag_with_no_clouds_lists_its_topics():
    name = bag({f"/chat{number}": ["hello"] for number in range(20)}, "mcap")
    assert all(f"/chat{number} (1 std_msgs/String message)" in refusal(name, True) for number in range(20))


@pytest.mark.parametrize(
    ("changes", "words", "options"),
    [
        ({"width": 32}, "message 1 of /points has 496 bytes for 32 points", None),
        ({"width": 30, "row_step": 480}, "says 30 points, but 1 more", {"extra_points": "read"}),
        ({"height": 2, "width": 15, "row_step": 16}, "a row_step of 16", None),
        ({"fields": [("x", 13, 7, 1)]}, "field x of message 1 of /points lies outside", None),
        ({"fields": [(name, 4 * at, 7, 1) for at, name in enumerate("xyz")]}, "--features", {"features": ""}),
        (
            {"fields": [(name, 4 * at, 7 + at // 3 * 90, 1) for at, name in enumerate("xyzi")]},
            "type 97",
            {"features": ""},
        ),
    ],
)
def test_a_faulty_message_is_named(changes, words, options):
    first, second = scans(2)
    name = bag({"/points": [first, second | changes]})
    assert words in refusal(name, True)
    if options:
        same(voxtool.read(name, **options).points[:, :3], np.r_[scan(0), scan(1)][:, :3])


@pytest.mark.parametrize("changes", [{"width": 99}, {"fields": [("x", 13, 7, 1)]}])
def test_a_damaged_first_message_spoils_only_its_own_frame(changes):
    first, *others = scans(3)
    name = bag({"/points": [first | changes, *others]})
    assert "message 0 of /points" in refusal(name, True)
    same(voxtool.read(name, frames="1:").points, np.r_[scan(1), scan(2)])
    same(voxtool.frames(name)[2].points, scan(2))


def test_a_topic_of_damaged_messages_is_not_read_to_its_end(monkeypatch):
    numbers, read = [], Messages.read
    monkeypatch.setattr(Messages, "read", lambda self, number: numbers.append(number) or read(self, number))
    name = bag({"/points": [scans(1)[0] | {"width": 99}] * 100})
    assert "message 0 of /points" in refusal(name, True)
    assert max(numbers) < 50


@pytest.mark.parametrize("kind", ["ros1", "sqlite3", "mcap"])
def test_a_recording_that_was_cut_short(kind):
    name = Path(bag({"/points": scans(20)}, kind))
    file = name if name.is_file() else next(name.glob("drive*"))
    file.write_bytes(file.read_bytes()[:9000])
    message = refusal(name, True)
    assert "reindex" in message or "damaged" in message


@pytest.mark.parametrize("count", [4, 6])
def test_metadata_that_miscounts_the_messages(count):
    metadata = Path(bag({"/points": scans(5)}, "sqlite3"), "metadata.yaml")
    metadata.write_text(metadata.read_text().replace("message_count: 5", f"message_count: {count}"))
    assert f"gives /points {count} messages, but it has" in refusal("drive", True)


def test_without_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "rosbags", None)
    assert "'ros' extra" in refusal(text(b"#ROSBAG V2.0\n", "in.bag"))


def test_a_batch_over_a_folder_of_bags(settled):
    Path("bags").mkdir()
    bag({"/points": scans(70)}, "mcap", "bags/long"), bag({"/points": scans(3)}, "ros1", "bags/short")
    command = f"batch voxelize bags -o out {GRID} --features intensity"
    succeed(command)
    names = [f"long.frame{first:06}.voxelize.h5" for first in (0, 32, 64)] + ["short.voxelize.h5"]
    assert sorted(file.name for file in Path("out").glob("*.h5")) == names
    frames, numbers = voxtool.frames("out"), [*range(70), *range(3)]
    assert [frame.frame_values["stamp"].item() - START for frame in frames] == numbers
    for frame, number in zip(frames, numbers, strict=True):
        same(frame.features, voxtool.voxelize(scan(number), 4, range=[-100] * 3 + [100] * 3).features)
    assert len(voxtool.frames("bags")) == 73
    before = {name: Path("out", name).stat().st_mtime_ns for name in names}
    succeed(command)
    assert before == {name: Path("out", name).stat().st_mtime_ns for name in names}


@pytest.mark.parametrize("command", ["coalesce", "nonzero"])
def test_a_batch_that_takes_no_frames_refuses_a_bag_as_its_command_does(command):
    name = bag({"/points": scans(3)})
    assert run("batch", command, name, "-o out --device cpu").code == 1
    assert refuse(command, name).partition(name)[2].strip() in read_entries(Path("out"))[0].error


def test_a_folder_keeps_its_whole_name(monkeypatch):
    Path("bags").mkdir()
    for number, name in enumerate(["run_1.2", "run_1.3", "other.bag"]):
        bag({"/points": scans(1)}, "mcap", f"bags/{name}")
        np.save(f"{name.removesuffix('.bag')}.npy", np.full(30, number))
    options = GRID, "--labels ../{stem}.npy"
    assert succeed("voxelize bags/run_1.2", *options)["output"] == "bags/run_1.2.voxelize.h5"
    succeed("batch voxelize bags -o out", *options)
    succeed("batch voxelize bags/run_1.3 -o out --compress gzip", *options)
    assert [frame.labels[0] for frame in voxtool.frames("out")] == [2, 0, 1]

    monkeypatch.chdir("bags/run_1.3")
    assert succeed("voxelize .", *options)["output"] == "../run_1.3.voxelize.h5"
    succeed("batch voxelize . -o ../../out --compress gzip", *options)
    names = sorted(file.name for file in Path("../../out").rglob("*.h5"))
    assert names == [f"{stem}.voxelize.h5" for stem in ("other", "run_1.2", "run_1.3")]


def test_stats_counts_a_bag_as_it_does_its_scans(settled):
    Path("scans").mkdir()
    for number in range(40):
        np.save(f"scans/{number:02}.npy", scan(number))
    text('[[layers]]\nname = "a"\nkernel = 3\nstride = 2\n', "net.toml")
    name = bag({"/points": scans(40)})
    ours, theirs = (succeed("stats", at, "--config net.toml", GRID) for at in (name, "scans"))
    assert ours["frames"] == 40
    for key in ("min", "median", "max", "total"):
        assert ours["layers"][0]["pairs"][key] == theirs["layers"][0]["pairs"][key] > 0


@pytest.mark.parametrize("kind", ["ros1", "sqlite3", "mcap"])
def test_going_through_a_bag_holds_a_few_messages(kind):
    name = bag({"/points": scans(1, 20_000) * 100}, kind)
    voxtool.frames(name)[0]
    gc.disable()
    tracemalloc.start()
    try:
        frames = voxtool.frames(name)
        assert sum(len(frame.points) for frame in frames) + len(frames[50].points) == 101 * 20_000
        assert tracemalloc.get_traced_memory()[1] < 25 * 20_000 * 16
    finally:
        tracemalloc.stop()
        gc.enable()
