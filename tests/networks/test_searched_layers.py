"""Networks with parent layers, even and cross-shaped kernels, and layers onto earlier voxels."""

import numpy as np
import pytest

import voxtool
from tests.helpers.chains import SEARCHED_LAYERS, toml
from tests.helpers.oracle import assert_arrays, brute_force_rulebook, in_layout, random_voxels
from tests.helpers.padded import assert_network, assert_same
from voxtool.backends.arrays import operands, to_host
from voxtool.networks.config import load_config, parse_config
from voxtool.networks.recording import Recording
from voxtool.networks.together import build_together
from voxtool.store.verify import verify

SHAPE = (7, 9, 33)


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "net.toml").write_text(toml(SEARCHED_LAYERS, shape=SHAPE))
    return path


def expected_layers(coords, shape):
    found, levels, rows = {}, {"input": (coords, shape)}, (coords, shape)
    for layer in SEARCHED_LAYERS[:-1]:
        rows, mode = levels.get(layer.get("from"), rows), layer.get("mode")
        options = {key: layer[key] for key in ("kernel", "stride", "padding", "cross") if key in layer}
        options |= {
            "subm": mode == "submanifold",
            "transposed": mode == "transposed",
            "parents": mode == "parent",
        }
        onto = levels.get(layer.get("onto"))
        book = found[layer["name"]] = brute_force_rulebook(*rows, **options, onto=onto and onto[0])
        rows = levels[layer["name"]] = onto or (book.out_indices, book.out_shape)
        book.out_shape = rows[1]
    return found


@pytest.mark.parametrize("dims", [2, 3, 4])
def test_every_layer_is_right_and_verifies(backend, dims, tmp_path):
    shape = (3, *SHAPE)[-dims:]
    (path := tmp_path / "net.toml").write_text(toml(SEARCHED_LAYERS))
    coords = random_voxels(np.random.default_rng(dims), 200, 2, shape)
    result = backend.get(voxtool.network(backend.put(coords), config=path, shape=shape, batch_size=2))
    for name, expected in expected_layers(coords, shape).items():
        assert_arrays(result.layers[name], in_layout(expected, "pairs"))
        assert result.layers[name].out_shape == expected.out_shape
    voxtool.save(result, tmp_path / "out.h5")
    assert verify(tmp_path / "out.h5").problems == ()


def test_a_grid_that_follows_the_voxels_loses_none_after_a_parent_layer(tmp_path):
    layers = [
        {"name": "a", "mode": "parent", "kernel": 3, "stride": 2},
        {"name": "b", "kernel": 2, "stride": 2},
    ]
    (path := tmp_path / "net.toml").write_text(toml(layers))
    result = voxtool.network([[0, 5]], config=path)
    assert (result.spatial_shape, result.layers["b"].out_indices.tolist()) == ((7,), [[0, 1]])


@pytest.mark.parametrize("layout", ["table", "spconv"])
def test_fixed_buffers_show_no_stale_rows(backend, config, layout):
    options = {"config": config, "layout": layout, "batch_size": 2}
    fixed, rng = (
        voxtool.fixed_network(**options, points=400, capacity=900, device=backend.name),
        np.random.default_rng(0),
    )
    for count, in_order in ((400, False), (30, True), (0, False), (150, False)):
        coords = random_voxels(rng, count, 2, SHAPE)
        coords = np.unique(coords, axis=0) if in_order else coords
        result, expected = fixed(backend.put(coords)), voxtool.network(coords, **options)
        result.check()
        assert_network(backend.get(result), expected)
        assert_same(backend.get(result.trimmed()), expected)


def test_a_level_that_overflows_is_named_and_leaves_no_pairs(backend, config):
    capacity = dict.fromkeys(["input", *(layer["name"] for layer in SEARCHED_LAYERS[:-1])], 900) | {
        "down": 40
    }
    fixed, rng = (
        voxtool.fixed_network(config=config, points=400, capacity=capacity, device=backend.name),
        np.random.default_rng(0),
    )
    for count in (20, 300):
        result = fixed(backend.put(random_voxels(rng, count, 1, SHAPE)))
    with pytest.raises(voxtool.LimitError, match="layer 'down'"):
        result.check()
    for name in ("down", "up"):
        book = backend.get(result.layers[name])
        assert (book.pair_fwd.max(), book.pair_bwd.max(), book.mask.max(), book.counter.max()) == (
            -1,
            -1,
            0,
            0,
        )


def test_statistics_count_what_is_built(backend, config, tmp_path):
    scenes = [random_voxels(np.random.default_rng(seed), 100 * seed, 1, SHAPE) for seed in (1, 2)]
    for number, coords in enumerate(scenes):
        np.save(tmp_path / f"{number}.npy", coords)
    found = voxtool.stats([tmp_path / "0.npy", tmp_path / "1.npy"], config=config, device=backend.name)
    built = [voxtool.network(coords, config=config).layers for coords in scenes]
    for layer in found.layers:
        books = [layers[layer.name] for layers in built]
        assert layer.voxels.max == max(book.num_outputs for book in books)
        assert layer.pairs.max == max(book.num_pairs for book in books)


def test_frames_are_joined_and_cut_apart(config, tmp_path):
    coords = np.unique(random_voxels(np.random.default_rng(3), 300, 2, SHAPE), axis=0)
    whole = voxtool.network(coords, config=config)
    alone = [
        voxtool.network(coords[coords[:, 0] == frame] * np.int32([0, 1, 1, 1]), config=config)
        for frame in (0, 1)
    ]
    assert_same(voxtool.collate(alone), whole)
    voxtool.save(whole, tmp_path / "both.h5")
    for cut, expected in zip(voxtool.frames(tmp_path / "both.h5"), alone, strict=True):
        assert_same(cut, expected)
        assert [book.geometry for book in cut.layers.values()] == [
            book.geometry for book in whole.layers.values()
        ]


@pytest.mark.gpu
def test_frames_that_are_built_together(config):
    from voxtool.backends.device import choose_device

    scenes = [np.unique(random_voxels(np.random.default_rng(seed), 90, 1, SHAPE), axis=0) for seed in (4, 5)]
    with operands(*map(choose_device("cuda").put, scenes)) as frames:
        networks = build_together(load_config(config=config), frames)
    for found, coords in zip(networks, scenes, strict=True):
        assert_same(found.map_arrays(to_host), voxtool.network(coords, config=config))


def test_a_recording_reads_back_as_the_same_steps(config):
    steps, recording = load_config(config=config).chain.steps, Recording()
    for step in steps[:-1]:
        recording.forward(
            step.name, step.source, step.geometry, [1, 1], step.target if step.geometry.onto else None
        )
    recording.inverse(steps[steps[-1].inverse_of].name, [1, 1])
    assert parse_config(recording.text(SHAPE), "recorded").chain.steps == steps


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"name": "a", "kernel": 3, "onto": "inpt"}, "no earlier layer has that name.*\n.*input"),
        ({"name": "a", "kernel": 3, "cross": 1}, "cross"),
        ({"name": "a", "mode": "submanifold", "kernel": 3, "onto": "input", "repeats": 2}, "repeats"),
        ({"inverse_of": "first", "cross": True}, "cross comes from 'first'"),
    ],
)
def test_mistakes_are_named(layer, message):
    with pytest.raises(voxtool.OptionError, match=message):
        parse_config(toml([{"name": "first", "kernel": 1}, layer]), "net")
