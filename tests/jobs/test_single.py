"""The stages of a job, run apart as a batch runs them."""

import pickle

import pytest

from tests.helpers.running import SAMPLES
from voxtool.backends.device import choose_device
from voxtool.inputs.address import Address
from voxtool.jobs.coalesce import CoalesceJob
from voxtool.jobs.intake import Intake
from voxtool.jobs.network import NetworkJob
from voxtool.jobs.nonzero import NonzeroJob
from voxtool.jobs.rulebook import RulebookJob
from voxtool.jobs.run import run_job
from voxtool.jobs.voxelize import VoxelFlags, VoxelizeJob
from voxtool.store.identity import read_identity


def sent(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize(
    ("job", "sample"),
    [
        (RulebookJob(kernel=(3,), subm=True, intake=Intake(merge=True)), "duplicates.h5"),
        (NetworkJob(preset="second-kitti", intake=Intake(voxels=VoxelFlags(max_voxels=500))), "points.h5"),
        (VoxelizeJob(voxels=VoxelFlags(voxel_size=(1,))), "points.h5"),
        (CoalesceJob(), "duplicates.h5"),
        (NonzeroJob(values=True), "volume.h5"),
    ],
    ids=lambda value: getattr(value, "kind", ""),
)
def test_stages_in_separate_processes_write_the_same_file(tmp_path, job, sample):
    source, whole, staged = Address(SAMPLES / sample), tmp_path / "whole.h5", tmp_path / "staged.h5"
    run_job(job, source, Address(whole), "cpu")

    def call(function, *arguments):
        return sent(sent(function)(*sent(arguments), choose_device("cpu")))

    loaded = sent(sent(job).read(source))
    job.compute_through(loaded, call).write(staged)
    assert staged.read_bytes() == whole.read_bytes()
    assert job.identity(loaded) == read_identity(whole)
