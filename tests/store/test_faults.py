"""Real processes meet a fault at each point of a write in turn. No file is ever harmed or left partial."""

import hashlib
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

import voxtool
from tests.helpers.examples import GRID, example
from voxtool.store.verify import verify

RULEBOOK = ["rulebook", "input.h5", "--kernel", "3"]
JOBS = {
    "new": [*RULEBOOK, "-o", "new.h5"],
    "plain": [*RULEBOOK, "-o", "earlier.h5", "--force"],
    "compressed": [*RULEBOOK, "-o", "earlier.h5", "--force", "--compress", "gzip"],
    "streamed": ["nonzero", "input.h5::/volume", "-o", "earlier.h5", "--force", "--compress", "gzip"],
    "group": [*RULEBOOK, "-o", "input.h5::/rulebook"],
    "compressed group": [*RULEBOOK, "-o", "earlier.h5::/more", "--compress", "gzip"],
}
MOUNT = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=512k none "$0" && exec "$@"']
"""Runs a command with a small disk on a folder. Only that command sees the disk."""


def digests(folder):
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("template")
    with h5py.File(folder / "input.h5", "w") as file:
        file["coords"] = example("regular-pairs").coords[:40]
        file["coords"].attrs["spatial_shape"] = GRID
        file.create_dataset("volume", data=np.ones((300, 300), bool), compression="gzip")
    voxtool.save(example("coalesce"), folder / "earlier.h5")
    return folder


def meet(fault, job, template, folder, prefix=()):
    """The runs that failed, the files before any run, and the files after one that succeeded."""
    script = Path(__file__).with_name("faults.py")
    command = [*prefix, sys.executable, script, fault, template, folder, *JOBS[job], "-q", "--device", "cpu"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    *failed, last = map(json.loads, done.stdout.splitlines())
    assert len(failed) >= 2
    assert last["files"] != digests(template)
    if not prefix:
        assert verify(folder / JOBS[job][JOBS[job].index("-o") + 1]).ok
    return failed, digests(template), last["files"]


@pytest.mark.parametrize("job", ["new", "plain", "compressed", "streamed", "group"])
def test_a_kill_before_each_write(job, template, tmp_path):
    (*failed, renamed), before, after = meet("kill", job, template, tmp_path)
    assert renamed["files"] == after  # Only the folder's sync was left to do.
    for run in failed:
        assert run["code"] == -signal.SIGKILL
        assert {name: value for name, value in run["files"].items() if name[0] != "."} == before
        assert (run["rerun"]["code"], run["rerun"]["files"]) == (0, after)


@pytest.mark.parametrize("job", ["compressed", "group"])
def test_a_request_to_stop_before_each_write(job, template, tmp_path):
    failed, before, after = meet("terminate", job, template, tmp_path)
    for run in failed:
        assert (run["code"], run["message"].strip()) == (143, "Interrupted.")
        assert run["files"] in (before, after)


def assert_clean_refusals(failed, before, cause):
    for run in failed:
        assert (run["code"], run["files"]) == (1, before)
        assert cause in run["message"]
        assert len(run["message"].splitlines()) <= 3


@pytest.mark.parametrize("job", ["plain", "compressed", "group"])
@pytest.mark.parametrize(
    ("fault", "cause"), [("no-space", "No space left"), ("size-limit", "File too large")]
)
def test_each_write_fails(fault, cause, job, template, tmp_path):
    failed, before, _ = meet(fault, job, template, tmp_path)
    assert_clean_refusals(failed, before, cause)


@pytest.mark.parametrize("job", JOBS)
def test_a_real_full_disk(job, template, tmp_path):
    prefix = [*MOUNT, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("may not mount a file system")
    failed, before, _ = meet("full-disk", job, template, tmp_path, prefix)
    assert_clean_refusals(failed, before, "No space left")
