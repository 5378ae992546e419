"""Inputs that cannot fit are refused, with the numbers, before memory is taken."""

import re
import resource
import subprocess
import sys

import pytest

from tests.helpers.input_files import write_oversized

SCRIPT = """
import sys
from voxtool.cli import main
for path in sys.argv[1:]:
    assert main(["rulebook", path, "--kernel", "3", "--device", "cpu"]) == 1
print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory limit and /proc")
def test_refusals_under_a_2_gib_cap(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    paths = write_oversized(tmp_path)
    run = subprocess.run(
        [sys.executable, "-c", SCRIPT, *paths],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30)),
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    for path, message in zip(paths, run.stderr.split("Error: ")[1:], strict=True):
        assert path.name in message
        assert re.search(r"needs [\d.]+ GiB of host memory, but|rows exceed the limit", message), message
    assert int(run.stdout) < 300 << 10
    assert sorted(tmp_path.iterdir()) == paths
