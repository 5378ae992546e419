from pathlib import Path

import h5py
import numpy as np
import pytest

import voxtool as library
from tests.helpers.running import read, refuse, succeed, voxtool, write


def line(cells, size):
    return write("in.h5", {"spatial_shape": [size]}, coords=[[0, cell] for cell in cells])


@pytest.mark.parametrize(
    ("cells", "size", "options", "outputs", "counter", "pairs"),
    [
        ([2, 0, 1], 3, "3 --subm", [2, 0, 1], [2, 3, 2], ["1201202", "2001221"]),
        ([0, 1, 2], 3, "3 --subm --dilation 2", [0, 1, 2], [1, 3, 1], ["00122", "20120"]),
        ([1, 2], 4, "3 --stride 2 --padding 1", [0, 1], [1, 1, 1], ["010", "110"]),
        ([0, 1, 2], 3, "1 --stride 2", [0, 1], [2], ["02", "01"]),
        ([3], 4, "3 --stride 2 --padding 1", [1], [0, 0, 1], ["0", "0"]),
        ([7], 8, "3 --stride 2", [], [0, 0, 0], ["", ""]),
        ([0, 1], 2, "3 --stride 2 --padding 1 --transposed", [0, 1, 2], [1, 2, 1], ["1010", "1021"]),
    ],
)
def test_known_answers(device, cells, size, options, outputs, counter, pairs):
    summary = succeed("rulebook", line(cells, size), "--kernel", options, device)
    stored = read("in.rulebook.h5")
    assert stored["out_indices"][:, 1].tolist() == outputs
    assert stored["counter"].tolist() == counter
    assert ["".join(map(str, rows)) for rows in stored["rulebook"]] == pairs
    assert (summary["voxels_in"], summary["voxels_out"], summary["pairs"]) == (
        len(cells),
        len(outputs),
        sum(counter),
    )


@pytest.mark.parametrize("compress", ["none", "gzip"])
@pytest.mark.parametrize("extra", ["--subm", "--stride 2", "--merge --shift"])
def test_no_rows(device, compress, extra):
    write("in.h5", coords=np.empty((0, 4), np.int32))
    succeed("rulebook in.h5 --kernel 3 3 3 --compress", compress, extra, device)
    assert library.load("in.rulebook.h5").counter.tolist() == [0] * 27
    succeed("verify in.rulebook.h5")


def test_frames_stay_apart_on_a_grid_past_32_bits(device):
    write("in.h5", coords=[[0, 5, 5, 5], [1, 5, 5, 5]])
    summary = succeed("rulebook in.h5 --kernel 3 --subm --shape 2048 2048 1024", device)
    assert (summary["pairs"], summary["frames"], summary["grid"]) == (2, 2, [2048, 2048, 1024])


@pytest.mark.parametrize(
    ("coords", "options", "causes"),
    [
        ([[0, 1]], "--dims 1 --shape 2 --stride 2", ["axis 0"]),
        ([[0, 4], [1, 0]], "--shape 4 4", ["row 0", "--shape"]),
        ([[0, 4], [1, 0]], "--shape 4 4 --merge", ["row 0", "--shape"]),
        ([[2**32 + 1]], "--shape 8", ["4294967297"]),
        ([[5, 5], [6, 6], [5, 5]], "--subm", ["row 2", "--merge"]),
        ([[5, 5], [-1, 6]], "--subm", ["row 1", "--shift"]),
        ([[5, 5], [-1, 6]], "--subm --merge", ["row 1", "--shift"]),
        ([[-5, -5], [-1, -6]], "--subm", ["row 0", "--shift"]),
        ([[-5, -5], [-1, -6]], "--stride 2", ["row 0", "--shift"]),
        ([[-5, -5], [-1, -6]], "--subm --merge", ["row 0", "--shift"]),
        ([[-5, 5], [-1, 6]], "--merge", ["row 0", "--shift"]),
        ([[-5, 5], [-1, 6]], "--stride 2", ["row 0", "--shift"]),
        ([[-(2**63), 0], [2**63 - 1, 0]], "--subm --shift", ["limit"]),
        ([[0.5, 1.5, 2.5]], "--subm", ["--voxel-size"]),
    ],
)
def test_bad_voxels(device, coords, options, causes):
    write("in.h5", coords=coords)
    message = refuse("rulebook in.h5 --kernel 3", options, device)
    assert message.startswith("Error: in.h5")
    assert all(cause in message for cause in causes), message


def test_merge_and_shift(device):
    coords = np.array([[0, 7, 2**40], [0, -2, 2**40 + 1], [0, 7, 2**40]])
    write("in.h5", coords=coords, features=np.float32([[1], [2], [4]]))
    summary = succeed("rulebook in.h5 --kernel 3 3 --subm --merge --shift --layout paddle", device)
    stored = read("in.rulebook.h5")
    assert stored["coords"].tolist() == [[0, 0, 1], [0, 9, 0]]
    assert stored["features"].tolist() == [[2], [5]]
    assert stored["inverse"].tolist() == [1, 0, 1]
    assert stored["shift"].tolist() == summary["shift"] == [-2, 2**40]
    assert stored["rulebook"].dtype == np.int64
    assert (summary["grid"], summary["merged"]) == ([10, 2], 1)

    succeed("rulebook in.h5 --kernel 3 3 --subm --merge --shift --reduce max -o max.h5", device)
    assert read("max.h5")["features"].tolist() == [[2], [4]]


@pytest.mark.parametrize(
    ("command", "stride"),
    [("rulebook --kernel 2 2 --stride 2 --parents", 2), ("network --config net.toml", 6)],
)
def test_a_shift_keeps_each_cells_parents_in_whole_scenes_and_in_tiles(device, command, stride):
    cells = np.unique(np.random.default_rng(0).integers((-7, 3), (9, 20), (150, 2)), axis=0)
    write("in.h5", coords=np.pad(cells, [(0, 0), (1, 0)]))
    layer = '[[layers]]\nname = "by{0}"\nmode = "parent"\nkernel = {0}\nstride = {0}\n'
    Path("net.toml").write_text("[grid]\ndims = 2\n" + layer.format(2) + layer.format(3))
    succeed(command, "in.h5 --shift -o whole.h5", device)
    succeed("batch", command, "in.h5 --shift --tile 7 -o tiles --device cpu")
    expected = np.unique(cells // stride, axis=0)
    for results in ([library.load("whole.h5")], list(library.frames("tiles"))):
        parents, own = [], []
        for result in results:
            shift, last = np.array(result.attrs["shift"]), getattr(result, "layers", {}).get("by3", result)
            np.testing.assert_array_equal(shift, cells.min(0) // stride * stride)
            parents += (last.out_coords[:, 1:] + shift // stride).tolist()
            own += (result.coords[... if result.core is None else result.core][:, 1:] + shift).tolist()
        np.testing.assert_array_equal(np.unique(parents, axis=0), expected)
        assert sorted(own) == cells.tolist()
    if stride == 6:
        counted = library.stats(["in.h5"], config="net.toml", shift=True, device="cpu")
        assert counted.layers[-1].voxels.total == len(expected)


def test_a_merged_sum_that_overflows(device):
    write("in.h5", coords=[[1], [1]], features=np.uint8([200, 100]))
    assert "--reduce" in refuse("rulebook in.h5 --kernel 1 --merge", device)


def test_shift_keeps_a_given_grid_and_adds_to_an_earlier_shift():
    write("in.h5", coords=[[5, 6], [7, 9]])
    assert succeed("rulebook in.h5 --kernel 1 --shift --shape 20 20 -o a.h5")["grid"] == [20, 20]
    assert succeed("rulebook a.h5 --kernel 1 --shift")["shift"] == [5, 6]


@pytest.mark.parametrize("layout", ["pairs", "paddle", "spconv", "table"])
def test_the_file_holds_what_the_function_returns(samples, device, layout):
    succeed("coalesce duplicates.h5 -o in.h5")
    succeed(
        "rulebook in.h5 --kernel 3 1 2 --stride 2 1 1 --padding 1 --dilation 1 1 2 --layout", layout, device
    )
    source, stored = read("in.h5"), read("in.rulebook.h5")
    geometry = {"kernel": (3, 1, 2), "stride": (2, 1, 1), "padding": 1, "dilation": (1, 1, 2)}
    expected = library.rulebook(source["coords"], (8, 16, 16), layout=layout, **geometry)
    for name, array in vars(expected).items():
        if isinstance(array, np.ndarray):
            np.testing.assert_array_equal(stored[name], array, strict=True)
    np.testing.assert_array_equal(stored["features"], source["features"])
    assert succeed("rulebook in.rulebook.h5::/out_indices --kernel 1")["grid"] == list(expected.out_shape)


def test_from_points_in_one_command_or_two(samples, device):
    voxels = "--voxel-size 0.5 --range 0 -20 -3 40 20 1 --max-points 3"
    summary = succeed("rulebook points.h5 --kernel 3 --subm -o one.h5", voxels, device)
    succeed("voxelize points.h5 -o voxels.h5", voxels, device)
    succeed("rulebook voxels.h5 --kernel 3 --subm -o two.h5", device)
    one, two, between = read("one.h5"), read("two.h5"), read("voxels.h5")
    for name in ("coords", "features", "rulebook", "origin", "voxel_size", "axes"):
        np.testing.assert_array_equal(one[name], two[name])
    np.testing.assert_array_equal(one["inverse"], between["inverse"])
    assert sum(summary["dropped"].values()) == (one["inverse"] == -1).sum() > 0


def test_a_2d_result_stays_2d():
    write("in.h5", coords=[[3, 3], [4, 4]])
    succeed("rulebook in.h5 --kernel 3 --padding 1 -o flat.h5")
    assert succeed("rulebook flat.h5::/out_indices --kernel 3")["kernel"] == [3, 3]
    assert "--kernel" in refuse("rulebook flat.h5::/out_indices --kernel 3 3 3 -o other.h5")


def test_the_summary(samples):
    run = voxtool("rulebook input.h5 --kernel 3 3 3 --device cpu")
    lines = dict(line.split("  ", 1) for line in run.out.splitlines())
    book = library.load("input.rulebook.h5")
    assert (run.code, run.err) == (0, "")
    assert lines["device"].strip() == "cpu (as asked)"
    assert "/coords" in lines["read as"]
    assert lines["grid"].strip() == "41 x 1600 x 1408 -> 39 x 1598 x 1406"
    assert lines["voxels"].strip() == f"{book.num_inputs:,} in, {book.num_outputs:,} out"
    assert lines["pairs"].strip() == f"{book.num_pairs:,}"
    assert "input.rulebook.h5" in lines["output"]


BACKBONE = [
    *["3 3 3 --subm", "3 3 3 --stride 2 --padding 1"] * 2,
    *["3 3 3 --subm", "3 3 3 --stride 2 --padding 0 1 1"],
    *["3 3 3 --subm", "3 1 1 --stride 2 1 1"],
]
FRAMES = {
    "kitti_000000_full.bin": (
        "--voxel-size .05 .05 .1 --range 0 -40 -3 70.4 40 1",
        "41 1600 1408",
        [
            (41_281, 234_303),
            (50_539, 142_316),
            (50_539, 678_151),
            (25_233, 172_488),
            (25_233, 415_771),
            (8_595, 82_877),
            (8_595, 146_597),
            (6_332, 11_570),
        ],
    ),
    "nuscenes_lidar_top.pcd.bin": (
        "--voxel-size .1 .1 .2 --range -51.2 -51.2 -5 51.2 51.2 3",
        "41 1024 1024",
        [
            (15_307, 53_119),
            (23_568, 50_931),
            (23_568, 235_200),
            (16_453, 79_122),
            (16_453, 209_281),
            (8_185, 54_409),
            (8_185, 117_143),
            (6_619, 11_082),
        ],
    ),
}


@pytest.mark.parametrize("name", FRAMES)
def test_driving_frames_give_spconvs_counts(real_data, device, name):
    voxels, grid, expected = FRAMES[name]
    succeed("voxelize", real_data(name), voxels, "-o frame.h5", device)
    source, counts = f"frame.h5 --shape {grid}", []
    for index, layer in enumerate(BACKBONE):
        summary = succeed("rulebook", source, "--kernel", layer, f"-o {index}.h5", device)
        with h5py.File(f"{index}.h5") as file:
            counts.append((len(file["out_indices"]), file["rulebook"].shape[1]))
        assert summary["device"].startswith(device.split()[1])
        source = f"{index}.h5::/out_indices"
    assert counts == expected
