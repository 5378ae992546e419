"""coalesce, nonzero, triu-indices, voxelize and conv, each through its command."""

from pathlib import Path

import h5py
import numpy as np
import pytest

import voxtool as library
from tests.helpers.running import read, refuse, succeed, voxtool, write
from voxtool.jobs import nonzero as nonzero_job


@pytest.mark.parametrize(
    ("features", "options", "expected"),
    [
        (np.float32([2**24, 1, 1]), "--reduce sum", np.float32([16_777_218])),
        (np.ones(3000, np.float16), "--reduce sum", np.float16([3000])),
        (np.uint8([200, 100]), "--dtype int32", np.int32([300])),
        (np.uint8([200, 101]), "--reduce mean", np.float64([150.5])),
    ],
)
def test_coalesce_reduces_one_cell(device, features, options, expected):
    write("in.h5", coords=np.ones((len(features), 2), int), features=features)
    succeed("coalesce in.h5", options, device)
    stored = read("in.coalesce.h5")
    np.testing.assert_array_equal(stored["features"], expected, strict=True)
    assert (stored["coords"].tolist(), stored["counts"].tolist()) == ([[1, 1]], [len(features)])


def test_coalesce_refusals(device):
    write("in.h5", coords=[[1], [1]], features=np.uint8([200, 100]))
    assert "--dtype" in refuse("coalesce in.h5", device)
    write("in.h5", coords=[[1], [1]], features=[1, 2, 3])
    assert "3" in refuse("coalesce in.h5", device)
    write("in.h5", coords=[[1] * 5])
    assert "2**63" in refuse("coalesce in.h5 --shape 65536 65536 65536 65536 65536", device)


def test_coalesce_keeps_its_inputs_grid(samples):
    succeed("coalesce duplicates.h5 -o known.h5")
    known = library.load("known.h5")
    assert (known.spatial_shape, known.batch_size, known.shape) == ((8, 16, 16), 2, None)
    succeed("coalesce", write("in.h5", coords=[[3, 1], [0, 2]]), "--shape 9 7")
    assert library.load("in.coalesce.h5").shape == (9, 7)


@pytest.mark.parametrize(
    "volume",
    [
        np.float32([0, -0.0, 1e-40, np.nan]),
        np.zeros((0, 2), np.int8),
        np.array(3.5),
        np.array(0),
        np.random.default_rng(0).integers(0, 2, (3, 5, 70)).astype(bool),
        np.random.default_rng(0).integers(0, 2, (2, 1, 9, 2, 5)) * 1j,
    ],
    ids=["odd floats", "no cells", "rank 0", "rank 0, zero", "rows longer than a slab", "rank 5"],
)
def test_nonzero_in_many_slabs(device, monkeypatch, volume):
    monkeypatch.setattr(nonzero_job, "_SLAB_CELLS", 50)
    summary = succeed("nonzero", write("in.h5", volume=volume), "--values", device)
    stored = read("in.nonzero.h5")
    np.testing.assert_array_equal(stored["coords"], np.argwhere(volume), strict=True)
    np.testing.assert_array_equal(stored["features"], volume[volume != 0], strict=True)
    assert summary["voxels_out"] == np.count_nonzero(volume)
    assert len(stored["source_checksum"]) == 16
    succeed("verify in.nonzero.h5")


def test_nonzero_past_2_to_the_31_cells():
    with h5py.File("in.h5", "w") as file:
        volume = file.create_dataset("v", (2049, 1024, 1024), np.uint8, chunks=(1, 1024, 1024))
        volume[2048, 1023, 1023] = 1
    succeed("nonzero in.h5 --device cpu")
    assert read("in.nonzero.h5")["coords"].tolist() == [[2048, 1023, 1023]]


def test_nonzero_count(device):
    write("in.h5", volume=np.eye(3))
    for wrong in (2, 4, 0):
        assert f"3 nonzero cells, not the {wrong}" in refuse("nonzero in.h5 --count", wrong, device)
    succeed("nonzero in.h5 --count 3", device)
    assert "features" not in read("in.nonzero.h5")


@pytest.mark.parametrize(
    ("rows", "cols", "offset"), [(3, 23_170, 0), (0, 5, 0), (4, 5, 9), (4, 5, -9), (6, 4, -1), (9, 9, 2)]
)
def test_triu_indices_are_numpys(device, rows, cols, offset):
    summary = succeed("triu-indices", rows, cols, "--offset", offset, "-o out.h5", device)
    expected = np.stack(np.triu_indices(rows, offset, cols))
    np.testing.assert_array_equal(read("out.h5")["indices"], expected, strict=True)
    assert summary["pairs"] == expected.shape[1]
    succeed("verify out.h5")


def test_triu_range_past_pair_2_to_the_32(device):
    succeed("triu-indices 100000 100000 --dtype int32 -o out.h5 --start", 2**32, "--stop", 2**32 + 1, device)
    np.testing.assert_array_equal(read("out.h5")["indices"], np.int32([[62448], [74872]]), strict=True)


@pytest.mark.parametrize("compress", ["none", "gzip"])
def test_triu_in_several_parts(compress):
    succeed("triu-indices 2100 2100 --start 5 -o out.h5 --device cpu --compress", compress)
    assert np.array_equal(read("out.h5")["indices"], np.stack(np.triu_indices(2100))[:, 5:])


def test_triu_too_large_for_any_disk():
    assert "free" in refuse("triu-indices 100000000 100000000 -o out.h5")


def x_points(*values, dtype=np.float32):
    return write("in.h5", points=np.array([[x, 0.01, 0.01] for x in values], dtype))


@pytest.mark.parametrize(
    ("points", "dtype", "options", "cells"),
    [
        ([0.7], np.float32, "0.1 --range 0 0 0 1 1 1", [7]),
        ([0.7], np.float32, "0.1 --range 0 0 0 1 1 1 --precision float64", [6]),
        ([6259242.8, 6259243.2], np.float64, "0.125 --range 6259242 0 0 6259244 1 1", [6, 9]),
        ([-3.5, 1.5], np.float32, "1", [0, 5]),
    ],
)
def test_voxelize_arithmetic(device, points, dtype, options, cells):
    succeed("voxelize", x_points(*points, dtype=dtype), "--voxel-size", options, device)
    assert read("in.voxelize.h5")["coords"][:, 3].tolist() == cells


def test_voxelize_counts_its_drops(device):
    x_points(np.nan, np.inf, 0.1, 1, 0.1)
    command = "voxelize in.h5 --voxel-size 0.25 0.1 0.1 --range 0 0 0 1 0.3 0.1 --max-points 1"
    summary = succeed(command, device)
    assert summary["dropped"] == {"not_finite": 2, "out_of_range": 1, "over_cap": 1}
    assert (summary["points"], summary["voxels_out"], summary["grid"]) == (5, 1, [1, 3, 4])
    assert read("in.voxelize.h5")["inverse"].tolist() == [-1, -1, 0, -1, -1]
    assert "5 read; dropped 2 not finite, 1 out of range, 1 over the caps" in voxtool(command, device).out


@pytest.mark.parametrize("command", ["voxelize", "rulebook --kernel 3", "network --preset second-kitti"])
def test_every_point_out_of_range_is_a_warning(device, command):
    run = voxtool(command, x_points(500.5), "--voxel-size 0.1 --range 0 0 0 9 9 9 -q -o out.h5", device)
    assert (run.code, run.out) == (0, "")
    assert run.err.startswith("Warning: in.h5")
    assert len(read("out.h5")["coords"]) == 0


def test_voxelize_keeps_the_first_points(device):
    write("in.h5", points=np.float32([[0.5, 0.5, 0.5, value] for value in (10, 20, 30)]))
    succeed("voxelize in.h5 --voxel-size 1 --max-points 2", device)
    assert read("in.voxelize.h5")["features"].tolist() == [[0.5, 0.5, 0.5, 15]]


def test_points_stored_by_column():
    write("in.h5", points=np.random.default_rng(0).random((3, 100_000), np.float32))
    assert succeed("voxelize in.h5 --voxel-size 0.5 --axes xyz")["points"] == 100_000


@pytest.mark.parametrize(
    ("first", "weights"),
    [
        ("nonzero volume.h5 --values", "one_channel"),
        ("voxelize points.h5 --voxel-size 1", "weights"),
        ("coalesce duplicates.h5", "weights"),
    ],
)
def test_each_output_is_the_next_input(samples, device, first, weights):
    with h5py.File("volume.h5", "r+") as file:
        file["volume"][14:] = 0  # The ball's cap is enough.
    succeed(first, "-o a.h5", device)
    succeed("rulebook a.h5 --kernel 3 --stride 2 --padding 1 -o b.h5", device)
    succeed(f"conv b.h5 --weights weights.h5::/{weights} -o c.h5", device)
    last = succeed("rulebook c.h5 --kernel 3 --subm -o d.h5", device)
    assert succeed("verify a.h5 b.h5 c.h5 d.h5")["ok"]

    features, book, kernel = read("a.h5")["features"], library.load("b.h5"), read("weights.h5")[weights]
    expected = np.zeros((book.num_outputs, kernel.shape[2]))
    for matrix, (rows, out) in zip(kernel, np.split(book.rulebook, book.offsets[1:-1], axis=1), strict=True):
        expected[out] += features.reshape(len(features), -1)[rows].astype(float) @ matrix
    np.testing.assert_allclose(read("d.h5")["features"], expected, rtol=1e-4, atol=1e-4)
    assert (last["voxels_in"], last["grid"]) == (book.num_outputs, list(book.out_shape))


def test_conv_along_a_networks_layers(samples):
    succeed("network input.h5 --preset second-kitti -o net.h5")
    assert "net.h5::/layers/NAME" in refuse("conv net.h5 --weights weights.h5")
    assert "--features" in refuse("conv net.h5::/layers/subm1 --weights weights.h5")
    succeed("conv net.h5::/layers/subm1 --weights weights.h5 --features /features -o first.h5")
    np.save("second.npy", np.ones((27, 16, 2), np.float32))
    summary = succeed("conv net.h5::/layers/spconv2 --weights second.npy --features first.h5 -o second.h5")
    assert read("second.h5")["features"].shape == (summary["voxels_out"], 2)


def test_conv_with_a_bias_and_tf32(device):
    write("in.h5", coords=[[0], [1], [2]], features=np.float32([[1], [2], [3]]))
    write("w.h5", weights=np.ones((3, 1, 2), np.float32), bias=np.float32([10, 20]), other=[1.0])
    Path("bias.txt").write_text("10\n20\n")
    succeed("rulebook in.h5 --kernel 3 --subm")
    command = f"conv in.rulebook.h5 --weights w.h5 {device} -o out.h5"
    for options in ("--bias w.h5", "--bias /bias --tf32", "--bias bias.txt"):
        succeed(f"{command} {options} --force")
        assert read("out.h5")["features"].tolist() == [[13, 23], [16, 26], [15, 25]]
    assert "bias must have shape (2,)" in refuse(f"{command} --bias /other --force")
    assert "--force" in refuse(f"{command} --bias bias.txt --tf32")


def test_conv_with_groups(device):
    write("in.h5", coords=[[0], [1], [2]], features=np.float32([[1, 10], [2, 20], [3, 30]]))
    write("w.h5", weights=np.ones((3, 1, 2), np.float32))
    succeed("rulebook in.h5 --kernel 3 --subm")
    command = f"conv in.rulebook.h5 --weights w.h5 {device} -o out.h5"
    assert "--groups 2" in refuse(command)
    assert "Give --groups a number that divides both" in refuse(f"{command} --groups 3", code=2)
    assert succeed(f"{command} --groups 2")["channels_in"] == 2
    assert read("out.h5")["features"].tolist() == [[3, 30], [6, 60], [5, 50]]


def test_conv_refusals(samples):
    write("a.h5", coords=[[1, 1, 1], [2, 2, 2]], features=np.ones((2, 4)))
    write("b.h5", coords=[[2, 2, 2], [1, 1, 1]], features=np.ones((2, 4)))
    succeed("rulebook a.h5 --kernel 3 --subm")
    succeed("rulebook b.h5 --kernel 3 --subm")
    succeed("coalesce a.h5")
    assert "other voxels" in refuse("conv a.rulebook.h5 --weights weights.h5 --features b.rulebook.h5")
    assert "(27, 4, Cout)" in refuse("conv a.rulebook.h5 --weights weights.h5::/one_channel")
    assert "2 input voxels" in refuse("conv a.rulebook.h5 --weights weights.h5 --features input.h5")
    assert "not a rulebook" in refuse("conv a.coalesce.h5 --weights weights.h5")
    assert "no voxtool result" in refuse("conv a.h5 --weights weights.h5")
    assert "would replace the input" in refuse(
        "conv a.rulebook.h5 --weights weights.h5 -o weights.h5 --force"
    )


def test_conv_refuses_features_in_the_order_from_before_a_merge():
    write("in.h5", coords=[[2], [0], [1]], colour=np.float32([[1], [2], [3]]))
    write("sorted.h5", features=np.float32([[2], [3], [1]]))
    write("w.h5", weights=np.ones((1, 1, 1), np.float32))
    succeed("rulebook in.h5::/coords --kernel 1 --merge -o merged.h5")
    assert "since merged" in refuse("conv merged.h5 --weights w.h5 --features in.h5::/colour")
    succeed("conv merged.h5 --weights w.h5 --features sorted.h5")
    succeed("rulebook in.h5::/coords --kernel 1 -o plain.h5")
    succeed("conv plain.h5 --weights w.h5 --features in.h5::/colour")
    np.testing.assert_array_equal(read("merged.conv.h5")["features"], read("plain.conv.h5")["features"])
