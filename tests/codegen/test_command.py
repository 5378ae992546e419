"""`voxtool compile` needs no GPU, and its C builds without warnings."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.helpers.generated import STRICT, call, cmake_mock_options, cuda_include
from tests.helpers.running import ROOT, SAMPLES, refuse, succeed, voxtool
from tests.helpers.small_model import GRID, save_small_model

SIZES = "--points 1000 --capacity 500"
COMPILE = f"compile model.h5 -o out --arch 87 {SIZES}"


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_small_model("model.h5")


@pytest.fixture
def nvrtc(request):
    if request.config.getoption("--emulate-gpu"):
        pytest.skip("needs the real NVRTC")
    return pytest.importorskip("cupy", reason="needs the extra cuda12 or cuda13").cuda.nvrtc


@pytest.fixture
def architectures(nvrtc):
    return [87, 120] if 120 in nvrtc.getSupportedArchs() else [87]


def test_it_compiles_as_c_and_as_cpp_for_several_cards(architectures):
    flags = " ".join(f"--arch {each}" for each in architectures)
    summary = succeed(f"compile model.h5 -o out/c --name Net_2 {SIZES} {flags}")
    assert summary["files"] == ["Net_2.h", "Net_2.c", "Net_2_example.c", "CMakeLists.txt"]
    assert sorted(summary["files"]) == sorted(path.name for path in Path("out/c").iterdir())
    assert summary["architectures"] == architectures
    assert summary["arrays"][0] == {"name": "outputs/scores/features", "dtype": "float16", "shape": [500, 5]}
    for language in ("gcc -std=c99 -Wconversion", "g++ -x c++ -std=c++11"):
        options = [*language.split(), *STRICT, "-O2", "-isystem", cuda_include()]
        call(*options, "-c", "out/c/Net_2.c", "out/c/Net_2_example.c")
        symbols = [line.split()[-2:] for line in call("nm", "-g", "Net_2.o").splitlines()]
        assert all(name.startswith("Net_2_") for kind, name in symbols if kind != "U")
        assert not any(name.startswith("cuda") for _, name in symbols)  # Those would be the runtime's.


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")
def test_cmake_builds_the_example_and_serves_another_project(nvrtc):
    succeed(COMPILE)
    succeed(f"compile model.h5 -o other --arch 87 {SIZES} --name other")
    driver = cmake_mock_options(".")
    Path("CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.16)\nproject(node CXX)\nadd_subdirectory(out)\n"
        "add_subdirectory(other)\nadd_executable(node node.cpp)\ntarget_link_libraries(node model other)\n"
    )
    Path("node.cpp").write_text(
        '#include "model.h"\n#include "other.h"\n'
        "int main() { model_instance* a; other_instance* b;\n"
        "return model_create(&a, 0) != MODEL_OTHER_GPU || other_create(&b, 0) != OTHER_OTHER_GPU; }\n"
    )
    for source, folder in ("out", "alone"), (".", "joined"):
        call("cmake", "-S", source, "-B", folder, *driver)
        call("cmake", "--build", folder)
    environment = {"LD_LIBRARY_PATH": str(Path.cwd())}
    call("joined/node", env=environment)
    done = subprocess.run(
        ["alone/model_example", "scan.bin"], capture_output=True, text=True, env=environment
    )
    assert "compiled only for sm_87" in done.stderr


def test_the_manuals_function_compiles(nvrtc):
    succeed(COMPILE)
    Path("run.c").write_text(re.search(r"```c\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.S)[1])
    call("gcc", "-std=c99", *STRICT, "-Iout", "-c", "run.c")


def test_names_from_the_file_stay_text(nvrtc):
    names = ['a"; int hacked; "', "??= \\ @NAME@ model_x *é"]
    save_small_model("named.h5", names=names, layer="x\\")
    succeed(COMPILE.replace("model.h5", "named.h5"), "--name net")
    assert all(path.read_bytes().isascii() for path in Path("out").iterdir())
    call("gcc", "-std=c99", *STRICT, "-isystem", cuda_include(), "-c", "out/net.c")
    compiled = Path("net.o").read_bytes()
    for text in (f"outputs/{names[0]}/coords", f"outputs/{names[1]}/dense", "x\\"):
        assert text.encode() + b"\0" in compiled


def test_it_replaces_only_the_same_text(nvrtc):
    succeed(COMPILE)
    run = voxtool(COMPILE)
    assert run.code == 0
    assert "\narray 4  outputs/map/dense: float16 [1, 8, 8, 8, 8]\n" in run.out
    Path("out/model.h").unlink()
    with open("out/model_example.c", "a") as file:
        file.write("// Mine.\n")
    assert "model_example.c: It exists" in refuse(COMPILE)
    succeed(COMPILE, "--force")
    assert "Mine" not in Path("out/model_example.c").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--arch 8", "no architecture 8"),
        ("--arch sm_87", "whole numbers"),
        ("--name 2d", "not a letter"),
        ("--name a;b", "not a letter"),
        ("--name features", "system header"),
        ("--points 0", "--points"),
        (f"--points {2**31}", "limit"),
        ("--capacity 0", "capacity"),
    ],
)
def test_bad_flags(flags, message):
    assert message in refuse(COMPILE, flags, code=2)


def test_files_that_cannot_be_compiled():
    save_small_model("open.h5", {"dims": 3, "voxel_size": [1, 1, 1], "shape": [16] * 3})
    save_small_model("round.h5", GRID | {"cylindrical": True, "range": [0, -3, 0, 16, 3, 16]}, ["output"])
    save_small_model("offset.h5", GRID | {"xyz": "offset"})
    succeed("voxelize", SAMPLES / "points.h5", "--voxel-size 1 -o voxels.h5")
    damaged = np.fromfile("model.h5", "u1")
    damaged[: len(damaged) // 2].tofile("cut.h5")
    messages = {"open": "a range", "round": "cylindrical", "offset": "xyz", "voxels": "no model", "cut": ""}
    for name, message in messages.items():
        found = refuse(COMPILE.replace("model.h5", f"{name}.h5"))
        assert f"{name}.h5" in found
        assert message in found


def test_a_folder_that_is_a_file(nvrtc):
    Path("out").write_text("mine")
    assert "Cannot write out" in refuse(COMPILE)
