from contextlib import contextmanager

import pytest

from tests.helpers.batches import CPU, SUBM, contents, report, write_frames
from tests.helpers.running import voxtool
from voxtool.backends.device import Device
from voxtool.parallel import InProcess
from voxtool.store.safe import replacing


class Dataset:
    """Frames, and the outputs of a batch that was left alone."""

    count = 60

    def __init__(self, folder):
        self.folder = folder / "in"
        write_frames(self.folder, self.count, voxels=2000)
        assert voxtool(*self.command(folder / "unbroken")[1:]).code == 0
        self.expected = contents(folder / "unbroken")

    def command(self, out, *flags):
        return ["voxtool", "batch", "rulebook", self.folder, "-o", out, *SUBM, *CPU, *flags]

    @contextmanager
    def holding_up(self, out):
        """No batch can finish during the block, because another writer has its last output."""
        last = out / max(self.expected)
        last.parent.mkdir(parents=True)
        with replacing(last) as file:
            file.wanted = False
            yield

    def check(self, out):
        assert contents(out) == self.expected
        lines = [(line["output"], line["status"]) for line in report(out)]
        assert lines == [(name, "done") for name in sorted(self.expected)]


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    return Dataset(tmp_path_factory.mktemp("dataset"))


@pytest.fixture
def quickly(monkeypatch):
    """Batches start no processes."""
    monkeypatch.setattr("voxtool.cli.batch.Processes", lambda _device: InProcess(Device(None)))
