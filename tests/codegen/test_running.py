"""The generated C gives `load_model`'s bits, on a GPU or on the emulator's driver."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import voxtool
from tests.helpers.generated import build, call, mock_driver
from tests.helpers.running import succeed
from tests.helpers.small_model import GRID, save_small_model

pytestmark = pytest.mark.gpu

POINTS, VOXELS, COARSE = 300, 200, 120
LAYER = 'down"); abort(); ??= \\ %n é'
OVERFLOW, BAD_COUNT = -1, -2


def in_cells(cells, count):
    """So many points, with at least one in each of these cells."""
    rng = np.random.default_rng(count)
    corners = np.resize(cells, (count, 3))
    return rng.permutation(np.c_[corners + 0.9 * rng.random((count, 3)), rng.random(count)]).astype("f4")


BLOCK = np.argwhere(np.ones((5, 7, 7)))
APART = 2 * np.argwhere(np.ones((8, 8, 8)))
"""Cells that each reach one coarse voxel of their own."""
FRAMES = [
    (in_cells(BLOCK[:VOXELS], POINTS), None),
    (in_cells(BLOCK[:50], POINTS + 1), ("points", POINTS + 1, POINTS)),
    (in_cells(APART[:COARSE], 150), None),
    (in_cells(BLOCK[: VOXELS + 1], 250), ("input", VOXELS + 1, VOXELS)),
    (in_cells(BLOCK[:9], 0), None),
    (in_cells(APART[: COARSE + 1], 130), (LAYER, COARSE + 1, COARSE)),
    (np.r_[in_cells(BLOCK[:9], 20), np.float32([[np.nan, 1, 1, 1], [99, 1, 1, 1]])], None),
]
"""Each frame, and its overflow. Full, one over and empty frames take turns, so that each must clean up."""


class Generated:
    """A model, its C and the programs that use it."""

    def __init__(self, request, folder, *flags, **model):
        import cupy

        self.folder, self.classes = folder, "--classes" in flags
        self.model = save_small_model(folder / "model.h5", layer=LAYER, **model)
        capacity = f"[capacity]\ninput = {VOXELS}\n'{LAYER}' = {COARSE}\n"
        (folder / "capacity.toml").write_text(capacity, "utf-8")
        sizes = f"--arch {cupy.cuda.Device().compute_capability} --points {POINTS} --capacity"
        succeed("compile", self.model, "-o", folder, sizes, folder / "capacity.toml", *flags)
        self._driver = [mock_driver(folder)] if request.config.getoption("--emulate-gpu") else []

    def program(self, source):
        path = self.folder / source.stem
        return path if path.exists() else build(path, self.folder, source, *self._driver)

    def check(self, folder, mode, threads, frames, *wrapper):
        """Run the frames, and then a negative count."""
        for number, (points, _) in enumerate(frames):
            points.tofile(folder / f"{number}.points")
        counts = [*(len(points) for points, _ in frames), -1]
        call(*wrapper, self.program(Path(__file__).with_name("runner.cpp")), mode, threads, folder, *counts)
        loaded = voxtool.load_model(self.model, device="cuda")
        for number, (points, overflow) in enumerate(frames):
            expected = None if overflow else loaded(points, classes=self.classes)
            for prefix in (f"{thread}-{number}" for thread in range(threads)):
                lines = (folder / f"{prefix}.status").read_text("utf-8").splitlines()
                if overflow:
                    assert lines == list(map(str, (OVERFLOW, 1, *overflow)))
                    continue
                assert lines[:2] == ["0", "0"]
                found = {}
                for output, (name, dtype, *shape) in enumerate(line.split("\t") for line in lines[2:]):
                    found[name] = dtype, tuple(map(int, shape)), (folder / f"{prefix}.{output}").read_bytes()
                assert found == arrays_of(expected)
        assert (folder / f"0-{len(frames)}.status").read_text().split() == [str(BAD_COUNT), "1"]


def arrays_of(result, group=""):
    found = {}
    for name, each in (result.outputs or {}).items():
        found |= arrays_of(each, f"outputs/{name}/")
    for name, array in vars(result).items():
        if isinstance(array, np.ndarray):
            found[group + name] = array.dtype.name, array.shape, array.tobytes()
    return found


@pytest.fixture(scope="module")
def generated(request, tmp_path_factory):
    return Generated(request, tmp_path_factory.mktemp("generated"))


@pytest.mark.parametrize(("mode", "threads"), [("stream", 1), ("graph", 2)])
def test_frames_that_are_empty_full_and_one_over(generated, tmp_path, mode, threads):
    generated.check(tmp_path, mode, threads, FRAMES)


@pytest.mark.real_gpu
def test_many_instances_and_frames_at_once(generated, tmp_path):
    generated.check(tmp_path, "stream", 6, FRAMES * 10)


@pytest.mark.real_gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("mode", ["stream", "graph"])
def test_under_the_sanitizer(generated, tmp_path, mode):
    sanitizer = "compute-sanitizer", "--error-exitcode=1", "--leak-check=full", "--padding=256"
    generated.check(tmp_path, mode, 2, FRAMES, *sanitizer)


def test_a_parent_layer_and_a_layer_onto_the_input(request, tmp_path):
    generated = Generated(request, tmp_path, searched=True)
    generated.check(tmp_path, "graph", 1, [FRAMES[0], FRAMES[5], FRAMES[6]])
    on_cpu, on_gpu = (
        voxtool.load_model(generated.model, device=device)(FRAMES[0][0]).outputs["scores"].features
        for device in ("cpu", "cuda")
    )
    np.testing.assert_allclose(on_gpu, on_cpu, atol=0.03)


def test_classes_of_capped_voxels(request, tmp_path):
    generated = Generated(request, tmp_path, "--classes", names=["output"], grid=GRID | {"max_voxels": 150})
    generated.check(tmp_path, "stream", 1, [(FRAMES[3][0], None), FRAMES[1], FRAMES[2]])


@pytest.mark.real_gpu
def test_wide_layers_on_sorted_tables(request, tmp_path):
    Generated(request, tmp_path, width=128, rows=200_000).check(tmp_path, "stream", 2, FRAMES)


def test_grouped_layers(request, tmp_path):
    Generated(request, tmp_path, groups=(8, 2)).check(tmp_path, "graph", 1, FRAMES[1:3])


def example(generated, points, *arguments, **settings):
    points.tofile(path := generated.folder / "scan.bin")
    command = [generated.program(generated.folder / "model_example.c"), path, *arguments]
    environment = os.environ | {f"DRIVER_{name.upper()}": str(value) for name, value in settings.items()}
    return subprocess.run(command, capture_output=True, encoding="utf-8", env=environment)


def test_the_example(generated, tmp_path):
    done = example(generated, FRAMES[0][0], tmp_path / "out")
    assert done.stdout.startswith(f"0 outputs/scores/features float16 [{VOXELS}, 5]\n"), done.stderr
    expected = voxtool.load_model(generated.model, device="cuda")(FRAMES[0][0]).outputs["scores"].features
    assert (tmp_path / "out0.bin").read_bytes() == expected.tobytes()
    for points, message in [
        (FRAMES[1][0], "more points than --points"),
        (FRAMES[5][0], f"{LAYER} has {COARSE + 1} rows, but room for {COARSE}"),
        (np.zeros(5, "f4"), "whole points"),
    ]:
        done = example(generated, points, allows_leaks=1)
        assert (done.returncode, done.stdout) == (1, "")
        assert message in done.stderr


def test_a_create_that_fails_says_why_and_keeps_nothing(request, generated):
    if not request.config.getoption("--emulate-gpu"):
        pytest.skip("needs the emulator's driver")
    empty = FRAMES[4][0]
    assert "compiled only for sm_90" in example(generated, empty, architecture=87).stderr
    assert "driver is older" in example(generated, empty, version=-1000).stderr
    failures = 0
    while "model_create" in (done := example(generated, empty, fails_at=failures + 1)).stderr:
        assert (done.returncode, done.stderr.splitlines()[1:]) == (1, [])
        assert "out of memory" in done.stderr
        failures += 1
    assert failures > 40
