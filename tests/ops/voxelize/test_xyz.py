"""What features hold of x, y and z."""

from pathlib import Path

import numpy as np
import pytest

import voxtool
from tests.helpers.chains import toml
from tests.helpers.running import refuse, succeed, write

MAP = np.array(
    [[500_000.25, 4_000_000.25, 10.5, 7], [500_000.5, 4_000_001.75, 11.5, 9], [500_003, 4e6, 9, 1]]
)
SUBM = [{"name": "a", "mode": "submanifold", "kernel": 3}]


@pytest.mark.parametrize("reduce", ["mean", "sum", "max", "first"])
@pytest.mark.parametrize("axes", ["zyx", "xyz"])
@pytest.mark.parametrize("box", [None, (-3, -2, -1, 3, 2, 2)])
def test_offsets_are_from_each_points_own_centre(backend, reduce, axes, box):
    points, size = np.random.default_rng(0).normal(0, 2, (300, 4)), np.array([1, 0.5, 3])
    points[5, 0] = np.nan
    found = backend.get(
        voxtool.voxelize(backend.put(points), size, box, reduce=reduce, axes=axes, xyz="offset")
    )
    low = np.array(box[:3] if box else (0, 0, 0))
    moved = points.copy()
    moved[:, :3] = (points[:, :3] - low) % size - size / 2
    combine = {"first": lambda rows, axis: rows[0]}.get(reduce) or getattr(np, reduce)
    expected = [combine(moved[found.inverse == row], axis=0) for row in range(len(found.coords))]
    np.testing.assert_allclose(found.features, expected, atol=1e-12)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_map_coordinates_keep_their_digits(backend, dtype):
    found = backend.get(voxtool.voxelize(backend.put(MAP, dtype), 2, xyz="offset", max_points=2, padded=True))
    assert found.features.tolist() == [[0, -1, 0, 1], [-0.625, 0, 0, 8]]
    assert found.features.dtype == dtype
    assert found.voxel_points[1].tolist() == MAP[:2].tolist()


def test_integers_and_cylinders(backend):
    found = voxtool.voxelize(backend.put([[1, 2, 4]]), 1, xyz="offset", reduce="first")
    assert backend.get(found).features.tolist() == [[-0.5] * 3]
    found = voxtool.voxelize(backend.put([[0.0, 2.0, 1]]), (5, np.pi, 4), xyz="offset", cylindrical=True)
    np.testing.assert_allclose(backend.get(found).features, [[0, -0.5, -1]], atol=1e-12)


def test_none_leaves_the_other_columns(backend):
    assert backend.get(voxtool.voxelize(backend.put(MAP), 2, xyz="none")).features.tolist() == [[1], [8]]
    assert voxtool.voxelize(backend.put(MAP[:, :3]), 2, xyz="none").features is None


@pytest.mark.parametrize(
    "command", ["voxelize --voxel-size 2", "rulebook --voxel-size 2 --kernel 3", "network --config net.toml"]
)
def test_commands_keep_names_and_classes_with_their_columns(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    Path("net.toml").write_text(toml(SUBM, voxel_size=2))
    Path("in.csv").write_text("x,y,z,class,i\n0.5,0.5,0.5,2,1\n0.5,0.5,0.5,6,2\n0.5,0.5,0.5,6,6\n")
    succeed(command, "-o out.h5 --xyz none in.csv")
    for found in voxtool.load("out.h5"), voxtool.voxelize(voxtool.read("in.csv"), 2, xyz="none"):
        assert (found.features.tolist(), list(found.attrs["feature_names"])) == ([[6, 3]], ["class", "i"])
    succeed("verify out.h5")
    assert "other options" in refuse(command, "-o out.h5 in.csv")


def test_what_cannot_honour_it_refuses(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.toml").write_text(toml(SUBM, voxel_size=2, range=[0, 0, 0, 4, 4, 4], xyz="offset"))
    assert voxtool.network(np.float32([[0.5, 1, 3]]), config="net.toml").features.tolist() == [[-0.5, 0, 0]]
    with pytest.raises(voxtool.DataError, match="xyz"):
        voxtool.fixed_network(config="net.toml", capacity=4, points=4, device="cpu")(
            np.float32([[0.5, 1, 3]])
        )
    with pytest.raises(voxtool.DataError, match="their xyz"):
        voxtool.collate([voxtool.voxelize(MAP, 2), voxtool.voxelize(MAP, 2, xyz="offset")])
    write("voxels.h5", coords=[[0, 1, 1, 1]])
    assert "--xyz applies to points only" in refuse("network voxels.h5 --config net.toml --xyz none")
