import h5py
import numpy as np
import pytest

import voxtool
from tests.helpers.chains import expected_layers, random_layers, toml
from tests.helpers.oracle import assert_arrays, in_layout, random_voxels
from tests.helpers.running import SAMPLES, succeed
from voxtool.networks import levels

# spconv 2.3.8's output voxels and pairs along VoxelBackBone8x.
KITTI = {
    "subm1": (41281, 234303),
    "spconv2": (50539, 142316),
    "subm2": (50539, 678151),
    "spconv3": (25233, 172488),
    "subm3": (25233, 415771),
    "spconv4": (8595, 82877),
    "subm4": (8595, 146597),
    "spconv_down2": (6332, 11570),
}
NUSCENES = {
    "subm1": (15307, 53119),
    "res1": (15307, 53119),
    "spconv2": (23568, 50931),
    "res2": (23568, 235200),
    "spconv3": (16453, 79122),
    "res3": (16453, 209281),
    "spconv4": (8185, 54409),
    "res4": (8185, 117143),
    "spconv_down2": (6619, 11082),
}


def points(count=400):
    return np.random.default_rng(0).uniform([0, -1, -3, 0], [2, 1, 1, 1], (count, 4)).astype(np.float32)


@pytest.mark.parametrize(
    ("file", "preset", "expected"),
    [
        ("kitti_000000_full.bin", "second-kitti", KITTI),
        ("nuscenes_lidar_top.pcd.bin", "centerpoint-nuscenes", NUSCENES),
    ],
)
def test_driving_frames_give_spconvs_counts(backend, real_data, tmp_path, file, preset, expected):
    arguments = (real_data(file), "--preset", preset, "--device", backend.name)
    succeed("network", *arguments, "-o", tmp_path / "out.h5")
    layers = voxtool.load(tmp_path / "out.h5").layers
    assert [(name, (book.num_outputs, book.num_pairs)) for name, book in layers.items()] == [
        *expected.items()
    ]
    counted = succeed("stats", *arguments)["layers"]
    assert {layer["name"]: (layer["voxels"]["max"], layer["pairs"]["max"]) for layer in counted} == expected


@pytest.mark.parametrize(("seed", "layout"), [*enumerate(["pairs", "paddle", "spconv", "table"] * 2)])
def test_random_networks_equal_the_oracle(backend, tmp_path, seed, layout):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(4, 9, 1 + seed % 3).tolist())
    layers, coords = random_layers(rng, len(shape)), random_voxels(rng, 30, 2, shape)
    (tmp_path / "net.toml").write_text(toml(layers, shape=shape))
    result = backend.get(voxtool.network(backend.put(coords), config=tmp_path / "net.toml", layout=layout))
    expected = expected_layers(layers, coords, shape)
    assert list(result.layers) == list(expected)
    for name, book in result.layers.items():
        assert book.out_shape == expected[name].out_shape
        assert_arrays(book, in_layout(expected[name], layout))


def test_equal_rulebooks_are_built_and_stored_once(backend, tmp_path, monkeypatch):
    built = []
    build = levels.build
    monkeypatch.setattr(levels, "build", lambda *arguments: built.append(1) or build(*arguments))
    result = voxtool.network(backend.put(points()), preset="centerpoint-waymo")
    assert (len(built), len(result.layers)) == (8, 9)
    assert result.layers["subm1"] is result.layers["res1"]
    voxtool.save(result, tmp_path / "out.h5")
    with h5py.File(tmp_path / "out.h5") as file:
        assert file["layers/subm1/rulebook"] == file["layers/res1/rulebook"]
        assert file["layers/spconv2/out_indices"] == file["layers/res2/coords"]


def test_points_are_voxelized_by_the_preset(backend):
    result = backend.get(voxtool.network(backend.put(points()), preset="second-kitti"))
    voxels = voxtool.voxelize(points(), (0.05, 0.05, 0.1), (0, -40, -3, 70.4, 40, 1), max_points=5)
    assert result.spatial_shape == (41, 1600, 1408)
    for found, name in (
        (result.coords, "coords"),
        (result.features, "features"),
        (result.input_inverse, "inverse"),
    ):
        np.testing.assert_array_equal(found, getattr(voxels, name))
    again = voxtool.network(backend.put(voxels.coords), backend.put(voxels.features), preset="second-kitti")
    assert again.spatial_shape == result.spatial_shape
    assert again.layers["spconv_down2"].num_pairs == result.layers["spconv_down2"].num_pairs


def test_options_override_the_preset():
    def network(**options):
        return voxtool.network(points(), preset="second-kitti", **options)

    assert network(voxel_size=0.1).spatial_shape == (41, 800, 704)
    assert network(range=(0, -1, -3, 2, 1, 1)).spatial_shape == (41, 40, 40)
    assert network(shape=(48, 1600, 1408)).spatial_shape == (48, 1600, 1408)
    assert len(network(max_voxels=7).coords) == 7
    assert network(batch=np.arange(400) % 3).batch_size == 3
    assert network().spatial_shape == (41, 1600, 1408)


def test_spunet_follows_the_voxels_and_comes_back_to_them(backend):
    result = backend.get(voxtool.network(backend.put(points()), preset="spunet-scannet"))
    assert result.spatial_shape == tuple(result.coords[:, 1:].max(0) + 96)
    assert result.attrs["axes"] == "xyz"
    encoder = [name for stage in "1234" for name in (f"spconv{stage}", f"subm{stage}")]
    assert list(result.layers) == ["stem", *encoder, *(f"spconv{stage}_inverse" for stage in "4321"), "subm0"]
    np.testing.assert_array_equal(result.layers["spconv1_inverse"].out_indices, result.coords)


@pytest.mark.parametrize("preset", ["second-kitti", "spunet-scannet"])
@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_no_voxels_is_a_result(backend, preset, dtype):
    result = voxtool.network(backend.put(np.zeros((0, 4), dtype)), preset=preset)
    assert {(book.num_outputs, book.num_pairs) for book in result.layers.values()} == {(0, 0)}


def test_the_command_equals_the_function(tmp_path):
    succeed("network", SAMPLES / "points.h5", "--preset second-kitti --device cpu -o", tmp_path / "out.h5")
    with h5py.File(SAMPLES / "points.h5") as file:
        expected = voxtool.network(file["points"][...], preset="second-kitti")
    stored = voxtool.load(tmp_path / "out.h5")
    np.testing.assert_array_equal(stored.features, expected.features)
    np.testing.assert_array_equal(stored.layers["subm4"].rulebook, expected.layers["subm4"].rulebook)


@pytest.mark.parametrize(
    ("coords", "options", "message"),
    [
        ([[0, 1, 1, 1]], {"preset": None}, "either a preset or a config"),
        ([[0, 1, 1, 1]], {"config": "net.toml"}, "either a preset or a config"),
        ([[0, 1, 1, 1]], {"preset": "second"}, "Did you mean 'second-kitti'"),
        ([[0, 1, 1, 1]], {"layout": "rows"}, "layout"),
        ([[0, 1, 1]], {}, "3 axes, but the coordinates have 3 columns"),
        ([[0, 1, 1, 1]], {"shape": 8}, "layer 'spconv4': The output would have size 0 on axis 0"),
        ([[0, 1, 1, 1]], {"shape": (8, 8)}, "shape has 2 values"),
        ([[0, 41, 1, 1]], {}, "41 x 1600 x 1408"),
        ([[0, 1, 1, 1]], {"features": [[1], [2]]}, "one row of features for each voxel"),
        ([[0, 1, 1, 1]], {"batch": [0]}, "batch is for points"),
        ([[0.5, 1, 1]], {"features": [[1], [2]]}, r"1 points, but features of shape \(2, 1\)"),
        ([[0.5, 1, 1]], {"voxel_size": 0}, "above zero"),
    ],
)
def test_bad_arguments(backend, coords, options, message):
    with pytest.raises(voxtool.VoxtoolError, match=message):
        voxtool.network(backend.put(coords), **{"preset": "second-kitti"} | options)


def test_a_list_of_voxel_arrays_is_not_taken_for_points():
    rows = np.int32([[0, 1, 2, 3], [0, 2, 2, 0]])
    for frames in ([rows, rows], [rows[:0], rows.tolist()]):
        with pytest.raises(voxtool.DataError, match="these hold integers"):
            voxtool.network(frames, preset="second-kitti")
    assert voxtool.network([rows, rows], preset="spunet-scannet", voxel_size=1).coords.shape == (4, 4)
