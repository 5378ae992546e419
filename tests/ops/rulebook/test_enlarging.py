"""A grid that follows the data loses no voxel, and is no larger than that takes."""

from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest

import voxtool
from tests.helpers.chains import toml
from tests.helpers.running import succeed

CUBE = np.argwhere(np.ones((5, 5, 5))).astype(np.int32)
HALVING = {"kernel": 2, "stride": 2}


def random_layer(rng):
    kernel, stride, dilation, padding = rng.integers([1, 1, 1, 0], [5, 5, 5, 3]).tolist()
    return {"kernel": kernel, "stride": stride, "dilation": dilation, "padding": padding}


def lost_rows(coords, size, layer):
    """The cells that reach an output on a far larger grid, but none on this one."""

    def reaching(cells):
        try:
            return set(voxtool.rulebook(coords, cells, batch_size=1, **layer).rulebook[0].tolist())
        except voxtool.DataError:  # The grid is smaller than the kernel.
            return set()

    return reaching(size + 99) - reaching(size)


def line(cells):
    return np.int32([[0, cell] for cell in range(cells)])


@pytest.mark.parametrize("seed", range(10))
def test_a_layer_gets_the_least_grid_that_loses_nothing(seed):
    rng = np.random.default_rng(seed)
    for _ in range(30):
        layer, coords = random_layer(rng), line(int(rng.integers(3, 20)))
        (size,) = voxtool.rulebook(coords, **layer).spatial_shape
        assert not lost_rows(coords, size, layer)
        assert size == len(coords) or lost_rows(coords, size - 1, layer)


@pytest.mark.parametrize("seed", range(40))
def test_no_layer_of_a_network_loses_a_voxel(seed, tmp_path):
    rng = np.random.default_rng(seed)
    layers = [random_layer(rng) for _ in range(4)]
    if seed % 2:
        layers[1] |= {"transposed": True, "padding": 0}
    entries = [
        {"name": f"layer{number}", "mode": "transposed" if "transposed" in layer else "regular"}
        | {key: layer[key] for key in ("kernel", "stride", "dilation", "padding")}
        for number, layer in enumerate(layers)
    ]
    (config := tmp_path / "net.toml").write_text(toml(entries, extra_cells=1) if seed % 3 else toml(entries))
    network = voxtool.network(line(int(rng.integers(100, 200))), config=config)
    for layer, book in zip(layers, network.layers.values(), strict=True):
        assert not lost_rows(book.coords, *book.spatial_shape, layer)


def test_inferred_and_fitted_grids_grow_and_given_ones_do_not(backend):
    coords, points = backend.put(np.pad(CUBE, [(0, 0), (1, 0)])), backend.put(CUBE + 0.5)
    kept = voxtool.rulebook(coords, kernel=3, subm=True)
    for source in (coords, voxtool.voxelize(points, 1), voxtool.coalesce(coords), kept):
        book = voxtool.rulebook(source, **HALVING)
        assert (book.num_pairs, book.spatial_shape) == (125, (6, 6, 6))
    for source in (
        voxtool.voxelize(points, 1, (0, 0, 0, 5, 5, 5)),
        voxtool.voxelize(points, 1, shape=5),
        voxtool.rulebook(voxtool.voxelize(points, 1), 5, kernel=3, subm=True),
    ):
        assert voxtool.rulebook(source, **HALVING).num_pairs == 64
    assert voxtool.rulebook(coords, 5, **HALVING).num_pairs == 64


@pytest.mark.parametrize(
    ("first", "second", "pairs"),
    [
        ("rulebook cube.npy --kernel 3 --subm", "first.h5", 125),
        ("rulebook cube.npy --kernel 2 --stride 2", "first.h5::/out_indices", 27),
        ("voxelize cube.npy --voxel-size 1", "first.h5", 125),
        ("voxelize cube.npy --voxel-size 1", "first.h5 --shape 5", 64),
        ("coalesce cube.npy", "first.h5", 125),
        ("rulebook cube.npy --kernel 3 --subm --shape 5", "first.h5", 64),
    ],
)
def test_a_stored_result_remembers_whether_its_grid_may_grow(tmp_path, first, second, pairs):
    with chdir(tmp_path):
        np.save("cube.npy", CUBE)
        succeed(first, "-o first.h5")
        assert succeed("rulebook", second, "--kernel 2 --stride 2")["pairs"] == pairs


def test_the_commands_keep_every_voxel(tmp_path):
    with chdir(tmp_path):
        np.save("cube.npy", CUBE)
        np.savez("values.npz", features=np.ones((125, 1)), weights=np.ones((8, 1, 1)))
        Path("net.toml").write_text(toml([{"name": "a", **HALVING}, {"name": "b", **HALVING}]))
        assert succeed("rulebook cube.npy --kernel 2 --stride 2 -o book.h5")["pairs"] == 125
        succeed("conv book.h5 --features values.npz::/features --weights values.npz::/weights -o conv.h5")
        assert succeed("rulebook conv.h5 --kernel 2 --stride 2")["pairs"] == 27
        for flags in ("-q", "--voxel-size 1"):
            layers = succeed("network cube.npy --config net.toml --force", flags)["layers"]
            assert [layer["pairs"] for layer in layers] == [125, 27]
