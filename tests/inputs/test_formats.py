"""NumPy, raw, PLY, PCD and LAS files."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.helpers.input_files import WRITERS, lzf, random_points
from tests.helpers.making import POINTS, VOXELS, read, refusal, same, text
from tests.helpers.spellings import MESH


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("count", [1, 300])
def test_every_format_gives_the_same_points(name, count):
    kept = 4
    if ".la" in name:
        pytest.importorskip("laspy")
        kept = 3
    WRITERS[name](Path(name), points := random_points(count))
    found = read(name, as_points=True)
    same(found.coords[:, :kept], points[:, :kept])
    assert found.precision == ("float64" if name.endswith(("las", "laz", "csv", "xyz")) else "float32")


@pytest.mark.parametrize("name", ["rows.h5", "rows.npy", "rows.npz", "little.ply"])
def test_contents_count_for_more_than_the_suffix(name):
    WRITERS[name](Path(name), POINTS)
    same(read(shutil.move(name, "renamed.bin"), as_points=True).coords, POINTS)


def test_numpy_orders_and_structured_arrays():
    np.save("in.npy", np.asfortranarray(VOXELS.astype(">i8")))
    same(read("in.npy").coords, VOXELS)
    np.save("in.npy", np.rec.fromarrays(VOXELS.T, names="batch,z,y,x"))
    same(read("in.npy").coords, VOXELS)
    np.savez("in.npz", indices=VOXELS, features=np.arange(6), spatial_shape=[20, 21, 22])
    found = read("in.npz")
    assert (found.spatial_shape, found.source) == ((20, 21, 22), "in.npz::/indices")
    same(found.features, np.arange(6))


class Touch:
    def __reduce__(self):
        return open, ("unpickled", "w")


def test_nothing_is_unpickled():
    np.save("in.npy", np.array([Touch()]))
    np.savez("in.npz", coords=np.array([Touch()]))
    np.savez("beside.npz", coords=VOXELS, settings=np.array([Touch()]))
    assert "pickled" in refusal("in.npy")
    assert "pickled" in refusal("in.npz")
    same(read("beside.npz").coords, VOXELS)
    assert not Path("unpickled").exists()


def test_the_width_of_raw_rows():
    for name, options, width in (("a.bin", {}, 4), ("a.pcd.bin", {}, 5), ("a.bin", {"width": 7}, 7)):
        POINTS.tofile(name)
        found = read(name, as_points=True, **options)
        same(found.coords, POINTS.reshape(-1, width))
        assert f"width {width}" in found.description
    assert "4, 5, 7, 8, 10, 14 would fit" in refusal("a.bin", width=3)


def test_a_ply_mesh_with_elements_on_both_sides_of_its_vertices():
    expected = [[0.5, 1.5, 2.5, 255], [3.5, 4.5, 5.5, 0]]
    body = "3 0 1 0\n1 0\n35.0\n0.5 1.5 2.5 255\n\n3.5 4.5 5.5 0 \n7\n"
    same(
        read(text((MESH.format("ascii") + body).replace("\n", "\r\n"), "in.ply"), as_points=True).coords,
        expected,
    )
    vertices = np.array([tuple(row) for row in expected], ">f8,>f8,>f8,u1").tobytes()
    body = b"\3" + bytes(12) + b"\1" + bytes(4) + bytes(8) + vertices + bytes(4)
    same(
        read(text(MESH.format("binary_big_endian").encode() + body, "in.ply"), as_points=True).coords,
        expected,
    )


def test_a_bad_ply_value_is_reported_with_its_line():
    body = "3 0 1 0\n1 0\n35.0\n0.5 1.5 2.5 255\n3.5 oops 5.5 0\n7\n"
    assert "Line 20, field 2: 'oops'" in refusal(text(MESH.format("ascii") + body, "in.ply"), as_points=True)


PCD = "# .PCD v.5\nVERSION .5\nFIELDS x y z _ rgb n\nSIZE 4 4 4 1 4 2\n"
PCD += "TYPE F F F U {} I\nCOUNT 1 1 1 4 1 2\nPOINTS 2\nDATA {}\n"


def test_pcd_padding_colours_and_counts():
    records = np.zeros(2, "<f4,<f4,<f4,4u1,<u4,(2,)<i2")
    records[0] = (0.5, 1.5, 2.5, 9, 0x00102030, (-1, 2))
    records[1] = (np.nan, 0, 0, 9, 0x00405060, (3, 4))
    expected = [[0.5, 1.5, 2.5, 16, 32, 48, -1, 2], [np.nan, 0, 0, 64, 80, 96, 3, 4]]
    planes = b"".join(records[name].tobytes() for name in ("f0", "f1", "f2", "f4", "f5"))
    rows = "0.5 1.5 2.5 0 0 0 0 {} -1 2\nnan 0 0 0 0 0 0 {} 3 4\n"
    files = [
        PCD.format("U", "ascii") + rows.format(*records["f4"]),
        PCD.format("F", "ascii") + rows.format(*map(str, records["f4"].view("f4"))),
        PCD.format("F", "binary").encode() + records.tobytes() + bytes(100),
        PCD.format("F", "binary_compressed").encode() + compressed(lzf(planes), len(planes)),
    ]
    for contents in files:
        same(read(text(contents, "in.pcd"), as_points=True).coords, expected)


def compressed(packed, size):
    return np.array([len(packed), size], "<u4").tobytes() + packed


@pytest.mark.parametrize("size", [8, 23, 25, 400])
def test_compressed_pcd_points_of_the_wrong_length(size):
    header = b"FIELDS x y z\nPOINTS 2\nDATA binary_compressed\n"
    assert "damaged" in refusal(text(header + compressed(lzf(bytes(size)), 24), "in.pcd"))


def test_a_header_that_miscounts():
    contents = "FIELDS x y z\nPOINTS {}\nDATA ascii\n1 2 3\n4 5 6\n"
    assert "says 3 points, but it has 2.\nIt may be truncated" in refusal(text(contents.format(3), "in.pcd"))
    assert "says 1 point, but 1 more" in refusal(text(contents.format(1), "in.pcd"))


def test_las_keeps_float64_and_its_other_fields():
    laspy = pytest.importorskip("laspy")
    cloud = laspy.create(point_format=6, file_version="1.4")
    cloud.add_extra_dim(laspy.ExtraBytesParams("normal", "3f4"))
    cloud.header.offsets, cloud.header.scales = np.array([0, 6259000, 0.0]), np.full(3, 0.1)
    cloud.x, cloud.y, cloud.z = np.array([[1, 2], [6259242.8, 6259243.2], [3, 4]])
    cloud.gps_time, cloud.return_number = [1e9 + 0.5, 2], [1, 3]
    cloud.write("in.laz")
    found = read("in.laz", as_points=True)
    named = dict(zip(found.attrs["feature_names"], found.coords.T, strict=True))
    np.testing.assert_allclose(named["y"], [6259242.8, 6259243.2], rtol=1e-15)
    assert (named["gps_time"][0], named["return_number"][1], named["normal_2"][0]) == (1e9 + 0.5, 3, 0)


def test_a_laz_chunk_size_is_not_trusted():
    pytest.importorskip("laspy")
    WRITERS["compressed.laz"](Path("in.laz"), points := random_points(9))
    usual, vast = (size.to_bytes(4, "little") for size in (50_000, 2**32 - 2))
    data = Path("in.laz").read_bytes()
    assert usual in data
    same(read(text(data.replace(usual, vast, 1), "in.laz"), as_points=True).coords[:, :3], points[:, :3])


def test_las_without_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "laspy", None)
    assert "'formats' extra" in refusal(text(b"LASF" + bytes(400), "in.las"))


@pytest.mark.parametrize("colour", ["4808000", "4.808e+06", str(np.uint32(4808000).view(np.float32))])
@pytest.mark.parametrize("header", ["FIELDS x y z rgb\nPOINTS 1\nDATA ascii", "x y z rgb"])
def test_a_float_colour_holds_a_number_or_its_bits(header, colour):
    name = text(f"{header}\n1.5 2 3 {colour}\n", "in.pcd" if "DATA" in header else "in.txt")
    same(read(name, as_points=True).coords, [[1.5, 2, 3, 0x49, 0x5D, 0x40]])


def test_a_float_column_that_is_no_packed_colour_stays():
    same(read(text("x y z rgb\n1.5 2 3 0.25\n"), as_points=True).coords, [[1.5, 2, 3, 0.25]])


def test_an_opaque_colour_printed_as_an_integer_in_a_float_field():
    name = text(f"FIELDS x y z rgb\nPOINTS 1\nDATA ascii\n1.5 2 3 {0xFF495D41}\n", "in.pcd")
    same(read(name, as_points=True).coords, [[1.5, 2, 3, 0x49, 0x5D, 0x41]])
