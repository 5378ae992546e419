"""Every kernel compiles with NVRTC, which needs no GPU, for the oldest, the measured and the newest cards."""

import errno
import re
import runpy
import subprocess
import sys
import zlib
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

if not find_spec("cupy"):  # The lists of kernels import it.
    pytest.skip("needs the extra cuda12 or cuda13", allow_module_level=True)
import_module("voxtool.backends.cuda")  # Imported before this, CuPy could take another CUDA's NVRTC.

TESTS = Path(__file__).parents[1]
PACKAGE = TESTS.parent / "voxtool"
KERNELS = [
    kernel for path in sorted(TESTS.rglob("kernels.py")) for kernel in runpy.run_path(str(path))["KERNELS"]
]


@pytest.fixture
def compiler(request):
    if request.config.getoption("--emulate-gpu"):
        pytest.skip("needs the real NVRTC")
    from voxtool.backends.cuda import compiler

    return compiler


def compiled(compiler, *kernel_and_card):
    *kernel, architecture = kernel_and_card
    return compiler.compile_kernels([compiler.KernelSpec(*kernel)], architecture)[0]


def test_no_kernel_is_missing_from_the_lists():
    declared = {
        (str(path.relative_to(PACKAGE)), name)
        for path in PACKAGE.rglob("*.cu")
        for name in re.findall(r"__global__\s+void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)", path.read_text())
    }
    assert declared == {(path, name.partition("<")[0]) for path, name, *_ in KERNELS}


@pytest.mark.parametrize("architecture", [75, 90, 120], ids="sm_{}".format)
@pytest.mark.parametrize(
    "kernel", KERNELS, ids=lambda kernel: f"{kernel[1]}-{zlib.crc32(repr(kernel).encode()):x}"
)
def test_compiles(compiler, kernel, architecture):
    binary = compiled(compiler, *kernel, architecture)
    assert binary.image.startswith(b"\x7fELF")
    assert binary.symbol.encode() in binary.image


def test_the_cache_is_used_and_a_damaged_entry_is_replaced(compiler, monkeypatch, tmp_path):
    from voxtool.core import progress

    monkeypatch.setattr(compiler, "cache_folder", lambda: tmp_path)
    kernel, started = ("backends/cuda/tables/tables.cu", "table_mask", "", 90), []
    with progress.listening(lambda task, done, total: started.append(task) if done == 0 else None):
        first = compiled(compiler, *kernel)
        assert compiled(compiler, *kernel) == first
        assert started == [compiler.COMPILING]
        (entry,) = tmp_path.iterdir()
        entry.write_bytes(entry.read_bytes()[:-1])
        assert compiled(compiler, *kernel) == first
        assert len(started) == 2


def test_an_entry_of_another_user_or_of_another_kernel_is_not_run(compiler, monkeypatch, tmp_path):
    entry, other, binary = tmp_path / "a.kernel", tmp_path / "b.kernel", compiler.Binary("symbol", b"code")
    compiler._write_cached(entry, binary)
    assert compiler._read_cached(entry) == binary
    other.write_bytes(entry.read_bytes())
    assert compiler._read_cached(other) is None
    monkeypatch.setattr("os.geteuid", lambda: entry.stat().st_uid + 1)
    assert compiler._read_cached(entry) is None


def test_cupy_gets_its_own_nvrtc_whatever_else_is_installed(compiler):
    program = "from voxtool.backends.cuda.probe import *; print(cupy_cuda_version()[0], nvrtc_version()[0])"
    built_for, compiles_with = subprocess.check_output([sys.executable, "-c", program]).split()
    assert compiles_with == built_for
    assert compiler.nvrtc.getVersion()[0] == int(built_for)  # So that these tests compile with it too.


def test_a_card_newer_than_the_compiler_gets_ptx(compiler):
    assert b".entry" in compiled(compiler, "backends/cuda/tables/tables.cu", "table_mask", "", 990).image


def test_a_card_older_than_the_compiler_is_refused(compiler):
    with pytest.raises(compiler.DeviceError, match="sm_35"):
        compiled(compiler, "backends/cuda/tables/tables.cu", "table_mask", "", 35)


def test_a_cache_that_cannot_be_written_keeps_no_partial_file(compiler, monkeypatch, tmp_path):
    def full(*paths):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(compiler, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr("os.replace", full)
    assert compiled(compiler, "backends/cuda/tables/tables.cu", "table_mask", "", 90).image
    assert not list(tmp_path.iterdir())
