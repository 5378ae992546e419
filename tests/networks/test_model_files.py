"""A damaged, newer or edited model file gets a clear error, or else still runs within its buffers."""

import json
import random
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest

import voxtool
from tests.fixtures.test_version_1_models import FOLDER
from tests.helpers.running import voxtool as command
from voxtool.store.results import write_result

POINTS = np.random.default_rng(1).random((20, 4), "f4")


@pytest.fixture
def path(tmp_path):
    return Path(shutil.copy(FOLDER / "several.h5", tmp_path))


def edited(stored, number, **fields):
    entries = [json.loads(line) for line in stored.operations]
    entries[number - 1] |= fields
    return replace(stored, operations=np.array(list(map(json.dumps, entries))))


@pytest.mark.parametrize("name", ["network", "operations", "weights/2.weight"])
def test_a_changed_dataset_is_noticed(path, name):
    with h5py.File(path, "r+") as file:
        file[name][0] = file[name][1]
    with pytest.raises(voxtool.FileError, match="does not match its checksum"):
        voxtool.load_model(path)
    if name == "network":
        with pytest.raises(voxtool.FileError, match="does not match its checksum"):
            voxtool.network(POINTS, config=path)


def test_newer_and_other_files(path, tmp_path):
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = 99
    voxtool.save(voxtool.voxelize(POINTS, 1), tmp_path / "voxels.h5")
    (tmp_path / "cut.h5").write_bytes((FOLDER / "unet.h5").read_bytes()[:3000])
    for name, message in (
        (path, "Upgrade voxtool"),
        ("voxels.h5", "no model"),
        ("cut.h5", "truncated|damaged"),
        ("last.pth", "checkpoint"),
    ):
        with pytest.raises(voxtool.FileError, match=message):
            voxtool.load_model(tmp_path / name)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: edited(m, 2, kind="attention"), "operation 2: .* kind 'attention'.\nUpgrade"),
        (lambda m: edited(m, 2, causal=True), "field 'causal'.\nUpgrade"),
        (lambda m: edited(m, 2, source=5), "no earlier value"),
        (lambda m: edited(m, 2, source=1), "starts from other voxels"),
        (lambda m: edited(m, 2, shape=[64]), "has the shape"),
        (lambda m: replace(m, channels=3), "cannot have the shape"),
        (lambda m: replace(m, output_names=("a", "a", "b")), "its own name"),
        (lambda m: replace(m, usual_rows=(1,)), "each level"),
        (
            lambda m: replace(m, network=np.strings.replace(m.network, "kernel = 3", "kernel = 5")),
            "the shape",
        ),
        (lambda m: replace(m, network=m.network[:3]), "network: There are no layers"),
    ],
)
def test_an_edit_with_new_checksums_is_refused_and_fails_verify(path, change, message):
    voxtool.save(change(voxtool.load(path)), path, force=True)
    with pytest.raises(voxtool.FileError, match=message):
        voxtool.load_model(path)
    assert command("verify", path).code == 1


def test_any_edit_is_refused_or_runs(path, backend):
    """The emulator checks the memory around every buffer."""
    stored, rng, ran = voxtool.load(path), random.Random(0), 0
    entries = [json.loads(line) for line in stored.operations]
    others = [None, -1, 0, 2**31, 1.5, True, "", "float16", "sum", [], [0], [2**40], [[1]], {}]
    for _ in range(400):
        number = rng.randrange(len(entries))
        key = rng.choice(list(entries[number]))
        value = rng.choice(rng.choice([others, [each[key] for each in entries if key in each]]))
        if value == entries[number][key] or (backend.name == "cuda" and key == "dtype"):
            continue
        write_result(edited(stored, number + 1, **{key: value}), path, overwrite="always", sync=False)
        try:
            model = voxtool.load_model(path, device=backend.name)
        except voxtool.FileError:
            continue
        ran += len(model(POINTS).outputs) == 3
    assert ran > 5


def test_loading_needs_no_torch():
    code = "import sys, voxtool; voxtool.load_model('unet.h5')([[0.0] * 4]); print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=FOLDER, capture_output=True, text=True, check=True
    )
    assert "torch" not in done.stdout.split()
