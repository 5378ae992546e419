import shutil

import pytest

from tests.helpers.running import SAMPLES


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def samples(tmp_path):
    """The sample files, copied into the working folder."""
    for name in ("input", "points", "duplicates", "volume", "weights"):
        shutil.copy(SAMPLES / f"{name}.h5", tmp_path)


@pytest.fixture
def device(backend):
    return f"--device {backend.name}"
