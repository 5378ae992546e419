"""Single inputs and outputs at URLs."""

import gc
import gzip
import multiprocessing
import pickle
from pathlib import Path

import h5py
import numpy as np
import pytest

import voxtool
from tests.helpers.running import refuse, succeed, voxtool as run, write, write_link
from tests.helpers.small_model import save_small_model

SCAN = "scans/a/0.npy"


def voxels(size=1):
    return voxtool.voxelize(np.load(SCAN), size)


@pytest.mark.parametrize("name", ["a.npy", "a.bin", "a.csv.gz", "a.h5::/points", "scene", "ä[1]+%20#.npy"])
def test_a_result_is_byte_for_byte_the_local_one(bucket, name):
    points = np.load(SCAN)
    for file in ("a.npy", "ä[1]+%20#.npy"):
        np.save(file, points)
    points.tofile("a.bin")
    with gzip.open("a.csv.gz", "wt") as file:
        np.savetxt(file, points, delimiter=",", header="x,y,z,intensity", comments="")
    write("a.h5", points=points, other=points[::-1])
    Path("scene").mkdir()
    np.save("scene/coord.npy", points[:, :3])
    np.save("scene/segment.npy", np.arange(len(points)) % 5)
    bucket.upload(name.partition("::")[0])
    local = succeed(f"voxelize {name} --voxel-size 1")["output"]
    assert succeed(f"voxelize {bucket}/{name} --voxel-size 1")["output"] == f"{bucket}/{local}"
    assert bucket[local] == Path(local).read_bytes()
    assert succeed(f"verify {bucket}/{local}")["ok"]
    assert succeed(f"info {bucket}/{local}")["results"][0]["kind"] == "voxelize"
    assert run(f"info {bucket}/{name}").out.replace(f"{bucket}/", "") == run(f"info {name}").out


@pytest.mark.parametrize("labels", ["URL/l/0.label", "URL/l/{stem}.label", "../../l/{stem}.label"])
def test_labels(bucket, labels):
    Path("l").mkdir()
    (np.arange(2000, dtype=np.uint32) % 7).tofile("l/0.label")
    bucket.upload(SCAN, "l")
    succeed(f"voxelize {SCAN} --voxel-size 1 --labels l/0.label -o a.h5")
    succeed(f"voxelize {bucket}/{SCAN} --voxel-size 1 --labels {labels.replace('URL', bucket.url)} -o b.h5")
    assert Path("a.h5").read_bytes() == Path("b.h5").read_bytes()


def test_network_and_capacity_files_and_pictures(bucket):
    bucket["net.toml"] = run("presets second-kitti").out.encode()
    bucket.upload("scans")
    config = f"--config {bucket}/net.toml"
    succeed(f"stats {bucket}/scans {config} --write-capacity {bucket}/room.toml")
    succeed(f"stats scans {config} --write-capacity room.toml")
    assert bucket["room.toml"] == Path("room.toml").read_bytes()
    assert "--force" in run(f"stats scans {config} --write-capacity {bucket}/room.toml --headroom 9").err
    succeed(f"network {SCAN} {config} --capacity {bucket}/room.toml -o {bucket}/n.h5")
    assert isinstance(voxtool.load(f"{bucket}/n.h5"), voxtool.PaddedNetwork)
    assert "the input" in refuse(f"network {SCAN} {config} -o {bucket}/net.toml --force")
    pytest.importorskip("matplotlib")
    succeed(f"voxelize {SCAN} --voxel-size 1 -o {bucket}/v.h5")
    succeed(f"plot {bucket}/v.h5 -o {bucket}/v.png")
    assert bucket["v.png"].startswith(b"\x89PNG")


def test_a_model_classifies_a_laz_in_tiles(bucket):
    laspy = pytest.importorskip("laspy")
    las = laspy.create(point_format=6)
    las.x, las.y, las.z, las.intensity = (np.load(SCAN) * 0.75).T
    las.write("scan.laz")
    save_small_model("model.h5", names=["scores"])
    bucket.upload("scan.laz", "model.h5")
    line = "infer AT/scan.laz --model AT/model.h5 --classes --features intensity --tile 8 -o AT/"
    for name in ("classes.laz", "classes.h5"):
        for place in (".", bucket.url):
            succeed(line.replace("AT", place) + name)
        assert bucket[name] == Path(name).read_bytes()
    assert "replace the input" in refuse(line.replace("AT", bucket.url) + "scan.laz --force")
    assert succeed(f"network {SCAN} --config {bucket}/model.h5")["layers"]
    assert voxtool.load_model(f"{bucket}/model.h5", device="cpu")(np.load(SCAN)).features.shape[1] == 5


def test_force_means_what_it_means_locally(bucket):
    bucket.upload(SCAN)
    bucket["notes.h5"] = b"mine"
    line = f"voxelize {bucket}/{SCAN} --voxel-size"
    assert "--force" in refuse(f"{line} 1 -o {bucket}/notes.h5")
    assert "replace the input" in refuse(f"{line} 1 -o {bucket}/scans/b/../a/0.npy --force")
    assert "replace the input" in refuse(f"{line} 1 -o {bucket.url.replace('s3:', 's3a:')}/{SCAN} --force")
    assert "a folder" in refuse(f"{line} 1 -o {bucket}/scans --force")
    assert (bucket["notes.h5"], bucket[SCAN]) == (b"mine", Path(SCAN).read_bytes())
    succeed(f"{line} 1 -o {bucket}/notes.h5 --force")
    succeed(f"{line} 1 -o {bucket}/notes.h5")
    assert "other options" in refuse(f"{line} 2 -o {bucket}/notes.h5")
    bucket[SCAN] = bucket["0.npy"] = Path("scans/a/1.npy").read_bytes()
    assert "other data" in refuse(f"voxelize {bucket}/0.npy --voxel-size 1 -o {bucket}/notes.h5")
    succeed(f"{line} 1 -o {bucket}/notes.h5")  # The input was edited.
    expected = voxtool.voxelize(np.load("scans/a/1.npy"), 1).coords
    assert np.array_equal(voxtool.load(f"{bucket}/notes.h5").coords, expected)


def test_a_group_is_added_to_an_object(bucket):
    bucket.upload(write("a.h5", points=np.load(SCAN)))
    succeed(f"voxelize {bucket}/a.h5::/points --voxel-size 1 -o {bucket}/a.h5::/voxels")
    Path("a.h5").write_bytes(bucket["a.h5"])
    with h5py.File("a.h5") as file:
        assert np.array_equal(file["points"], np.load(SCAN))
        assert np.array_equal(file["voxels/coords"], voxels().coords)


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("force", [False, True])
def test_a_writer_that_comes_just_before_the_upload(bucket, exists, force):
    if exists:
        voxtool.save(voxels(), f"{bucket}/a.h5")
    bucket.proxy.before = lambda request: request.startswith("PUT") and bucket.__setitem__("a.h5", b"theirs")
    if force:
        voxtool.save(voxels(), f"{bucket}/a.h5", force=True)
    else:
        with pytest.raises(voxtool.FileError, match="Another process wrote"):
            voxtool.save(voxels(), f"{bucket}/a.h5")
    assert (bucket["a.h5"] == b"theirs") != force


@pytest.mark.parametrize("dies_in", ["GET .*0.npy", "PUT .*a.h5"])
def test_a_server_that_dies_leaves_the_old_object(bucket, dies_in):
    bucket.upload(SCAN)
    bucket["a.h5"], bucket.proxy.dies_in = b"old", dies_in
    line = f"voxelize {bucket}/{SCAN} --voxel-size 1 -o {bucket}/a.h5 --force"
    assert "The storage failed" in refuse(line)
    assert bucket["a.h5"] == b"old"
    bucket.proxy.start()
    succeed(line)
    assert np.array_equal(voxtool.load(f"{bucket}/a.h5").coords, voxels().coords)


def test_a_dead_server_is_not_taken_for_a_missing_file(bucket):
    bucket.proxy.close()
    for call in (voxtool.read, voxtool.load, voxtool.frames, lambda url: voxtool.save(voxels(), url)):
        with pytest.raises(voxtool.StorageError):
            call(f"{bucket}/a.h5")


def test_what_is_missing_is_named(bucket):
    bucket.upload("scans")
    assert f"{bucket}/no.npy: There is no such file" in refuse(f"voxelize {bucket}/no.npy --voxel-size 1")
    assert "This is a folder" in refuse(f"voxelize {bucket}/scans --voxel-size 1")
    assert "Cannot read it" in refuse(f"network {SCAN} --config {bucket}/no.toml")
    assert "it is a bucket" in refuse(f"voxelize {SCAN} --voxel-size 1 -o s3://data")


@pytest.mark.parametrize("kind", ["external", "virtual"])
def test_a_link_does_not_lead_to_a_local_namesake(bucket, kind):
    write("other.h5", coords=np.eye(3, dtype=np.int64))
    write_link("link.h5", kind, "other.h5", (3, 3))
    bucket.upload("link.h5")
    assert "only the file itself" in refuse(f"rulebook {bucket}/link.h5::/coords --kernel 3 -o out.h5")


def _count(frames, answers):
    count = len(frames[1].coords)
    gc.collect()  # This must not close what the parent uses.
    answers.put(count)


def test_frames_of_one_object_in_a_forked_worker(bucket):
    parts = [voxtool.voxelize(np.load(f"scans/a/{n}.npy"), 1, range=[0, 0, 0, 20, 20, 20]) for n in (0, 1)]
    voxtool.save(voxtool.collate(parts), url := f"{bucket}/both.h5")
    frames = pickle.loads(pickle.dumps(voxtool.frames(url)))
    bucket.proxy.requests.clear()
    assert [frame.coords.tolist() for frame in frames] == [part.coords.tolist() for part in parts]
    assert not any(request.startswith("GET") for request in bucket.proxy.requests)
    answers = (context := multiprocessing.get_context("fork")).Queue()
    (child := context.Process(target=_count, args=(frames, answers))).start()
    assert answers.get(timeout=60) == len(parts[1].coords)
    child.join()
    voxtool.save(parts[0], url, force=True)
    with pytest.raises(voxtool.FileError, match="It has changed"):
        frames[0]


def test_other_file_systems():
    memory = pytest.importorskip("fsspec").filesystem("memory")
    for size in (1, 2):
        voxtool.save(voxels(size), "memory://place/deep/a.h5", force=size == 2)
        assert np.array_equal(voxtool.load("memory://place/deep/a.h5").coords, voxels(size).coords)
    assert memory.find("place") == ["/place/deep/a.h5"]
    memory.rm("place", recursive=True)
    succeed(f"batch voxelize {Path('scans').absolute().as_uri()} --voxel-size 1 -o file://{Path.cwd()}/out")
    assert len(voxtool.frames("out")) == 3
