"""Gzipped inputs, alone and in folders."""

import gzip
import tempfile
from pathlib import Path

import numpy as np
import pytest

import voxtool
from tests.helpers.input_files import WRITERS, random_points
from tests.helpers.making import POINTS, read, refusal, same, text
from tests.helpers.running import succeed


def packed(name):
    """Gzip a file in place."""
    data = gzip.compress(Path(name).read_bytes())
    Path(name).unlink()
    return text(data, f"{name}.gz")


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_but_hdf5(name):
    if ".la" in name:
        pytest.importorskip("laspy")
    WRITERS[name](Path(name), random_points(300))
    plain = read(name, as_points=True)
    if name.endswith(".h5"):
        assert "gzipped HDF5" in refusal(packed(name), True)
    else:
        assert read(packed(name), as_points=True).source_checksum == plain.source_checksum


@pytest.mark.parametrize("module", ["parquet", "feather"])
def test_tables(module):
    arrow, writer = pytest.importorskip("pyarrow"), pytest.importorskip(f"pyarrow.{module}")
    write = getattr(writer, "write_feather", None) or writer.write_table
    write(arrow.table(dict(zip("xyzi", POINTS.T, strict=True))), f"in.{module}")
    same(voxtool.read(packed(f"in.{module}")).points, POINTS)


def test_the_name_inside_counts_for_widths_and_labels():
    POINTS.tofile("a.pcd.bin")
    np.arange(56, dtype="<u4").tofile("a.pcd.label")
    packed("a.pcd.label")
    found = voxtool.read(packed("a.pcd.bin"), labels="{stem}.label.gz")
    same(found.points, POINTS.reshape(56, 5))
    same(found.labels, np.arange(56))


def test_contents_count_for_more_than_the_suffix():
    data = b"x,y,z\n1.5,2,3\n"
    joined = gzip.compress(data[:9]) + gzip.compress(data[9:])
    for contents, name in ((data, "in.csv.gz"), (gzip.compress(data), "in.csv"), (joined, "IN.CSV.GZ")):
        same(voxtool.read(text(contents, name)).points, [[1.5, 2, 3]])
    points = np.frombuffer(b"\x1f\x8b\x08\x41" + POINTS.tobytes()[4:], "<f4").reshape(-1, 4)
    same(voxtool.read(text(points.tobytes(), "in.bin"), width=4).points, points)


def test_damage_is_refused_and_leaves_nothing(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    data = gzip.compress(random_points(3000).tobytes(), 0)
    assert "truncated" in refusal(text(data[:-20], "in.bin.gz"), True)
    assert "CRC" in refusal(text(data[:9000] + b"?" + data[9001:], "in.bin.gz"), True)
    assert "empty" in refusal(text(gzip.compress(b""), "in.bin.gz"), True)
    assert "Unpack it first" in refusal(text(data, "in.tar.gz"), True)
    assert not list(scratch.iterdir())


def test_a_folder_of_gzipped_scans():
    Path("scans").mkdir()
    for number in range(3):
        random_points(300, number).tofile(f"scans/{number}.bin")
        packed(f"scans/{number}.bin")
    random_points(300, 2).tofile("scans/2.bin")
    packed(text("P0: 1 2 3\n", "scans/settings.txt"))
    succeed("voxelize scans/0.bin.gz --voxel-size 1 --device cpu")
    succeed("batch voxelize scans -o out --voxel-size 1 --device cpu")
    assert sorted(file.name for file in Path("out").glob("*.h5")) == [f"{n}.voxelize.h5" for n in range(3)]
    same(voxtool.load("scans/0.voxelize.h5").coords, voxtool.frames("out")[0].coords)
    with pytest.warns(voxtool.VoxtoolWarning, match="settings.txt.gz"):
        same([frame.points for frame in voxtool.frames("scans")], [random_points(300, n) for n in range(3)])
