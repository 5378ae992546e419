"""A folder that cannot be listed fails alone."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.helpers.batches import CPU, SUBM, contents, report, write_frame
from tests.helpers.running import COMMAND

# Permissions bind root only once it has given up these capabilities.
AS_A_USER = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []


def run(*arguments):
    command = [*AS_A_USER, *COMMAND, *arguments, *CPU, "--json"]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.fixture(autouse=True)
def locked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if AS_A_USER and not (shutil.which("setpriv") and subprocess.run([*AS_A_USER, "true"]).returncode == 0):
        pytest.skip("root reads every folder, and setpriv cannot take that away here")
    for seed, name in enumerate(["a.h5", "a/0.h5", "b/0.h5"]):
        write_frame(Path("in", name), seed)
    (folder := tmp_path / "in/a").chmod(0)
    yield folder
    folder.chmod(0o755)


@pytest.mark.parametrize("inputs", ["in", "in/*", "in/**/*.h5", "in/a in/a.h5 in/b"])
def test_the_rest_of_a_batch_finishes_and_a_rerun_adds_the_folders_files(locked, inputs):
    command, out = ("batch", "rulebook", *inputs.split(), "-o", "out", *SUBM), Path("out")
    done = run(*command)
    assert (done.returncode, json.loads(done.stdout)["failed"]) == (1, 1)
    assert f"{locked}: Cannot list this folder: Permission denied." in done.stderr
    assert sorted(contents(out)) == ["a.rulebook.h5", "b/0.rulebook.h5"]
    assert [line["input"] for line in report(out) if line["status"] != "done"] == [str(locked)]

    locked.chmod(0o755)
    done = run(*command)
    assert (done.returncode, json.loads(done.stdout)["written"]) == (0, 1)
    assert {line["output"]: line["status"] for line in report(out)} == dict.fromkeys(
        ["a.rulebook.h5", "a/0.rulebook.h5", "b/0.rulebook.h5"], "done"
    )


def test_a_batch_of_that_folder_alone_fails_with_the_cause():
    done = run("batch", "rulebook", "in/a", "-o", "out", *SUBM)
    assert (done.returncode, contents(Path("out"))) == (1, {})
    assert "Cannot list this folder" in done.stderr


def test_stats_counts_the_rest():
    done = run("stats", "in", "--preset", "second-kitti")
    found = json.loads(done.stdout)
    assert (done.returncode, found["files"]) == (1, 2)
    assert [failure["file"] for failure in found["failures"]] == ["in/a"]
