"""Building the C that `voxtool compile` writes, for the real driver or for the emulator's."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EMULATOR = Path(__file__).parents[1] / "emulator"
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Werror"]


def call(*command, **options):
    """The output of a program that must succeed."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def cuda_include():
    """The folder of NVIDIA's cuda.h, in its wheel or in the toolkit."""
    headers = [header for root in sys.path for header in Path(root).glob("nvidia/*/include/cuda.h")]
    headers += Path("/usr/local/cuda/include").glob("cuda.h")
    return headers[0].parent if headers else pytest.skip("needs cuda.h, which the extra cuda13 brings")


def mock_driver(folder):
    """Build the emulator's driver in `folder`, and give its path."""
    library = Path(folder, "libcuda.so").absolute()
    call(
        "g++", "-shared", "-fPIC", "-isystem", cuda_include(), EMULATOR / "driver.cpp", "-o", library, "-ldl"
    )
    return library


def cmake_mock_options(folder):
    """What makes CMake link to the emulator's driver, which is built in `folder`."""
    return f"-DCUDA_DRIVER_INCLUDE_DIR={cuda_include()}", f"-DCUDA_DRIVER_LIBRARY={mock_driver(folder)}"


def real_driver():
    """The path of the driver, which this process must have loaded. It need not be where a linker looks."""
    return re.search(r"/\S*/libcuda\.so\S*", Path("/proc/self/maps").read_text())[0]


def build(program, folder, main, driver=None):
    """Compile `folder/model.c` as C, and link it with a `main` in C or C++."""
    options, compiled = [*STRICT, "-isystem", cuda_include(), "-I", folder], Path(folder, "model.o")
    call("gcc", "-std=c99", *options, "-c", Path(folder, "model.c"), "-o", compiled)
    libraries = [driver or real_driver(), "-pthread"]
    call("gcc" if Path(main).suffix == ".c" else "g++", *options, main, compiled, "-o", program, *libraries)
    return program
