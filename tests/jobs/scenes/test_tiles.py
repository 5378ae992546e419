"""Tiles give exactly what the whole scene gives."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import voxtool
from tests.helpers.chains import SEARCHED_LAYERS, random_layers, toml
from tests.helpers.running import refuse, succeed, voxtool as run, write
from tests.helpers.terrain import CORNER, FORMATS, terrain, write_terrain
from voxtool.core.geometry import Geometry
from voxtool.networks.reach import halo_of_layer

BOX = " ".join(map(str, [*(CORNER + 2), *(CORNER + 30)]))
SUBM = {"mode": "submanifold", "kernel": 3}
UNET = [
    {"name": "a", **SUBM, "repeats": 2},
    {"name": "down", "kernel": 3, "stride": 2, "padding": 1},
    {"name": "b", **SUBM},
    {"inverse_of": "down"},
    {"name": "a", **SUBM},
]


def both(command, tile):
    """The whole scene's result, and its tiles."""
    succeed(command, "-o whole.h5")
    succeed("batch", command, f"-o tiles --tile {tile}")
    succeed("verify tiles")
    outputs = sorted(Path("tiles").glob("*.h5"))
    assert len(outputs) > 1
    assert sorted(Path("tiles").iterdir()) == sorted([*outputs, Path("tiles/report.jsonl")])
    return voxtool.load("whole.h5"), list(map(voxtool.load, outputs))


def rows_in(whole, coords):
    numbers = {cell: row for row, cell in enumerate(map(tuple, whole.tolist()))}
    return np.array([numbers[cell] for cell in map(tuple, coords.tolist())], int)


def check_voxels(whole, tiles):
    owners = np.zeros(len(whole.coords), int)
    for tile in tiles:
        rows = rows_in(whole.coords, tile.coords)
        owners[rows[tile.core]] += 1
        assert (tile.spatial_shape, tile.batch_size) == (whole.spatial_shape, whole.batch_size)
        for name in ("features", "labels", "voxel_points", "counts"):
            if getattr(whole, name, None) is not None:
                np.testing.assert_array_equal(getattr(tile, name), getattr(whole, name)[rows], strict=True)
        if vars(whole).get("inverse", vars(whole).get("input_inverse")) is None:
            np.testing.assert_array_equal(tile.source_rows, rows)
        else:
            expected = whole.to_points(np.arange(len(owners)), -1)[tile.source_rows]
            np.testing.assert_array_equal(tile.to_points(rows), expected)
        for name in ("origin", "shift", "reduce", "feature_names"):
            assert vars(tile).get(name, tile.attrs.get(name)) == vars(whole).get(name, whole.attrs.get(name))
    assert (owners == 1).all()


def pairs_of(book):
    """Rows of an offset's number, an input's cell and an output's."""
    offsets = np.repeat(np.arange(len(book.counter)), book.counter)
    return np.column_stack([offsets, book.coords[book.rulebook[0]], book.out_indices[book.rulebook[1]]])


def scene(seed=0, dims=3, count=1500, side=14, frames=1):
    cells = np.random.default_rng(seed).permutation(frames * side**dims)[:count]
    return np.column_stack(np.unravel_index(cells, (frames, *[side] * dims)))


@pytest.mark.parametrize("name", FORMATS)
def test_every_format(name):
    write_terrain(name)
    whole, tiles = both(f"voxelize {name} --voxel-size 1.5", 12)
    check_voxels(whole, tiles)
    assert all(tile.core.all() for tile in tiles)


@pytest.mark.parametrize(
    "flags",
    [
        f"--range {BOX}",
        f"--range {BOX} --clamp --reduce sum",
        f"--range {BOX} --shift --axes xyz",
        "--shift --xyz offset --labels classification --features intensity",
        "--max-points 2 --padded --reduce first --max-voxels 3000",
        "--cylindrical --xyz none",
        "--compress gzip",
    ],
)
def test_options_for_points(backend, flags):
    write_terrain("a.las")
    whole, tiles = both(f"rulebook a.las --voxel-size 3 --kernel 3 --subm {flags} --device {backend.name}", 7)
    check_voxels(whole, tiles)


@pytest.mark.parametrize(
    "layer",
    [
        "--kernel 3 --subm",
        "--kernel 1 3 5 --dilation 2 --subm",
        "--kernel 3 --stride 2 --padding 1",
        "--kernel 2 --stride 3 --dilation 2",
        "--kernel 3 --stride 2 --transposed",
        "--kernel 3 --stride 2 --parents",
        "--kernel 2 --stride 4 --parents",
        "--kernel 2 3 4 --subm",
        "--kernel 5 --subm --cross",
    ],
)
def test_rulebooks(layer):
    write("in.h5", coords=scene(side=8, count=300), features=np.arange(300.0))
    whole, tiles = both(f"rulebook in.h5 {layer}", 3)
    check_voxels(whole, tiles)
    expected, found = pairs_of(whole), set()
    outputs = rows_in(whole.out_indices, expected[:, 5:])
    for tile in tiles:
        assert tile.out_shape == whole.out_shape
        pairs, subm = pairs_of(tile), "subm" in layer
        own = np.flatnonzero(tile.core) if subm else tile.rulebook[1][tile.core[tile.rulebook[0]]]
        pairs = pairs[np.isin(tile.rulebook[1], own)]
        wanted = np.isin(outputs, rows_in(whole.out_indices, tile.out_indices[own]))
        np.testing.assert_array_equal(pairs, expected[wanted])  # In the same order, too.
        found.update(np.flatnonzero(wanted).tolist())
    assert len(found) == whole.num_pairs


def propagated(network, layers):
    """For each convolution, its outputs: their cells, a hash of their inputs, and which core reaches."""
    start = (
        network.features.astype(np.uint64),
        np.ones(len(network.coords), bool) if network.core is None else network.core,
    )
    inputs, results = {}, []
    values, own = start
    for layer in layers:
        values, own = start if "from" in layer else (values, own)
        book = network.layers[layer.get("name") or f"{layer['inverse_of']}_inverse"]
        sources, targets = book.rulebook
        weights = np.repeat(np.arange(len(book.counter), dtype=np.uint64) * 2 + 1001, book.counter)
        for _ in range(layer.get("repeats", 1)):
            values, before = np.zeros(book.num_outputs, np.uint64), values
            np.add.at(values, targets, before[sources] * weights + 1)
        if "inverse_of" in layer:
            own = inputs[layer["inverse_of"]]
        else:
            inputs[layer["name"]] = own
            if book.mode != "submanifold":
                own = np.isin(np.arange(book.num_outputs), targets[own[sources]])
        results.append((book.out_indices, values, own))
    return results


def seams(whole, tiles, layers):
    """How many results differ from the whole scene's."""
    expected, wrong = propagated(whole, layers), 0
    for tile in tiles:
        for (cells, values, own), (all_cells, right, _) in zip(
            propagated(tile, layers), expected, strict=True
        ):
            wrong += np.count_nonzero(values[own] != right[rows_in(all_cells, cells[own])])
    return wrong


@pytest.mark.parametrize("seed", range(4))
def test_random_networks(seed):
    layers = random_layers(np.random.default_rng(seed), 2)
    grid = {"extra_cells": 1} if seed % 2 else {}
    Path("net.toml").write_text(toml(layers, dims=2, **grid))
    write("in.h5", coords=scene(seed, 2, side=50), features=np.arange(1500))
    whole, tiles = both("network in.h5 --config net.toml", 17)
    check_voxels(whole, tiles)
    assert not seams(whole, tiles, layers)
    for name, book in whole.layers.items():
        assert {tile.layers[name].out_shape for tile in tiles} == {book.out_shape}


def test_a_unets_halo_is_enough_and_no_less_would_do():
    Path("net.toml").write_text(toml(UNET, dims=2))
    write("in.h5", coords=scene(0, 2, 2400, side=50), features=np.arange(2400))
    whole, tiles = both("network in.h5 --config net.toml", 17)
    assert (tiles[0].attrs["halo"], seams(whole, tiles, UNET)) == ((7, 7), 0)
    succeed("batch network in.h5 --config net.toml -o less --tile 17 --halo 6")
    assert seams(whole, voxtool.frames("less"), UNET)


def test_parents_and_layers_onto_earlier_voxels_leave_no_seams():
    Path("net.toml").write_text(toml(SEARCHED_LAYERS, dims=2))
    write("in.h5", coords=scene(0, 2, 1200, side=50), features=np.arange(1200))
    assert not seams(*both("network in.h5 --config net.toml", 17), SEARCHED_LAYERS)
    Path("net.toml").write_text(toml([{"name": "a", "kernel": 2, "stride": 2, "onto": "input"}], dims=2))
    assert "no halo" in run("batch network in.h5 --config net.toml -o bad --tile 17").err


def test_the_halo_of_one_layer():
    assert halo_of_layer(Geometry.create(3, (1, 3, 5), dilation=2, subm=True)) == (0, 2, 4)
    assert halo_of_layer(Geometry.create(2, (3, 1), 2, 1)) == (2, 0)
    assert halo_of_layer(Geometry.create(2, (3, 2), 2, transposed=True)) == (1, 0)


def test_voxels_that_need_cleaning():
    coords = np.tile(scene(count=800), (2, 1)) + np.array([0, -5, 2**40, 3])
    write("in.h5", coords=coords, features=np.arange(1600.0))
    assert "--shift" in run("batch rulebook in.h5 --kernel 3 --subm -o bad --tile 5").err
    check_voxels(*both("rulebook in.h5 --kernel 3 --subm --merge --shift", 5))


@pytest.mark.parametrize("of_points", [False, True])
def test_a_file_of_several_frames(of_points):
    if of_points:
        write("in.h5", points=terrain(), batch=np.arange(3000) % 3)
    else:
        write("in.h5", coords=scene(frames=3), features=np.arange(1500))
    whole, tiles = both("rulebook in.h5 --kernel 3 --subm" + " --voxel-size 3" * of_points, 8)
    check_voxels(whole, tiles)
    frames = voxtool.frames("tiles")
    assert (len(frames), sum(frame.core.sum() for frame in frames)) == (3 * len(tiles), len(whole.coords))
    assert sorted(voxtool.collate(frames[:3]).source_rows) == tiles[0].source_rows.tolist()


def test_core_stays_with_its_voxels():
    write_terrain("a.npy")
    succeed("batch voxelize a.npy --voxel-size 2 -o tiles --tile 10 --halo 2")
    tiles = voxtool.frames("tiles")
    batch = voxtool.collate(tiles)
    np.testing.assert_array_equal(batch.core, np.concatenate([tile.core for tile in tiles]))
    assert 0 < batch.core.sum() == len(voxtool.voxelize(terrain(), 2).coords) < len(batch.core)
    voxtool.save(batch, "batch.h5")
    np.testing.assert_array_equal(voxtool.frames("batch.h5")[2].core, tiles[2].core)
    np.testing.assert_array_equal(voxtool.rulebook(batch, kernel=3).core, batch.core)
    for number, tile in enumerate(tiles):
        voxtool.save(tile, f"groups.h5::/{number}")
    np.testing.assert_array_equal(voxtool.read("groups.h5::/*/coords").core, batch.core)
    Path("net.toml").write_text(toml(UNET))
    for folder, flags in enumerate(["--merge", "--tile 6", "--capacity 2000 --tile 6"]):
        succeed(f"batch network tiles --config net.toml -o net{folder} {flags}")
        assert sum(tile.core.sum() for tile in voxtool.frames(f"net{folder}")) == batch.core.sum()
        succeed(f"verify net{folder}")
    succeed("verify batch.h5")
    with pytest.raises(voxtool.DataError, match="core"):
        voxtool.collate([tiles[0], replace(tiles[1], core=None)])


@pytest.mark.parametrize(
    ("name", "change", "problem"),
    [
        ("core", np.logical_not, "core[0]"),
        ("core", lambda _: None, "lacks core"),
        ("source_rows", np.flip, "source_rows[1]"),
        ("attrs", lambda attrs: attrs | {"halo": (0, 0, 0)}, "beyond the halo"),
    ],
)
def test_verify_finds_a_wrong_tile(name, change, problem):
    write("in.h5", coords=scene())
    tile = both("rulebook in.h5 --kernel 3 --subm", 8)[1][0]
    voxtool.save(replace(tile, **{name: change(getattr(tile, name))}), "wrong.h5")
    found = run("verify wrong.h5")
    assert found.code == 1
    assert problem in found.out + found.err


def test_an_empty_scene_is_one_empty_tile():
    write_terrain("a.npy")
    np.save("none.npy", np.empty((0, 3)))
    for number, flags in enumerate(["a.npy --range 0 0 0 9 9 9", "none.npy"]):
        succeed(f"batch voxelize {flags} --voxel-size 1 --tile 4 -o out{number}")
        assert [len(tile.core) for tile in voxtool.frames(f"out{number}")] == [0]


def test_what_tiles_cannot_do_is_refused():
    write_terrain("a.npy")
    command = "batch voxelize a.npy --voxel-size 1 -o out"
    assert "--halo needs --tile" in refuse(command, "--halo 3", code=2)
    assert "Choose one" in refuse(command, "--tile 3 --frames-per-file 2", code=2)
    assert "--max-voxels 3000" in run(command, "--tile 30 --max-voxels 100").err
