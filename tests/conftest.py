import os
import runpy
import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.helpers")

from tests.helpers.backend import Backend  # noqa: E402
from tests.helpers.passed import PassedTests  # noqa: E402
from voxtool.backends.device import choose_device  # noqa: E402

ROOT = Path(__file__).parents[1]
EMULATOR = ROOT / "tests" / "emulator"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--emulate-gpu", action="store_true", help="run the CUDA kernels on the CPU (needs g++)")
    parser.addoption(
        "--passed",
        type=Path,
        metavar="FILE",
        help="leave out the tests that FILE lists, and add to it those that pass",
    )


@pytest.hookimpl(trylast=True)
def pytest_configure(config):
    # Kernels are cached with pytest's own files, never in the user's cache.
    keeps = config.pluginmanager.has_plugin("cacheprovider")
    kernels = config.cache.mkdir("kernels") if keeps else Path(tempfile.mkdtemp(prefix="voxtool-tests-"))
    os.environ.update(VOXTOOL_CACHE_DIR=str(kernels), CUPY_CACHE_DIR=str(kernels / "cupy"))
    if file := config.getoption("--passed"):
        config.pluginmanager.register(PassedTests(file))
    paths = [str(ROOT)]
    if config.getoption("--emulate-gpu"):
        sys.path.insert(0, str(EMULATOR))
        runpy.run_path(str(EMULATOR / "sitecustomize.py"))
        paths.insert(0, str(EMULATOR))
    # Commands that tests start must see the same package, and the same GPU.
    os.environ["PYTHONPATH"] = os.pathsep.join([*paths, *filter(None, [os.environ.get("PYTHONPATH")])])


@cache
def _automatic_device():
    return choose_device("auto")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("real_gpu"):
            item.add_marker("gpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and _automatic_device().gpu is None:
        pytest.skip(f"needs a GPU: {_automatic_device().reason}")
    if item.get_closest_marker("real_gpu") and item.config.getoption("--emulate-gpu"):
        pytest.skip("needs a real GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], scope="session")
def backend(request):
    return Backend(request.param)


@pytest.fixture(scope="session")
def real_data():
    """`real_data(name)` is a public data file in $VOXTOOL_TEST_DATA; the test skips without it."""

    def find(name):
        folder = os.environ.get("VOXTOOL_TEST_DATA")
        if not folder or not Path(folder, name).exists():
            pytest.skip(f"needs {name} in $VOXTOOL_TEST_DATA")
        return Path(folder, name)

    return find
