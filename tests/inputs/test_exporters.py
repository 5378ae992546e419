"""Files as real programs write them. Each holds the same 12 points, one to a voxel."""

import io
import os
import resource
import shlex
import struct
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest

import voxtool
from tests.helpers.input_files import lzf
from tests.helpers.making import read, read_with_warnings, refusal, same, text
from tests.helpers.running import voxtool as command

POINTS = np.float32([[x + 0.25, y + 0.5, z + 0.75] for z in range(2) for y in range(2) for x in range(3)])
FOUR = np.c_[POINTS, np.full(12, 7)].astype("<f4")
SIX = np.c_[POINTS, np.tile([200, 120, 40], (12, 1))].astype("<f4")
BINARY = "binary_little_endian"


def rows(values):
    return "".join(" ".join(f"{value:g}" for value in row) + "\n" for row in values)


def ply(count=12, encoding="ascii", note="", extra=""):
    axes = "".join(f"property float {axis}\n" for axis in "xyz")
    return f"ply\nformat {encoding} 1.0\n{note}element vertex {count}\n{axes}{extra}end_header\n"


def pcd(counts, encoding="binary"):
    return f"FIELDS x y z _ i\nSIZE 4 4 4 1 4\nTYPE F F F U F\nCOUNT {counts}\nPOINTS 12\nDATA {encoding}\n"


def las(points=POINTS, withheld=0, version="1.2", compress=False, count=None):
    laspy = pytest.importorskip("laspy")
    header = laspy.LasHeader(point_format=1 if version == "1.2" else 6, version=version)
    header.scales = [0.01] * 3
    cloud = laspy.LasData(header)
    cloud.x, cloud.y, cloud.z = points.astype("f8").T
    cloud.withheld = np.arange(len(points)) >= len(points) - withheld
    if version == "1.4":
        cloud.evlrs = laspy.vlrs.vlrlist.VLRList([laspy.VLR("notes", 1, "", bytes(500))])
    cloud.write(stream := io.BytesIO(), do_compress=compress)
    data = bytearray(stream.getvalue())
    if count is not None:
        struct.pack_into(*(("<I", data, 107) if version == "1.2" else ("<Q", data, 247)), count)
    return data


def early_laz():
    """Compressed point by point, with no chunks and no table of them."""
    data = las(compress=True)
    (start,) = struct.unpack_from("<I", data, 96)
    (table,) = struct.unpack_from("<q", data, start)
    data[data.index(b"laszip encoded") + 52] = 1
    return data[:start] + data[start + 8 : table]


def npy(array):
    np.lib.format.write_array(stream := io.BytesIO(), array, (3, 0))
    return stream.getvalue()


def npz(array):
    np.savez(stream := io.BytesIO(), array)
    return stream.getvalue()


WITH_LISTS = "".join(f"{x} {y} {z} {n % 3} {'5 ' * (n % 3)}9\n" for n, (x, y, z) in enumerate(POINTS))
BINARY_LISTS = b"".join(p.tobytes() + bytes([n % 3]) + bytes(n % 3 * 4) + b"\t" for n, p in enumerate(POINTS))
LISTS = "property list uchar int views\nproperty uchar red\n"
FACE = "element face 1\nproperty list uchar int vertex_indices\n"
TRIANGLE = b"\3" + np.array([0, 1, 2], "<i4").tobytes()
SPACED = "".join(f"289 81{x:.3f};4 320 97{y:.3f};17{z:.3f}\n" for x, y, z in POINTS).replace(".", ",")
CASES = {
    "count_0.pcd": (pcd("1 1 1 0 1").encode() + FOUR.tobytes() + bytes(256), "", ""),
    "count_0_unpadded.pcd": (pcd("1 1 1 0 1").encode() + FOUR.tobytes(), "", ""),
    "count_0_ascii.pcd": (pcd("1 1 1 0 1", "ascii") + rows(FOUR), "", ""),
    "all_counts_0.pcd": (pcd("0 0 0 0 0", "ascii") + rows(np.c_[FOUR, FOUR[:, 3]]), "", ""),
    "six_wide.bin": (SIX.tobytes(), "--width 6", ""),
    "doubles.bin": (FOUR.astype("<f8").tobytes(), "--bin-dtype float64", ""),
    "flat.npy": (npy(FOUR.ravel()), "--width 4", ""),
    "names.npy": (npy(np.rec.fromarrays(FOUR.T, names="東,北,高,é")), "--columns 東,北,高", ""),
    "spaced_thousands.csv": ("x;y;z\n" + SPACED, "", ""),
    "whole_first_row.xyz": ("0 1 2\n" + rows(POINTS[1:] + np.float32([0, 1, 2])), "--no-header", ""),
    "carriage_returns.ply": (ply(encoding=BINARY).replace("\n", "\r").encode() + POINTS.tobytes(), "", ""),
    "carriage_returns_ascii.ply": ((ply() + rows(POINTS)).replace("\n", "\r"), "", ""),
    "decimal_commas.ply": (ply() + rows(POINTS).replace(".", ","), "", ""),
    "bare_comment.ply": (ply(note="Made by some exporter\n") + rows(POINTS), "", ""),
    "capitals.ply": (ply().upper().replace("VERTEX", "Vertices") + rows(POINTS), "", ""),
    "empty_element.ply": (ply(note="element material 2\n") + "\n\n" + rows(POINTS), "", ""),
    "vertex_list.ply": (ply(extra=LISTS) + WITH_LISTS, "", ""),
    "vertex_list_binary.ply": (ply(encoding=BINARY, extra=LISTS).encode() + BINARY_LISTS, "", ""),
    "one_more_word.ply": (ply() + rows(POINTS) + "end\n", "", ""),
    "bool.ply": (ply(extra="property bool picked\n") + rows(POINTS).replace("\n", " True\n"), "", ""),
    "bool_binary.ply": (
        ply(encoding=BINARY, extra="property bool picked\n").encode()
        + b"".join(point.tobytes() + b"\1" for point in POINTS),
        "",
        "",
    ),
    "more_faces.ply": (ply(extra=FACE) + rows(POINTS) + "3 0 1 2\n3 1 2 3\n", "", ""),
    "mesh_binary.ply": (ply(encoding=BINARY, extra=FACE).encode() + POINTS.tobytes() + TRIANGLE, "", ""),
    "mixed_mesh_binary.ply": (
        ply(encoding=BINARY, extra=FACE.replace("1", "2")).encode()
        + POINTS.tobytes()
        + TRIANGLE
        + b"\4"
        + bytes(16),
        "",
        "",
    ),
    "blank_first_line.ply": ("\n" + ply() + rows(POINTS), "", ""),
    "mesh.ply": (ply(extra=FACE) + rows(POINTS) + "3 0 1 2\n", "", ""),
    "last_line_end.ply": (ply(encoding=BINARY).encode() + POINTS.tobytes() + b"\r\n", "", ""),
    "padded.npy": (npy(POINTS) + bytes(48), "", ""),
    "flat.npz": (npz(FOUR.ravel()), "--width 4", ""),
    "windows_nan.ply": (ply(13) + rows(POINTS) + "1.#QNAN 1.#QNAN 1.#QNAN\n", "", ""),
    "bad_unused_column.txt": (rows(SIX)[:-2] + "\x100\n", "--columns 0,1,2 --features ''", ""),
    "bad_unused_column.ply": (
        ply(extra="property uchar red\n") + rows(FOUR)[:-2] + "\x10\n",
        "--features ''",
        "",
    ),
    "withheld.las": (lambda: las(np.r_[POINTS, [[9, 9, 9]]], withheld=1), "", ""),
    "withheld.laz": (lambda: las(np.r_[POINTS, [[9, 9, 9]]], 1, "1.4", True), "", ""),
    "all_withheld.las": (lambda: las(withheld=12), "--keep-withheld", ""),
    "count_0.las": (lambda: las(count=0), "", "count is 0"),
    "count_0_with_records_after.las": (lambda: las(version="1.4", count=0), "", "count is 0"),
    "early.laz": (early_laz, "", ""),
}


@pytest.mark.parametrize("name", CASES)
def test_an_ordinary_file_gives_its_twelve_voxels(name):
    contents, options, warning = CASES[name]
    options += " --labels classification" * (".la" in name)
    text(contents() if callable(contents) else contents, name)
    run = command("voxelize", name, "--voxel-size 1 -o out.h5 --device cpu", *shlex.split(options))
    assert run.code == 0, run.err
    found = voxtool.load("out.h5")
    same(found.coords[:, 1:], list(np.ndindex(2, 2, 3)))
    assert (warning in run.err, "Warning" in run.err) == (True, bool(warning)), run.err


def packed_pcd(count, values):
    packed = lzf(values.T.tobytes())
    header = f"FIELDS x y z\nPOINTS {count}\nDATA binary_compressed\n".encode()
    return header + struct.pack("<II", len(packed), values.nbytes) + packed


def zipped(data):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("points.npy", data)
    return stream.getvalue()


CAMERA = "element camera 1\nproperty float focal\n"
MORE_POINTS = {
    "ascii.ply": ply(9) + rows(POINTS),
    "mesh.ply": ply(9, extra=FACE) + rows(POINTS) + "3 0 1 2\n",
    "binary.ply": ply(9, BINARY).encode() + POINTS.tobytes(),
    "camera.ply": ply(9, BINARY, extra=CAMERA).encode() + POINTS.tobytes() + b"\0\0\1\1",
    "ascii.pcd": "FIELDS x y z\nPOINTS 9\nDATA ascii\n" + rows(POINTS),
    "binary.pcd": b"FIELDS x y z\nPOINTS 9\nDATA binary\n" + POINTS.tobytes(),
    "compressed.pcd": packed_pcd(9, POINTS),
    "rows.npy": npy(POINTS[:9]) + POINTS[9:].tobytes(),
    "rows.npz": zipped(npy(POINTS[:9]) + POINTS[9:].tobytes()),
    "plain.las": lambda: las(count=9),
    "records_after.las": lambda: las(version="1.4", count=9),
    "layered.laz": lambda: las(version="1.4", compress=True, count=9),
}


@pytest.mark.parametrize("name", MORE_POINTS)
def test_points_past_the_count_are_read_or_skipped_only_as_asked(name):
    contents = MORE_POINTS[name]
    message = refusal(text(contents() if callable(contents) else contents, name), True)
    assert "says 9 points, but 3 more" in message
    assert "--extra-points read if those are points too, or --extra-points skip" in message
    same(read(name, True, extra_points="read").coords[:, :3], POINTS)
    same(read(name, True, extra_points="skip").coords[:, :3], POINTS[:9])
    assert command("voxelize", name, "--voxel-size 1 -o out.h5 --device cpu --extra-points read").code == 0


MORE_BYTES = {
    "bytes.ply": ply(encoding=BINARY).encode() + POINTS.tobytes() + b"\1" * 50,
    "mesh.ply": ply(encoding=BINARY, extra=FACE).encode() + POINTS.tobytes() * 2 + TRIANGLE,
    "lists.ply": ply(encoding=BINARY, extra=LISTS).encode() + BINARY_LISTS * 2,
    "twice.pcd": packed_pcd(12, POINTS) * 2,
    "twice.npy": npy(POINTS) + npy(POINTS + 5),
    "pointwise.laz": lambda: las(np.r_[POINTS, POINTS * 9], compress=True, count=12),
    "chunks.laz": lambda: las(np.tile(POINTS, (5000, 1)), compress=True, count=12),
}


@pytest.mark.parametrize("name", MORE_BYTES)
def test_what_cannot_be_counted_as_points_can_only_be_skipped(name):
    contents = MORE_BYTES[name]
    text(contents() if callable(contents) else contents, name)
    for choice in (None, "read"):
        assert "give --extra-points skip" in refusal(name, True, extra_points=choice)
    same(read(name, True, extra_points="skip").coords[:, :3], POINTS)


def test_faces_are_not_taken_for_vertices():
    contents = ply(13, extra="property uchar red\n" + FACE) + rows(FOUR) + "3 0 1 2\n"
    assert "not what its header describes" in refusal(text(contents, "in.ply"), True)


def test_a_ply_list_of_one_length_is_a_feature():
    extra = "property list uchar float colour\n"
    ascii_rows = rows(np.insert(SIX, 3, 3, axis=1))
    binary_rows = b"".join(row[:3].tobytes() + b"\3" + row[3:].tobytes() for row in SIX)
    for contents in (ply(extra=extra) + ascii_rows, ply(12, BINARY, extra=extra).encode() + binary_rows):
        found = voxtool.read(text(contents, "in.ply"))
        same(found.points, SIX)
        assert found.feature_names[3:] == ["colour_0", "colour_1", "colour_2"]


def test_what_follows_a_list_is_still_read():
    for name in ("vertex_list.ply", "vertex_list_binary.ply"):
        same(voxtool.read(text(CASES[name][0], name)).points, np.c_[POINTS, np.full(12, 9)])
    assert "Line 10" in refusal(text(ply(extra=LISTS) + rows(FOUR), "in.ply"), True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("style", ["{!s}", "{:.3f}", "{:.12f}"])
def test_map_coordinates_keep_their_digits_though_declared_as_singles(dtype, style):
    points = (POINTS / 5 + np.array([289_000, 4_320_000, 0])).astype(dtype)
    body = "".join(" ".join(map(style.format, row)) + "\n" for row in points)
    found = voxtool.read(text(ply() + body, "in.ply"), as_points=True)
    assert found.precision == dtype
    np.testing.assert_allclose(found.points, points, rtol=0, atol=1e-6)


def test_a_misspelt_declaration_is_no_comment():
    assert "line 7 of its header" in refusal(
        text(ply(extra="propety float w\n") + rows(FOUR), "in.ply"), True
    )


def test_withheld_points_are_counted_and_keep_their_rows():
    found = voxtool.read(text(las(withheld=2), "in.las"), labels="withheld")
    assert "2 withheld points dropped" in found.description
    same(np.isnan(found.points[:, :3]).all(1), found.labels == 1)
    same(voxtool.read("in.las", keep_withheld=True).points[:, :3], POINTS)


@pytest.mark.parametrize("name", ["in.las", "in.laz"])
def test_a_large_las_file_is_read_in_pieces(name):
    laspy = pytest.importorskip("laspy")
    points = np.random.default_rng(0).integers(0, 9999, (400_000, 3)) / 100
    text(las(points, withheld=70_000, compress=name == "in.laz"), name)
    cloud = laspy.read(name)
    tracemalloc.start()
    found = voxtool.read(name, labels="withheld")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    expected = np.column_stack([cloud[column] for column in found.feature_names])
    expected[-70_000:, :3] = np.nan
    same(found.points, expected)
    same(found.labels, np.arange(400_000) >= 330_000)
    assert "70,000 withheld points" in found.description
    records = cloud.points.array.nbytes * (name == "in.laz")
    assert peak < 1.3 * found.points.nbytes + records


@pytest.mark.parametrize(
    ("name", "contents", "words"),
    [
        ("in.las", lambda: las(count=13), "says 13 points, but it has 12"),
        ("in.las", lambda: las(version="1.4", count=13), "says 13 points, but it has 12"),
        ("in.laz", lambda: las(compress=True, count=0), "point count, 0,"),
        ("in.laz", lambda: las(np.tile(POINTS, (5000, 1)), compress=True, count=12), "point count, 12,"),
        ("in.laz", lambda: las(compress=True, count=60_000), "hold at most"),
        ("in.laz", lambda: early_laz()[:-30], "early kind of LAZ"),
        ("in.ply", ply(13, BINARY).encode() + POINTS.tobytes(), "says 13 points, but it has 12"),
        ("in.ply", ply().replace("end_header\n", "") + rows(POINTS), "line 7 of its header"),
        ("in.ply", (ply() + rows(POINTS)).encode("utf-16"), "not a PLY file"),
        ("in.pcd", "<html>Not found</html>", "not a PCD file"),
    ],
    ids=range(10),
)
def test_a_whole_file_is_not_called_truncated(name, contents, words):
    message = refusal(text(contents() if callable(contents) else contents, name), True)
    assert words in message
    assert "is truncated" not in message


@pytest.mark.parametrize("version", ["1.2", "1.4"])
@pytest.mark.parametrize("size", [2, 900, 50_900])
def test_the_count_of_a_laz_file_is_checked_inside_its_last_chunk(version, size):
    points = np.random.default_rng(0).integers(0, 9999, (size, 3))
    whole = read(text(las(points, 0, version, True), "in.laz"), True)
    np.testing.assert_allclose(whole.coords[:, :3], points)
    assert "--extra-points skip" in refusal(text(las(points, 0, version, True, size - 1), "in.laz"), True)
    same(read("in.laz", True, extra_points="skip").coords, whole.coords[:-1])
    too_many = text(las(points, 0, version, True, size + 1), "in.laz")
    assert f"says {size + 1:,} points, but" in refusal(too_many, True)


def test_an_empty_laz_file():
    assert read_with_warnings(text(las(POINTS[:0], compress=True), "in.laz"), True)[0].coords.shape[0] == 0


def room(rng, count):
    return rng.random((count, 3)) * [6, 5, 2.5] - [3, -1, 1]


def sweep(rng, count):
    """A spinning sensor that fires its 32 lasers in turn."""
    ring, angle, reach = np.arange(count) % 32, np.linspace(0, 6.28, count), rng.uniform(3, 60, count)
    xyz = reach * [np.cos(angle), np.sin(angle), (ring - 24) / 100]
    return np.c_[xyz.T, rng.random(count), ring]


@pytest.mark.parametrize("seed", range(5))
def test_raw_rows_of_another_width_or_type_are_refused(seed):
    rng, count = np.random.default_rng(seed), 2520 + 420 * seed
    scans = [
        (np.c_[room(rng, count), rng.integers(0, 256, (count, 3))], "--width 6"),
        (np.c_[room(rng, count), rng.random((count, 3))], "--width 6"),
        (np.c_[sweep(rng, count)[:, :4], rng.random(count) / 9, np.full(count, -1)], "--width 6"),
        (room(rng, count), "--width 3"),
        (sweep(rng, count), "--width 5"),
        (SIX, "--width 6"),
        (np.c_[sweep(rng, count), rng.random((count, 7)) * [1, 10, 100, 1, 10, 100, 1]], "--width 12"),
    ]
    for values, remedy in scans:
        assert f"Give {remedy}, or --width 4" in refusal(text(values.astype("<f4").tobytes(), "in.bin"), True)
        assert read("in.bin", True, width=4).coords.size == values.size
    points = sweep(rng, count)[:, :4]
    for values in (points, points.astype("f4").astype("f8"), FOUR.astype("f8"), (points * 1000).astype("i4")):
        assert f"--bin-dtype {values.dtype}" in refusal(text(values.tobytes(), "in.bin"), True)
        same(voxtool.read("in.bin", bin_dtype=values.dtype, as_points=True).points, values)
    assert "do not look like float32" in refusal(text(points.astype(">f4").tobytes(), "in.bin"), True)


@pytest.mark.parametrize("count", [1, 2, 3, 6, 12, 30, 210, 2520, 12_600])
def test_true_scans_are_read_in_silence(count):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        colours = rng.integers(0, 2**24, count).astype("u4").view("f4")
        cells = np.array(list(np.ndindex(30, 30, 5 + seed % 5 + 9)))[:count]
        scans = [
            sweep(rng, count),
            sweep(rng, count)[:, :4],
            rng.random((count + 1 - (count % 3 > 0), 4)),  # columns alike, but no whole rows of 3
            rng.normal(size=(count, 5)),
        ]
        scans += [np.c_[room(rng, count), colours], np.c_[cells, np.zeros(len(cells))], np.zeros((count, 4))]
        for values in scans:
            name = "in.bin" if values.shape[1] == 4 else "in.pcd.bin"
            same(read(text(values.astype("<f4").tobytes(), name), True).coords, values.astype("f4"))


@pytest.mark.parametrize("width", [3, 4, 6])
@pytest.mark.parametrize("seed", range(10))
def test_raw_rows_of_like_columns_need_a_width(width, seed):
    values = np.random.default_rng(seed).normal(size=(2052, width))
    values = (values / np.linalg.norm(values, axis=1, keepdims=True)).astype("<f4")
    assert "--width" in refusal(text(values.tobytes(), "in.bin"), True)
    same(read("in.bin", True, width=width).coords, values)


@pytest.mark.parametrize("width", [4, 5, 6, 12])
def test_only_the_coordinates_of_raw_rows_need_to_look_like_floats(width):
    """A dump of a sensor's records has integers and padding among its columns, and zeros for no return."""
    rng = np.random.default_rng(width)
    values = rng.integers(1, 2**20, (3000, width), "u4").view("<f4")
    values[:, :3] = room(rng, 3000) * (rng.random((3000, 1)) < 0.3)
    found = read(text(values.tobytes(), "in.bin"), True, width=None if width == 4 else width)
    same(found.coords, values)


def test_every_part_of_the_real_scans_is_read_in_silence(real_data):
    for source, name, width in (
        ("kitti_000000_full.bin", "a.bin", 4),
        ("nuscenes_lidar_top.pcd.bin", "a.pcd.bin", 5),
    ):
        scan = np.fromfile(real_data(source), "<f4").reshape(-1, width)
        for start in range(0, len(scan) - 2520, 997):
            assert len(read(text(scan[start : start + 2520].tobytes(), name), True).coords) == 2520


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory limit and /proc")
def test_laz_under_a_limit_on_address_space():
    text(las(np.tile(POINTS, (10_000, 1)), compress=True), "in.laz")
    script = f"""
import laspy, lazrs, resource, voxtool.inputs
size = int(next(line for line in open("/proc/self/status") if "VmSize" in line).split()[1]) << 10
for room in (8, 30, 60, 100, 200):
    resource.setrlimit(resource.RLIMIT_AS, (size + (room << 20), {resource.getrlimit(resource.RLIMIT_AS)[1]}))
    try:
        print(len(voxtool.read("in.laz", features="").points))
    except voxtool.LimitError:
        print("refused")
"""
    environment = os.environ | {"RAYON_NUM_THREADS": "64"}
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert (run.returncode, run.stderr) == (0, "")
    assert run.stdout.split() == ["refused"] * 2 + ["120000"] * 3
