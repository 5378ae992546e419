import pickle

import numpy as np
import pytest

import voxtool
from tests.helpers.chains import toml
from voxtool.networks.config import load_config, parse_config, preset_names, preset_text

DOWN = {"name": "down", "kernel": 2, "stride": 2}
SUBM = {"name": "subm", "mode": "submanifold", "kernel": 3}
RANGED = {"voxel_size": 1, "range": [0, 0, 0, 4, 5, 6]}


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("second-kitti", (41, 1600, 1408)),
        ("centerpoint-nuscenes", (41, 1024, 1024)),
        ("centerpoint-waymo", (41, 1504, 1504)),
        ("spunet-scannet", None),
    ],
)
def test_a_preset_is_a_file_to_copy(name, shape, tmp_path):
    assert name in preset_names()
    preset = load_config(name)
    assert preset.shape == shape
    assert "max_voxels" not in preset.voxels
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / "net.toml").write_text(preset_text(name), encoding, newline="\r\n")
        assert load_config(config=tmp_path / "net.toml").describe() == preset.describe()
    assert pickle.loads(pickle.dumps(preset)) == preset


def test_channels_add_up_over_repeats_and_reuses():
    layers = [
        SUBM | {"channels": [4, 8], "repeats": 3},
        DOWN | {"channels": 5},
        {"inverse_of": "down"},
        SUBM | {"channels": [16, 2]},
    ]
    chain = parse_config(toml(layers), "net").chain
    expected = {"subm": 4 * 8 + 2 * 8 * 8 + 16 * 2, "down": 25, "down_inverse": None}
    assert {layer.name: layer.macs_per_pair for layer in chain.layers} == expected


@pytest.mark.parametrize("dims", [1, 2, 3, 4])
def test_single_values_suit_any_number_of_axes(dims, tmp_path):
    (tmp_path / "net.toml").write_text(toml([SUBM, DOWN], shape=8))
    result = voxtool.network(np.ones((1, 1 + dims), int), config=tmp_path / "net.toml", batch_size=2)
    assert result.layers["down"].out_shape == (4,) * dims


def test_an_edited_file_is_read_again(tmp_path):
    described = []
    for kernel in (3, 5):
        (tmp_path / "net.toml").write_text(toml([SUBM | {"kernel": kernel}]))
        described.append(load_config(config=tmp_path / "net.toml").describe())
    assert described[0] != described[1]


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (SUBM | {"kernal": 3}, "Unknown key 'kernal'.\nDid you mean 'kernel'"),
        (SUBM | {"mode": "subm"}, "mode cannot be 'subm'"),
        (SUBM | {"kernel": 2, "cross": True}, "kernel needs a centre"),
        (SUBM | {"kernel": 0}, "kernel must be at least 1"),
        (SUBM | {"kernel": 3.0}, "kernel takes a whole number"),
        (SUBM | {"kernel": True}, "kernel takes a whole number"),
        (SUBM | {"kernel": []}, "kernel takes a whole number"),
        (SUBM | {"kernel": [3, 3]}, "kernel has 2 values"),
        (SUBM | {"kernel": 17}, "kernel 17 x 17 x 17 has 4,913 offsets"),
        (SUBM | {"stride": 2}, "stride 1"),
        (SUBM | {"output_padding": 1}, "output_padding applies to transposed"),
        (SUBM | {"channels": [1, 2, 3]}, "channels takes"),
        (SUBM | {"channels": -1}, "channels takes"),
        (SUBM | {"repeats": 0}, "repeats takes a whole number of 1 or more"),
        (SUBM | {"from": "dwon"}, "from is 'dwon'.*\nDid you mean 'down'"),
        (SUBM | {"name": "down"}, "name is also that of an earlier layer"),
        (SUBM | {"name": "a/b"}, "name takes"),
        (SUBM | {"name": "\x1b[2J"}, r"name takes.*'\\x1b\[2J'"),
        (SUBM | {"name": 3}, "name takes a string"),
        (SUBM | {"inverse_of": "down"}, "inverse_of does not go with mode"),
        (DOWN | {"name": "more", "repeats": 2}, "repeats is for submanifold layers"),
        ({"kernel": 3}, "name is missing"),
        ({"name": "more"}, "kernel is missing"),
        ({"mode": "inverse"}, "inverse_of is missing"),
        ({"inverse_of": "up"}, "inverse_of is 'up', but no earlier layer"),
        ({"inverse_of": "down", "name": "up"}, "name must be 'down_inverse'"),
        ({"inverse_of": "down", "kernel": 2}, "kernel comes from 'down'"),
        ({"inverse_of": "down", "from": "input"}, "inverse_of is 'down', but this layer does not start"),
    ],
)
def test_a_mistake_names_the_file_the_layer_and_the_key(layer, message, tmp_path):
    (tmp_path / "net.toml").write_text(toml([DOWN, layer], dims=3))
    with pytest.raises(voxtool.OptionError, match=rf"net\.toml: layer 2\b.*{message}") as caught:
        load_config(config=tmp_path / "net.toml")
    assert (
        "name" not in layer or not isinstance(layer["name"], str) or repr(layer["name"]) in str(caught.value)
    )


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"size": 3}, "Unknown key 'size'"),
        ({"dims": 5}, "dims takes 1 to 4"),
        ({"shape": [4, 0]}, "shape must be at least 1"),
        ({"shape": [2**30] * 3}, "The grid .* cells"),
        ({"shape": 4, "extra_cells": 1}, "shape is the whole grid"),
        ({"extra_cells": -1}, "extra_cells must be at least 0"),
        ({"voxel_size": "small"}, "voxel_size takes a number"),
        ({"voxel_size": 0}, "voxel_size: .*above zero"),
        ({"voxel_size": 1, "dims": 2}, "voxel_size makes voxels with 3 axes"),
        ({"voxel_size": 1, "range": [0, 1]}, "range: .*6 values"),
        ({"range": RANGED["range"]}, "range needs a voxel_size"),
        (RANGED | {"shape": [4, 5, 6]}, "shape is 4 x 5 x 6, but the range needs 6 x 5 x 4"),
        (RANGED | {"axes": "yxz"}, "axes cannot be 'yxz'"),
        (RANGED | {"max_points": 0}, "max_points takes"),
    ],
)
def test_a_mistake_in_the_grid_names_the_key(grid, message):
    with pytest.raises(voxtool.OptionError, match=rf"\[grid\]: {message}"):
        parse_config(toml([SUBM], **grid), "net")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no layers"),
        (b"[layers]\nname = 'a'", r"\[\[layers\]\]"),
        (b"[[layer]]", "Did you mean 'layers'"),
        (b"layers = [1]", "layer 1: This must be a table"),
        (b"\n\nkernel = = 3", "not valid TOML.*line 3"),
        (b"a = " + b"[" * 5000, "not valid TOML"),
        (b"a = " + b"9" * 5000, "not valid TOML"),
        (b"\x89HDF\r\n", "not UTF-8"),
        (b" " * (2 << 20), "larger than 1.0 MiB"),
    ],
    ids=range(9),
)
def test_a_file_that_is_not_a_network(content, message, tmp_path):
    (tmp_path / "net.toml").write_bytes(content)
    with pytest.raises(voxtool.OptionError, match=message):
        load_config(config=tmp_path / "net.toml")


def test_a_path_that_is_not_a_file(tmp_path):
    for path, message in (
        (tmp_path, "folder"),
        (tmp_path / "none", "No such"),
        ("second-kitti", "preset='second-kitti'"),
    ):
        with pytest.raises(voxtool.FileError, match=message):
            load_config(config=path)
