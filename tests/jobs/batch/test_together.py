"""Batches with gzip on a GPU, which takes several files in one call and compresses their results."""

from collections import deque

import numpy as np
import pytest

import voxtool
from tests.helpers.batches import report, versions
from tests.helpers.chains import random_layers, toml
from tests.helpers.results import cloud, read_with_h5py
from voxtool.backends.device import choose_device
from voxtool.jobs.batch.run import Batch
from voxtool.jobs.batch.task import Recipe, Task
from voxtool.jobs.intake import Intake
from voxtool.jobs.network import NetworkJob
from voxtool.jobs.rulebook import RulebookJob
from voxtool.jobs.voxelize import VoxelFlags, VoxelizeJob
from voxtool.networks import together
from voxtool.parallel import Processes

GRID = {"voxel_size": 0.1, "range": [-2, -2, -1, 2, 2, 1], "max_points": 2}


def write_scans(folder, count=8):
    folder.mkdir()
    for seed in range(count):
        points = cloud(seed, 1200 if seed % 2 else 8 * seed + 8)[0]
        points[0, :3], points[1:seed, 0] = 0, np.nan
        np.save(folder / f"{seed}.npy", points)


def network_job(tmp_path, seed=0, **options):
    (tmp_path / "net.toml").write_text(toml(random_layers(np.random.default_rng(seed), 3, 3), **GRID))
    return NetworkJob(config=str(tmp_path / "net.toml"), **options)


def run(job, tmp_path, device, out=None):
    """Two workers, so that the first takes half of the files."""
    batch = Batch(Recipe(job, tmp_path / (out or device), "gzip"), [str(tmp_path / "in")])
    with Processes(choose_device(device), cores=1) as processes:
        batch.run(processes)
    return batch.progress.written, batch.progress.up_to_date, batch.progress.failed


def assert_devices_agree(job, tmp_path, counts=(8, 0, 0)):
    found = []
    for device in ("cuda", "cpu"):
        assert run(job, tmp_path, device) == counts
        lines = {
            line["output"]: (line.get("error"), line.get("warnings")) for line in report(tmp_path / device)
        }
        found.append((lines, {path.name: read_with_h5py(path) for path in (tmp_path / device).glob("*.h5")}))
    assert found[0] == found[1]


@pytest.fixture
def joined(monkeypatch):
    """The number of frames in each joint build."""
    sizes, build = [], together.build_together

    def counted(config, frames):
        sizes.append(len(networks := build(config, frames)))
        return networks

    monkeypatch.setattr(together, "build_together", counted)
    return sizes


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(2))  # Between them, they have every mode of layer.
def test_frames_that_are_built_together_get_their_own_rulebooks(tmp_path, joined, seed):
    write_scans(tmp_path / "in")
    assert_devices_agree(network_job(tmp_path, seed), tmp_path)
    assert sorted(joined) == [2, 4]
    for path in (tmp_path / "cuda").glob("*.h5"):
        voxtool.load(path)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["table", "rulebook", "voxelize"])
def test_other_results_share_a_call(tmp_path, kind):
    write_scans(tmp_path / "in")
    voxels = VoxelFlags(voxel_size=(0.1,))
    jobs = {
        "table": network_job(tmp_path, layout="table"),
        "rulebook": RulebookJob(kernel=(3,), subm=True, intake=Intake(voxels=voxels)),
        "voxelize": VoxelizeJob(voxels=voxels),
    }
    assert_devices_agree(jobs[kind], tmp_path)


@pytest.mark.gpu
def test_each_file_keeps_its_own_errors_and_warnings(tmp_path):
    write_scans(tmp_path / "in")
    (tmp_path / "in/0.npy").write_text("junk")
    np.save(tmp_path / "in/2.npy", np.full((9, 4), 50.5, np.float32))
    np.save(tmp_path / "in/4.npy", np.int32([[0, 1, 2, 3], [0, 1, 2, 3]]))
    assert_devices_agree(network_job(tmp_path), tmp_path, (6, 0, 2))
    assert [line["output"] for line in report(tmp_path / "cuda") if line.get("warnings")] == ["2.network.h5"]


@pytest.mark.gpu
@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_resuming_on_another_device_redoes_nothing(tmp_path, first, second):
    write_scans(tmp_path / "in", 4)
    job = network_job(tmp_path)
    assert run(job, tmp_path, first, "out") == (4, 0, 0)
    before = versions(tmp_path / "out")
    assert run(job, tmp_path, second, "out") == (0, 4, 0)
    (tmp_path / "out/report.jsonl").unlink()
    assert run(job, tmp_path, second, "out") == (0, 4, 0)
    assert versions(tmp_path / "out") == before


def test_a_large_input_shares_no_call(tmp_path):
    recipe = Recipe(network_job(tmp_path), tmp_path, "gzip")
    small, large = (Task("in", "out", size, True) for size in (1000, 1 << 30))
    assert recipe.most_of(deque([small] * 20), on_gpu=True) > 1
    assert recipe.most_of(deque([small, large, small]), on_gpu=True) == 1
    assert recipe.most_of(deque([small] * 20), on_gpu=False) == 1
