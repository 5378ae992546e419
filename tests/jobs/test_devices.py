"""Which device `auto` takes."""

import subprocess
import sys

import h5py
import numpy as np
import pytest

from tests.helpers.batches import write_frames
from tests.helpers.running import SAMPLES, succeed
from voxtool.backends.device import Device
from voxtool.inputs.address import Address
from voxtool.jobs import devices
from voxtool.jobs.conv import ConvJob
from voxtool.jobs.estimates import gpu_saving, likely_gpu_saving
from voxtool.jobs.network import NetworkJob
from voxtool.jobs.nonzero import NonzeroJob
from voxtool.jobs.rulebook import RulebookJob
from voxtool.jobs.run import run_job

COMMANDS = [
    "rulebook input.h5 --kernel 3 3 3",
    "network points.h5 --preset second-kitti",
    "voxelize points.h5 --voxel-size 0.1",
    "coalesce duplicates.h5",
    "nonzero volume.h5",
    "triu-indices 100 100",
    "batch rulebook input.h5 --kernel 3",
    "stats points.h5 --preset second-kitti",
]
WATCHED = """
import sys
from voxtool.backends import device, driver
from voxtool.cli import main

device.driver_version = driver.driver_version = lambda: sys.exit("The driver was asked.")
for number, line in enumerate(sys.argv[2:]):
    assert main(line.split() + ["-o", f"{sys.argv[1]}/{number}"] * (not line.startswith("stats"))) == 0
assert "cupy" not in sys.modules
"""


def test_small_work_touches_neither_the_driver_nor_cupy_and_says_why(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", WATCHED, tmp_path, *COMMANDS], cwd=SAMPLES, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("cpu (quicker than opening a GPU") == len(COMMANDS)


@pytest.fixture
def events(monkeypatch):
    """What is asked of a GPU, for which the CPU stands in."""
    seen = []
    monkeypatch.setattr(devices, "start_opening", lambda name: seen.append("opening"))
    monkeypatch.setattr(devices, "choose_device", lambda name: seen.append("chosen") or Device(None))
    return seen


@pytest.mark.parametrize("job", [RulebookJob(kernel=(3,), subm=True), NetworkJob(preset="second-kitti")])
def test_the_gpu_is_chosen_for_millions_of_voxels_and_not_for_one_frame(job, events):
    for voxels, expected in ((60_000, []), (4_000_000, ["opening", "chosen"])):
        devices.quicker_device("auto", likely_gpu_saving(job, 16 * voxels))
        assert events == expected


@pytest.mark.parametrize(("share", "expected"), [(0.9, []), (1.1, ["opening", "opening", "chosen"])])
def test_the_gpu_opens_early_only_for_work_that_will_go_to_it(events, share, expected):
    devices.anticipate("auto", share * devices.OPENING_SECONDS)
    devices.quicker_device("auto", share * devices.OPENING_SECONDS)
    assert events == expected


@pytest.mark.parametrize(("side", "expected"), [(550, False), (1024, True)])
def test_only_a_very_large_volume_goes_to_the_gpu(tmp_path, events, side, expected):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("volume", [side] * 3, np.uint8, chunks=True)[0, 0, 0] = 1
    job = NonzeroJob()
    devices.quicker_device("auto", gpu_saving(job, job.read(Address(tmp_path / "in.h5")).data))
    assert ("chosen" in events) == expected


def test_a_narrow_convolution_of_one_frame_stays_on_the_cpu_and_a_wide_one_does_not(tmp_path, events):
    succeed("rulebook", SAMPLES / "input.h5", "--kernel 3 --device cpu -o", book := tmp_path / "book.h5")
    features, weights = tmp_path / "features.npy", tmp_path / "weights.npy"
    for channels, expected in ((32, False), (256, True)):
        np.save(features, np.zeros((44_626, channels), np.float16))
        np.save(weights, np.zeros((27, channels, channels), np.float16))
        job = ConvJob(weights=str(weights), features=str(features))
        events.clear()
        devices.quicker_device("auto", gpu_saving(job, job.read(Address(book)).data))
        assert ("chosen" in events) == expected


@pytest.mark.parametrize(("name", "opening_seconds"), [("cuda", 600), ("auto", 1e-9)])
def test_the_gpu_opens_before_the_input_is_read(tmp_path, monkeypatch, events, name, opening_seconds):
    read = RulebookJob.read
    monkeypatch.setattr(RulebookJob, "read", lambda *arguments: events.append("read") or read(*arguments))
    monkeypatch.setattr(devices, "OPENING_SECONDS", opening_seconds)
    run_job(RulebookJob(kernel=(1,)), Address(SAMPLES / "input.h5"), Address(tmp_path / "out.h5"), name)
    assert (events[:2], events[-1]) == (["opening", "read"], "chosen")


@pytest.mark.usefixtures("events")
def test_a_dataset_or_one_large_file_goes_to_the_gpu():
    assert devices.dataset_device("auto", [0] * 100, float) == "auto"
    assert devices.dataset_device("auto", [0, 5], float) == "auto"
    assert devices.dataset_device("cuda", [0], float) == "cuda"
    assert devices.dataset_device("auto", [0] * 99, float).name == "cpu"


@pytest.mark.gpu
def test_auto_says_why_it_took_the_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "OPENING_SECONDS", 1e-9)
    frame = write_frames(tmp_path / "in", 1)[0]
    summary = succeed("rulebook", frame, "--kernel 3 --subm -o", tmp_path / "out.h5")
    assert (summary["device"], summary["device_reason"]) == (
        "cuda:0",
        "quicker than the CPU for this much work",
    )
    assert succeed("batch rulebook", frame, "--kernel 3 -o", tmp_path / "out")["devices"] == ["cuda:0"]


def test_shuffled_rows_count_for_more(tmp_path):
    job, rows, savings = RulebookJob(kernel=(3,), subm=True), np.argwhere(np.ones((1, 9, 9, 9))), []
    for order in (rows, rows[::-1]):
        np.save(tmp_path / "in.npy", order)
        savings.append(gpu_saving(job, job.read(Address(tmp_path / "in.npy")).data))
    assert 0 < 1.5 * savings[0] < savings[1]


OWN_PROCESS = """
import sys
from voxtool.backends import driver
from voxtool.cli import main

driver.open_in_background = lambda gpu: print("Opening", gpu, "numpy" in sys.modules)
main()
"""


@pytest.mark.parametrize(
    ("flags", "opened"),
    [
        ("--device cuda:3", ["Opening 3 False"]),
        ("--device=cuda", ["Opening 0 False"]),
        ("--device cuda --device cpu", []),
        ("--device cuda --workers 2", []),
        ("", []),
    ],
)
def test_a_gpu_that_is_named_opens_during_the_imports(flags, opened):
    command = [sys.executable, "-c", OWN_PROCESS, "stats", *flags.split()]
    assert subprocess.run(command, capture_output=True, text=True).stdout.splitlines() == opened


@pytest.mark.gpu
def test_stats_spares_cupy_the_import_of_ml_dtypes_but_leaves_it_to_others():
    pytest.importorskip("ml_dtypes")
    code = "import sys, voxtool.cli; assert not voxtool.cli.main() and 'ml_dtypes' not in sys.modules"
    words = ["stats", "points.h5", "--preset", "second-kitti", "--device", "cuda"]
    subprocess.run([sys.executable, "-c", f"{code}; import ml_dtypes", *words], cwd=SAMPLES, check=True)
