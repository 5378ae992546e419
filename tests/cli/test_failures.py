"""Errors, signals and the terminal."""

import errno
import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.helpers.running import refuse, start, succeed, voxtool, write
from voxtool.backends.device import choose_device
from voxtool.core import progress
from voxtool.core.progress import COMPILING
from voxtool.core.warnings import warn
from voxtool.jobs.rulebook import RulebookJob

CudaError = type("CUDADriverError", (RuntimeError,), {"__module__": "cupy_backends.cuda.api.driver"})


@pytest.fixture
def computing(monkeypatch):
    """`computing(action)` runs `action` in the middle of `rulebook in.h5`."""
    write("in.h5", coords=[[4, 4, 4]])
    compute = RulebookJob._compute

    def insert(action):
        monkeypatch.setattr(RulebookJob, "_compute", lambda *arguments: (action(), compute(*arguments))[1])

    return insert


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (MemoryError("Unable to allocate 9 TiB"), "Unable to allocate 9 TiB"),
        (OSError(errno.EIO, "Input/output error"), "Input/output error"),
        (CudaError("CUDA_ERROR_LAUNCH_FAILED: launch failure\n" * 20), "--device cpu"),
        (KeyError("odd"), "VOXTOOL_DEBUG=1"),
    ],
)
def test_any_failure_is_two_lines(computing, error, cause):
    def fail():
        raise error

    computing(fail)
    run = voxtool("rulebook in.h5 --kernel 3 --json")
    assert (run.code, run.out, len(run.err.splitlines())) == (1, "", 2)
    assert run.err.startswith("Error: in.h5: ")
    assert cause in run.err
    assert os.listdir() == ["in.h5"]


def test_debugging_shows_the_exception(computing, monkeypatch):
    computing(lambda: 1 / 0)
    monkeypatch.setenv("VOXTOOL_DEBUG", "1")
    with pytest.raises(Exception, match="ZeroDivisionError"):
        voxtool("rulebook in.h5 --kernel 3")


READERS = [
    "rulebook --kernel 3",
    "network --preset second-kitti",
    "voxelize --voxel-size 1",
    "coalesce",
    "nonzero",
    "conv --weights in.h5",
    "stats --preset second-kitti",
    "info",
    "plot -o out.png",
]


@pytest.mark.parametrize("command", READERS)
def test_unreadable_inputs_are_named(command):
    if command.startswith("plot"):
        pytest.importorskip("matplotlib")
    whole = write("in.h5", coords=[[4, 4, 4]]).read_bytes()
    assert "absent.h5" in refuse(command, "absent.h5")
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
    for content, cause in [(b"", "empty"), (pointer, "LFS"), (whole[:900], "truncated")]:
        Path("in.h5").write_bytes(content)
        message = refuse(command, "in.h5")
        assert "in.h5" in message
        assert cause in message


def test_a_small_file_that_declares_10_tib():
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("coords", (10 * 2**36, 4), "int32", chunks=(16, 4))[0] = 1
    assert "in.h5" in refuse("rulebook in.h5 --kernel 3")


def test_cuda_never_falls_back(monkeypatch):
    write("in.h5", coords=[[4, 4, 4]])
    refuse("rulebook in.h5 --kernel 3 --device cuda:999")
    monkeypatch.setattr("voxtool.jobs.devices.OPENING_SECONDS", 0)
    automatic, summary = choose_device("auto"), succeed("rulebook in.h5 --kernel 3")
    assert summary["device"] == automatic.name
    assert automatic.gpu is not None or summary["device_reason"] == automatic.reason


def test_names_are_printed_as_typed():
    path = write("[bold]a:smile:.h5", **{"[/x]": [[4, 4, 4]]})
    for command in ("info", "rulebook --kernel 3 -o out.h5"):
        out = voxtool(command, path).out
        assert "[bold]a:smile:.h5" in out
        assert "[/x]" in out
    assert "[bold]a:smile:.h5::/[/x]" in voxtool("info out.h5").out


@pytest.mark.parametrize(("name", "shown"), [("\x1b[2J.h5", r"\x1b[2J.h5"), ("\udcff.h5", r"\udcff.h5")])
def test_control_characters_and_stray_bytes_are_escaped(name, shown):
    assert shown in refuse("coalesce", name)
    write(name, coords=[[4, 4, 4]])
    assert shown in voxtool("coalesce", name).out
    assert succeed("coalesce", name)["input"] == name


def test_compiling_is_announced_once_unless_quiet(computing):
    computing(lambda: [progress.report(COMPILING, done, 1) for done in (0, 1, 0, 1)])
    assert voxtool("rulebook in.h5 --kernel 3 --json").err.count(COMPILING) == 1
    run = voxtool("rulebook in.h5 --kernel 3 -q")
    assert (run.code, run.out, run.err) == (0, "", "")


@pytest.mark.real_gpu
def test_only_a_first_gpu_run_compiles(tmp_path):
    write("in.h5", coords=[[4, 4, 4]])
    environment = {**os.environ, "VOXTOOL_CACHE_DIR": str(tmp_path / "cache")}
    errors = [
        start("rulebook in.h5 --kernel 3 --device cuda", env=environment).communicate()[1] for _ in "12"
    ]
    assert [text.count(COMPILING) for text in errors] == [1, 0]


def test_progress_goes_to_a_terminals_stderr():
    screen, terminal = pty.openpty()
    environment = {**os.environ, "TERM": "xterm"}
    process = start("triu-indices 2500 2500 -o out.h5 --json --device cpu", stderr=terminal, env=environment)
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as stream, suppress(OSError):
        while part := stream.read(4096):
            shown += part
    assert process.communicate()[0].startswith('{"command": "triu-indices"')
    assert b"Writing" in shown


def test_a_closed_pipe_or_a_full_stdout_is_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    process = start("--help", stdout=writer)
    os.close(writer)
    assert (process.communicate()[1], process.returncode) == ("", 1)
    with open("/dev/full", "w") as full:
        process = start("--help", stdout=full)
    assert (len(process.communicate()[1].splitlines()), process.returncode) == (2, 1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_in_mid_write_keeps_the_earlier_output(number):
    Path("out.h5").write_text("earlier")
    process = start("triu-indices 100000 100000 --compress gzip -o out.h5 --force --device cpu")
    try:
        while len(os.listdir()) < 2 and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(number)
        out, err = process.communicate(timeout=60)
    finally:
        process.kill()
    assert (process.returncode, out, err.strip()) == (128 + number, "", "Interrupted.")
    assert os.listdir() == ["out.h5"]
    assert Path("out.h5").read_text() == "earlier"


@pytest.mark.parametrize(("disposition", "code"), [(signal.SIG_IGN, 0), (signal.SIG_DFL, 129)])
def test_a_hangup_stops_a_command_unless_it_runs_under_nohup(computing, disposition, code):
    computing(lambda: signal.raise_signal(signal.SIGHUP))
    earlier = signal.signal(signal.SIGHUP, disposition)
    try:
        assert voxtool("rulebook in.h5 --kernel 3 --device cpu").code == code
    finally:
        signal.signal(signal.SIGHUP, earlier)


def test_a_warning_is_one_line_that_names_the_file_and_flags(computing):
    computing(lambda: [warn("Odd.", lambda option: f"Use {option('shift', True)}.") for _ in range(2)])
    run = voxtool("rulebook in.h5 --kernel 3 --json")
    assert run.json["warnings"] == ["in.h5: Odd. Use --shift."]
    assert run.err == "Warning: in.h5: Odd. Use --shift.\n"


STUBBORN = """
import signal, sys, time
from voxtool.cli import main
from voxtool.jobs.rulebook import RulebookJob

class Swallower:
    def __del__(self):  # Python discards what a finalizer raises, as it does in h5py's callbacks.
        signal.raise_signal(signal.SIGINT)
        time.sleep(600)

def compute(*_):
    Swallower()
    try:
        time.sleep(600)
    finally:
        time.sleep(0.3)
        print("cleaned up")

RulebookJob._compute = compute
sys.exit(main("rulebook in.h5 --kernel 3 --device cpu".split()))
"""


def test_a_swallowed_interrupt_comes_again_but_spares_the_clean_up():
    write("in.h5", coords=[[4, 4, 4]])
    done = subprocess.run([sys.executable, "-c", STUBBORN], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr.strip()) == (130, "cleaned up\n", "Interrupted.")


FORGED = "a\nError: forged\r\x1b[2J"


@pytest.mark.parametrize(
    "command",
    [
        "voxelize NAME --voxel-size=1",
        "rulebook in.npy --kernel=3 --features NAME",
        "rulebook in.npy --kernel=3 -o NAME",
        "rulebook in.npy NAME --kernel=3",
        "network in.npy --config NAME",
        "batch voxelize NAME -o out --voxel-size=1",
        "stats NAME --preset second-kitti",
        "stats NAME in.npy --preset second-kitti",
        "verify NAME",
        "info NAME",
        "plot NAME -o out.png",
    ],
)
def test_a_files_name_cannot_forge_a_line(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    np.save("in.npy", np.int32([[0, 1, 2, 3]]))
    (name := Path(f"{FORGED}.h5")).write_bytes(b"\x00 not HDF5")
    run = voxtool(*(name if word == "NAME" else word for word in command.split()))
    shown = run.out + run.err
    assert r"a\nError: forged\r\x1b[2J" in shown
    assert not any(line.strip().startswith("Error: forged") for line in shown.splitlines())
