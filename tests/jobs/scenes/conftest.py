import pytest

from voxtool.backends.device import choose_device
from voxtool.parallel import InProcess


@pytest.fixture(autouse=True)
def _small_pieces_in_a_folder(tmp_path, monkeypatch):
    """A few thousand rows are a large scene, and batches start no processes."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("voxtool.inputs.interpret.coordinates.PIECE_ROWS", 257)
    monkeypatch.setattr("voxtool.cli.batch.dataset_device", lambda name, *_: choose_device(name))
    monkeypatch.setattr("voxtool.cli.batch.Processes", InProcess)
