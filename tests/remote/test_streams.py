"""File objects."""

import io
import os
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

import voxtool

SCAN = "scans/a/0.npy"


@pytest.mark.parametrize("compress", ["none", "gzip"])
def test_save_and_load(compress):
    result, stream = voxtool.voxelize(np.load(SCAN), 1), io.BytesIO()
    stream.write(b"before")
    voxtool.save(result, stream, compress=compress)
    voxtool.save(result, "a.h5", compress=compress)
    assert stream.getvalue() == b"before" + Path("a.h5").read_bytes()
    stream.seek(len(b"before"))
    assert np.array_equal(voxtool.load(stream).coords, result.coords)
    assert not stream.closed


def test_read_goes_by_the_first_bytes_or_the_name():
    points = np.load(SCAN)
    assert np.array_equal(voxtool.read(io.BytesIO(Path(SCAN).read_bytes())).points, points)
    with zipfile.ZipFile("scans.zip", "w") as archive:
        archive.writestr("velodyne/0.bin", points.tobytes())
    with zipfile.ZipFile("scans.zip") as archive, archive.open("velodyne/0.bin") as member:
        assert np.array_equal(voxtool.read(member).points, points)


def test_errors_name_the_stream():
    with pytest.raises(voxtool.FileError, match=r"^file object: Its format is not known"):
        voxtool.read(io.BytesIO(bytes(64)))
    with open(SCAN, "rb") as stream:
        with pytest.raises(voxtool.FileError, match=r"^0\.npy: This is not an HDF5 file"):
            voxtool.load(stream)
        with pytest.raises(voxtool.OptionError, match="'wb'"):
            voxtool.save(voxtool.voxelize(np.load(SCAN), 1), stream)
    with pytest.raises(voxtool.OptionError, match="'rb'"):
        voxtool.read(io.StringIO("1 2 3"))


def test_clearing_up_copies_spares_a_cache_under_tmpdir(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (cache := tmp_path / f"voxtool-{os.geteuid()}").mkdir(0o700)
    (cache / "switch").mkdir()
    voxtool.save(voxtool.voxelize(np.load(SCAN), 1), io.BytesIO())
    assert (cache / "switch").is_dir()
