import pickle
import shutil
from dataclasses import asdict, fields
from itertools import chain

import numpy as np
import pytest

import voxtool
from tests.helpers.chains import random_layers, toml
from tests.helpers.faulty_job import FaultyStatsJob
from tests.helpers.oracle import random_voxels
from tests.helpers.running import succeed, voxtool as run, write
from voxtool.backends.device import choose_device
from voxtool.inputs.address import Address
from voxtool.jobs import stats
from voxtool.jobs.intake import Intake
from voxtool.jobs.network import NetworkJob
from voxtool.jobs.stats import StatsJob, collect
from voxtool.jobs.voxelize import VoxelFlags
from voxtool.networks import counting
from voxtool.networks.config import load_config, parse_config
from voxtool.networks.statistics import Statistics, merge, summarize
from voxtool.parallel import InProcess, Processes

SUBM = {"name": "subm", "mode": "submanifold", "kernel": 3, "channels": [2, 5]}
DOWN = {"name": "down", "kernel": 2, "stride": 2, "channels": [5, 7]}


def here(device):
    return InProcess(choose_device(device))


def tally_of(job, addresses, executor):
    with executor:
        return merge(chain.from_iterable(executor.map(job, addresses)))


def dataset(folder, rng, dims=2, files=7):
    """Files of one to three frames, with different extents, some with a recorded grid, one empty."""
    addresses = []
    for number in range(files):
        shape = tuple(rng.integers(3, 9, dims).tolist())
        coords = random_voxels(rng, 25 * (number != 4), 1 + number % 3, shape)
        attrs = {"spatial_shape": [9] * dims} if number % 2 == 0 else None
        coords = coords.astype(np.int64 if number == 1 else np.int32)
        addresses.append(Address(write(folder / f"{number}.h5", attrs, coords=coords)))
    return addresses


def counts_from_network(job, address):
    """`[frames, layers, 2]` from the rulebooks that `voxtool network` would store."""
    result = job.compute(job.read(address), choose_device("cpu")).result
    frames = [
        [
            np.bincount(batch, minlength=result.batch_size)
            for batch in (book.out_indices[:, 0], book.coords[book.rulebook[0], 0])
        ]
        for book in result.layers.values()
    ]
    return np.array(frames).transpose(2, 0, 1)


def assert_counts_are_networks(job, addresses, device):
    tally = tally_of(StatsJob(job.network), addresses, here(device))
    assert not tally.failures
    rows = [1 + layer.step for layer in job.network.chain.layers]
    for address in addresses:
        np.testing.assert_array_equal(tally.counts[str(address)][:, rows], counts_from_network(job, address))


@pytest.fixture
def launches(monkeypatch):
    """The number of files in each joint launch."""
    sizes, together = [], stats.count_together

    def counted(config, files, *rest):
        counts = together(config, files, *rest)
        sizes.append(len(files))
        return counts

    def counted_scans(*arguments, made=stats.count_made):
        sizes.append(len(counts := made(*arguments)))
        return counts

    monkeypatch.setattr(stats, "count_together", counted)
    monkeypatch.setattr(stats, "count_made", counted_scans)
    return sizes


@pytest.mark.parametrize(
    "grid", [{"shape": 9}, {}, {"extra_cells": 0}, {"extra_cells": 1}, {"extra_cells": 20}]
)
@pytest.mark.parametrize("seed", range(3))
def test_counts_equal_each_files_network(backend, tmp_path, grid, seed):
    rng = np.random.default_rng(seed)
    (tmp_path / "net.toml").write_text(toml([DOWN, *random_layers(rng, 2, 3)], **grid))
    job = NetworkJob(config=str(tmp_path / "net.toml"))
    assert_counts_are_networks(job, dataset(tmp_path, rng), backend.name)


@pytest.mark.parametrize("preset", ["second-kitti", "spunet-scannet"])
def test_point_files_share_a_launch_though_their_grids_differ(backend, tmp_path, launches, preset):
    rng = np.random.default_rng(0)
    for number in range(4):
        np.save(
            tmp_path / f"{number}.npy", rng.uniform(0, 0.2 + number / 10, (200, 4)).astype("f4") + number / 10
        )
    addresses = [Address(path) for path in tmp_path.glob("*.npy")]
    assert_counts_are_networks(NetworkJob(preset=preset), addresses, backend.name)
    assert launches == [4]


def test_statistics_are_nearest_ranks_over_frames(backend, tmp_path, launches):
    sizes = np.random.default_rng(0).permutation(np.arange(1, 301)).reshape(30, 10)
    for number, frames in enumerate(sizes):
        rows = [(frame, cell) for frame, size in enumerate(frames) for cell in range(size)]
        write(tmp_path / f"{number}.h5", {"spatial_shape": [300]}, coords=rows)
    job = StatsJob(parse_config(toml([SUBM, DOWN]), "net"))
    found = summarize(
        job.config, tally_of(job, [Address(path) for path in tmp_path.iterdir()], here(backend.name))
    )
    (file,), (frame,) = np.nonzero(sizes == 300)
    assert (found.files, found.frames, launches) == (30, 300, [16, 14])
    assert [*asdict(found.input).values()] == [
        1,
        150,
        297,
        300,
        sizes.sum(),
        str(tmp_path / f"{file}.h5"),
        frame,
    ]
    subm, down = found.layers
    assert (subm.pairs.median, subm.macs.median) == (3 * 150 - 2, 10 * (3 * 150 - 2))
    assert (down.voxels.max, down.pairs.max) == (150, 300)
    assert found.macs.max == 10 * 898 + 35 * 300


def test_any_split_of_the_files_merges_to_the_same_statistics(tmp_path):
    addresses = dataset(tmp_path, np.random.default_rng(0))
    job = StatsJob(parse_config(toml([SUBM, DOWN], extra_cells=1), "net"))
    groups = (addresses[5:], addresses[:1], addresses[4:0:-1])
    tallies = [tally_of(pickle.loads(pickle.dumps(job)), group, here("cpu")) for group in groups]
    assert summarize(job.config, merge(pickle.loads(pickle.dumps(tallies)))) == collect(
        job, addresses, here("cpu")
    )


def test_a_bad_file_fails_alone(backend, tmp_path):
    good = dataset(tmp_path, np.random.default_rng(0), files=3)
    bad = {
        "repeated": [[0, 1, 1], [0, 1, 1]],
        "outside": [[0, 1, 1], [0, 9, 1]],
        "before": [[0, 1, 1], [-1, 8, 8]],
        "after": [[0, 1, 1], [1, 8, 8]],
    }
    grid = {"batch_size": 1, "spatial_shape": [9, 9]}
    paths = [write(tmp_path / f"{name}.h5", grid, coords=rows) for name, rows in bad.items()]
    job = StatsJob(parse_config(toml([SUBM, DOWN], shape=[9, 9]), "net"))
    expected = asdict(collect(job, good, here(backend.name)))
    for path in [*paths, tmp_path / "missing.h5"]:
        found = asdict(collect(job, [good[0], Address(path), *good[1:]], here(backend.name)))
        (failure,) = found["failures"]
        assert failure["file"] == str(path)
        assert failure["error"].startswith(str(path))
        assert "row 1" in failure["error"] or not path.exists()
        assert found | {"failures": ()} == expected
    with pytest.raises(voxtool.DataError, match="All 4 inputs failed"):
        collect(job, list(map(Address, paths)), here(backend.name))


def test_the_command_cleans_its_input_and_stores_nothing(tmp_path):
    write(tmp_path / "a.h5", coords=[[0, -5, 1, 1], [0, -5, 1, 1], [0, -4, 1, 1]])
    assert run("stats", tmp_path, "--preset second-kitti").code == 1
    found = succeed("stats", tmp_path, "--preset second-kitti --merge --shift")
    assert (found["input"]["max"], found["layers"][0]["pairs"]["max"]) == (2, 4)
    assert found["layers"][0]["macs"]["max"] == 4 * load_config("second-kitti").chain.layers[0].macs_per_pair
    assert [path.name for path in tmp_path.iterdir()] == ["a.h5"]


def test_a_cluster_gives_the_same_answer(tmp_path, monkeypatch):
    pytest.importorskip("distributed")
    dataset(tmp_path, np.random.default_rng(0), dims=3)
    monkeypatch.chdir(tmp_path)
    command = "stats . --preset spunet-scannet --device cpu"
    spread, here = succeed(command, "--workers 2"), succeed(command)
    assert all(spread[field.name] == here[field.name] for field in fields(Statistics))


def test_worker_processes_give_the_same_answer_and_survive_a_crash(backend, tmp_path):
    rng = np.random.default_rng(0)
    files = [write(tmp_path / f"{n}.h5", coords=random_voxels(rng, 9, 2, (6, 6, 6))) for n in range(4)]
    files += [write(tmp_path / f"p{n}.h5", points=rng.uniform(0, 6, (9, 3))) for n in range(3)]
    files += [write(tmp_path / "repeated.h5", coords=[[0, 1, 1, 1]] * 2)]
    addresses = [Address(path) for path in (*(tmp_path / f"missing{n}" for n in range(60)), *files)]
    job = FaultyStatsJob(parse_config(toml([SUBM, DOWN], voxel_size=1, shape=8), "net"))
    fatal = Address(tmp_path / "fatal.h5")
    found = tally_of(job, [fatal, *addresses], Processes(choose_device(backend.name), cores=2))
    crashed = found.failures.pop(0)
    assert crashed.error.startswith(f"{fatal}: Two processes in turn died")
    assert summarize(job.config, found) == summarize(job.config, tally_of(job, addresses, here(backend.name)))


def test_workers_that_expected_a_gpu_count_on_the_cpu_if_it_does_not_open(tmp_path, monkeypatch):
    monkeypatch.setattr("voxtool.parallel.processes.may_be_gpu", lambda name: True)
    addresses = dataset(tmp_path, np.random.default_rng(0))
    job = StatsJob(parse_config(toml([SUBM, DOWN], shape=9), "net"))
    assert collect(job, addresses, Processes("cpu", cores=2)) == collect(job, addresses, here("cpu"))


def test_a_failed_launch_leaves_its_files_frames_as_they_were(backend, tmp_path):
    rows = {"a": [[0, 1, 1], [1, 2, 2]], "b": [[0, 3, 3]] * 2, "c": [[0, 4, 4], [1, 4, 4], [1, 4, 5]]}
    grid = {"spatial_shape": [9, 9]}
    addresses = [Address(write(tmp_path / f"{name}.h5", grid, coords=rows[name])) for name in rows]
    found = tally_of(StatsJob(parse_config(toml([SUBM]), "net")), addresses, here(backend.name))
    assert [failure.file for failure in found.failures] == [str(addresses[1])]
    assert [counts[:, 1, 0].tolist() for counts in found.counts.values()] == [[1, 1], [1, 2]]


def test_files_are_counted_alone_if_memory_runs_out_after_their_launch(tmp_path, monkeypatch):
    addresses = dataset(tmp_path, np.random.default_rng(0))
    job, completed = StatsJob(parse_config(toml([SUBM, DOWN], shape=9), "net")), counting._completed
    expected = collect(job, addresses, here("cpu"))

    def only_a_file_fits(config, found, inputs):
        if len(inputs) > 3:
            raise MemoryError
        return completed(config, found, inputs)

    monkeypatch.setattr(counting, "_completed", only_a_file_fits)
    assert collect(job, addresses, here("cpu")) == expected


@pytest.mark.parametrize(("files", "handed_over"), [(499, False), (500, True)])
def test_only_long_work_goes_to_other_processes(tmp_path, monkeypatch, files, handed_over):
    monkeypatch.setattr("voxtool.parallel.executor._WORTH_SECONDS", 600)
    other, seen = here("cpu"), []
    monkeypatch.setattr(other, "close", lambda: seen.append("closed"))
    addresses = [Address(tmp_path / f"missing{n}") for n in range(files)]
    found = tally_of(
        StatsJob(load_config("second-kitti")), addresses, InProcess(other.devices[0], then=other)
    )
    assert (len(found.failures), bool(seen)) == (files, handed_over)


def test_scans_that_are_voxelized_together_keep_their_own_counts_and_troubles(backend, tmp_path):
    rng, addresses = np.random.default_rng(0), [Address(tmp_path / f"{number}.npy") for number in range(3)]
    for number, address in enumerate(addresses):
        np.save(address.file, rng.uniform(0, 0.5, (90 + number, 4)).astype("f4"))
    job = NetworkJob(preset="second-kitti", intake=Intake(voxels=VoxelFlags(max_voxels=60)))
    assert_counts_are_networks(job, addresses, backend.name)
    many = [
        Address(shutil.copy(one.file, tmp_path / f"{n}{one.file.name}")) for one in addresses for n in "ab"
    ]
    assert collect(StatsJob(job.network), many, Processes(backend.name, cores=2)) == collect(
        StatsJob(job.network), many, here("cpu")
    )
    np.save(addresses[1].file, np.full((5, 4), -500.5, "f4"))
    with pytest.warns(voxtool.VoxtoolWarning, match="1.npy: Every point was dropped"):
        found = collect(StatsJob(job.network), addresses, here(backend.name))
    assert (found.input.min, found.input.total) == (0, 120)


@pytest.mark.parametrize(
    ("last", "flags", "voxels"), [(4, "-q", 2), (5, "--merge", 2), (7, "-q", 2), (4, "--shape 5,5,5", 1)]
)
def test_only_a_given_grid_loses_the_voxels_at_its_edge(tmp_path, last, flags, voxels):
    path = write(tmp_path / "in.h5", coords=[[0, 0, 0, 0], [0, last, last, last]])
    (config := tmp_path / "net.toml").write_text(toml([SUBM, DOWN, {**DOWN, "name": "b", "channels": 7}]))
    built, counted = (succeed(command, path, "--config", config, flags) for command in ("network", "stats"))
    assert built["layers"][-1]["voxels_out"] == counted["layers"][-1]["voxels"]["max"] == voxels


@pytest.mark.parametrize(("grid", "flags"), [({}, "--shape 6"), ({"shape": 6}, "--device cpu")])
def test_one_size_serves_every_axis_of_a_network_that_has_any_number(tmp_path, grid, flags):
    path = write(tmp_path / "in.h5", coords=[[0, 0, 0, 0], [0, 4, 4, 4]])
    (config := tmp_path / "net.toml").write_text(toml([DOWN], **grid))
    assert succeed("network", path, "--config", config, flags)["grid"] == [6, 6, 6]
    assert succeed("stats", path, "--config", config, flags)["layers"][0]["voxels"]["max"] == 2
