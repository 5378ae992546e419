"""`fixed_network` against `network`, on both backends."""

import copy
import pickle

import numpy as np
import pytest

import voxtool
from tests.helpers.chains import random_layers, toml
from tests.helpers.oracle import random_voxels
from tests.helpers.padded import assert_layer, assert_network, assert_same, counts_of
from voxtool.core.geometry import LAYOUTS

SHAPE = (8, 12, 40)
GRID = {"voxel_size": 0.5, "range": [0, 0, 0, 20, 6, 4], "max_points": 3}
SUBM, DOWN = {"mode": "submanifold", "kernel": 3}, {"kernel": 3, "stride": 2, "padding": 1}
LAYERS = [
    {"name": "subm1", **SUBM},
    {"name": "down1", **DOWN},
    {"name": "subm2", **SUBM},
    {"name": "down2", **DOWN},
    {"inverse_of": "down2"},
]


@pytest.fixture
def write(tmp_path):
    def config(layers=LAYERS, **grid):
        (tmp_path / "net.toml").write_text(toml(layers, **grid or GRID))
        return tmp_path / "net.toml"

    return config


def cloud(count, seed=0, width=4):
    """Some points are out of range, and some not finite."""
    rng = np.random.default_rng(seed)
    points = rng.uniform(-0.2, [20, 6, 4, *[1] * (width - 3)], (count, width)).astype(np.float32)
    points[::17, 1], points[5::23, 0] = np.nan, np.inf
    return points


def fix(backend, config, **options):
    return voxtool.fixed_network(
        config=config, device=backend.name, **{"points": 1500, "capacity": 1400} | options
    )


def assert_call(backend, fixed, rows, config, batch=None, **options):
    result = fixed(backend.put(rows), batch=None if batch is None else backend.put(batch))
    expected = voxtool.network(
        rows, config=config, batch=batch, **{"layout": "table", "batch_size": 1} | options
    )
    result.check()
    assert backend.get(result.overflow) == 0
    assert_network(backend.get(result), expected)
    return result, expected


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_small_frame_after_a_large_one_shows_no_stale_rows(backend, write, layout):
    fixed, results = fix(backend, config := write(), layout=layout), set()
    for seed, count in enumerate((1500, 40, 0, 700, 1)):
        result, expected = assert_call(backend, fixed, cloud(count, seed), config, layout=layout)
        assert_same(backend.get(result.trimmed()), expected)
        results.add(result)
    assert len(results) == 1


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda fixed: pickle.loads(pickle.dumps(fixed))])
def test_a_copy_has_buffers_of_its_own(backend, write, copied):
    fixed = fix(backend, config := write())
    result, expected = assert_call(backend, fixed, cloud(300), config)
    assert_call(backend, copied(fixed), cloud(40, 1), config)
    assert_network(backend.get(result), expected)


@pytest.mark.parametrize(("seed", "layout"), list(enumerate(LAYOUTS)))
def test_random_networks_of_voxels(backend, write, seed, layout):
    rng, shape = np.random.default_rng(seed), [(5, 9), (4, 5, 6), (40,), (3, 3, 3, 4)][seed]
    config = write(random_layers(rng, len(shape), 3), shape=shape, dims=len(shape))
    fixed = fix(backend, config, batch_size=2, layout=layout, capacity=2000)
    for count, dtype in ((90, np.int32), (0, np.int32), (10, np.uint8), (60, np.int16)):
        rows = random_voxels(rng, count, 2, shape).astype(dtype)
        assert_call(backend, fixed, rows, config, batch_size=2, layout=layout)


@pytest.mark.parametrize(
    "layer",
    [
        {"mode": "submanifold", "kernel": 5},
        {"mode": "submanifold", "kernel": [1, 3, 7]},
        {"kernel": [3, 3, 5], "stride": 2},
        {"mode": "transposed", "kernel": 2, "stride": 2},
    ],
    ids=str,
)
def test_long_masks_wide_kernels_and_deep_indexes(backend, write, layer):
    layers = [{"name": "a", **layer}, {"name": "b", **SUBM}, {"inverse_of": "a"}]
    config, rng = write(layers, shape=[8, 9000, 7000]), np.random.default_rng(0)
    fixed = fix(backend, config, capacity=5000)
    for count in (600, 50):
        assert_call(backend, fixed, random_voxels(rng, count, 1, SHAPE), config)


def test_one_table_is_sorted_by_several_blocks(backend, write):
    config = write(LAYERS[:1], shape=SHAPE)
    rows = random_voxels(np.random.default_rng(0), 2500, 1, SHAPE)
    assert_call(backend, fix(backend, config, points=2500, capacity=2500), rows, config)


@pytest.mark.parametrize(
    "options",
    [{"max_voxels": 90}, {"max_voxels": 5000}, {"reduce": "max", "max_points": 1}, {"clamp": True}],
    ids=str,
)
def test_voxel_options_and_batches(backend, write, options):
    fixed, rng = fix(backend, config := write(LAYERS[:2]), batch_size=3, **options), np.random.default_rng(0)
    for count in (900, 60):
        assert_call(backend, fixed, cloud(count), config, rng.integers(0, 3, count), batch_size=3, **options)
    assert_call(backend, fixed, cloud(400).reshape(2, 200, 4), config, batch_size=3, **options)


def test_a_crowded_voxel(backend, write):
    fixed = fix(backend, config := write(LAYERS[:1], **GRID | {"max_points": 400}))
    assert_call(backend, fixed, np.concatenate([cloud(700) / 50, cloud(100)]), config)


def test_other_kinds_of_input_in_turn(backend, write):
    fixed, voxels = (
        fix(backend, config := write(LAYERS[:2])),
        random_voxels(np.random.default_rng(0), 99, 1, SHAPE),
    )
    for rows in (cloud(600), cloud(50, width=5), voxels, cloud(300, width=9).astype(np.float64), cloud(20)):
        assert_call(backend, fixed, rows, config)
    points = cloud(100, width=5)
    expected = voxtool.network(points[:, :4], config=config, layout="table")
    assert_network(backend.get(fixed(backend.put(points)[:, :4])), expected)


@pytest.mark.parametrize("kind", [int, np.int32, np.int64])
def test_the_count_may_be_on_the_device(backend, write, kind):
    fixed, points = fix(backend, config := write(), points=500), cloud(800)
    for count in (500, 0, 77):
        result = fixed(backend.put(points), count if kind is int else backend.put(count, kind))
        assert_network(
            backend.get(result), voxtool.network(points[:count], config=config, layout="table", batch_size=1)
        )
    for count in (-1, 801):
        with pytest.raises(voxtool.DataError, match="count is negative, or more"):
            fixed(backend.put(points), count if kind is int else backend.put(count, kind)).check()


def test_exactly_full(backend, write):
    points, config = cloud(900), write()
    counts = counts_of(voxtool.network(points, config=config))
    result, _ = assert_call(backend, fix(backend, config, points=900, capacity=counts), points, config)
    assert {name: book.num_outputs for name, book in result.layers.items()}.items() <= counts.items()


@pytest.mark.parametrize("layout", ["table", "spconv"])
@pytest.mark.parametrize("name", ["points", "input", "subm1", "down1", "subm2", "down2"])
def test_overflow_by_one(backend, write, name, layout):
    points, config = cloud(900), write()
    expected = voxtool.network(points, config=config, layout=layout)
    needed = counts_of(expected) | {"points": len(points)}
    capacity = needed | {name: needed[name] - 1}
    options = {"points": capacity.pop("points"), "capacity": capacity, "layout": layout}
    fixed, on_cpu = (
        fix(backend, config, **options),
        voxtool.fixed_network(config=config, device="cpu", **options),
    )
    assert_call(backend, fixed, points[:40], config, layout=layout)

    result = fixed(backend.put(points))
    place = {"points": "input rows", "input": "the input of layer 'subm1'"}.get(name, f"layer '{name}'")
    for call in (result.check, result.trimmed):
        with pytest.raises(
            voxtool.LimitError, match=f"{needed[name]:,} .* only {needed[name] - 1:,}"
        ) as caught:
            call()
        assert place in str(caught.value)
    found = backend.get(result)
    assert found.overflow == 1
    assert_same(found, on_cpu(points))
    whole = {"down1": 1, "subm2": 1, "down2": 3}.get(name, 0)
    for number, (layer, book) in enumerate(found.layers.items()):
        if number < whole:
            assert_layer(book, expected.layers[layer], layer)
        else:
            assert not book.counter.any()
            assert (getattr(book, "pair_fwd" if layout == "table" else "pair") == -1).all()
    assert_call(backend, fixed, points[:20], config, layout=layout)


@pytest.mark.parametrize("layers", [LAYERS, LAYERS[1:]], ids=["submanifold first", "strided first"])
def test_overflow_and_bad_rows_of_voxels(backend, write, layers):
    config, rows = write(layers), random_voxels(np.random.default_rng(0), 700, 1, SHAPE).astype(np.int64)
    options = {"points": len(rows) + 2, "capacity": {"input": len(rows) + 1, "down1": 500, "down2": 99}}
    fixed, on_cpu = (
        fix(backend, config, **options),
        voxtool.fixed_network(config=config, device="cpu", **options),
    )
    for more, error, message in (
        ([rows[3]], voxtool.DataError, "duplicate"),
        ([(0, -7, 0, 0)], voxtool.DataError, r"negative.*\(0, -7, 0, 0\)"),
        ([(0, 0, 2**40, 0)], voxtool.DataError, "outside"),
        ([(1, 0, 0, 0)], voxtool.DataError, "outside"),
        (rows[:2], voxtool.LimitError, "voxels"),
        (rows[:3], voxtool.LimitError, "input rows"),
    ):
        assert_call(backend, fixed, rows, config)
        result = fixed(backend.put([*more, *rows]))
        with pytest.raises(error, match=message):
            result.check()
        found = backend.get(result)
        assert found.overflow == 1
        assert not any(found.counts.values())
        assert_same(found, on_cpu(np.array([*more, *rows])))
    assert_call(backend, fixed, rows[:9], config)


@pytest.mark.parametrize("max_voxels", [None, 50])
@pytest.mark.parametrize("frame", [-1, 2, 2**32])
def test_bad_rows_of_batch(backend, write, frame, max_voxels):
    options = {"batch_size": 2, "max_voxels": max_voxels}
    fixed, batch = fix(backend, config := write(LAYERS[:2]), **options), np.arange(300) % 2
    assert_call(backend, fixed, cloud(300), config, batch, **options)
    result = fixed(backend.put(cloud(200)), batch=backend.put([frame, *batch[:199]]))
    with pytest.raises(voxtool.DataError, match="batch number is outside 0 to 1"):
        result.check()
    assert (backend.get(result.input_inverse) == -1).all()
    assert not backend.get(result.features).any()


@pytest.mark.gpu
def test_a_call_neither_allocates_nor_waits_and_an_interrupted_one_leaves_no_trace(write, monkeypatch):
    from tests.helpers.backend import Backend
    from voxtool.backends.cuda import runtime, streams

    cuda = Backend("cuda")
    fixed, points = fix(cuda, config := write()), cuda.put(cloud(900))
    with monkeypatch.context() as patch:
        for owner, name in ((streams, "alloc"), (runtime, "empty"), (runtime, "compile_kernels")):
            patch.setattr(owner, name, None)
        for name in ("streamSynchronize", "deviceSynchronize"):
            patch.setattr(runtime.cudart, name, None)
        fixed(points)
        patch.setattr(streams.SideStream, "follow", None)
        with pytest.raises(TypeError):
            fixed(points[:10])
    assert_call(cuda, fixed, cloud(20), config)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 0}, "at least 1"),
        ({"capacity": 2**31}, "exceeds the limit"),
        ({"capacity": 1.5}, "whole number"),
        ({"capacity": {"subm1": 5, "down2": 5}}, "No capacity is given for 'down1'"),
        ({"capacity": {"sumb1": 5}}, "Did you mean 'subm1'"),
        ({"points": 0}, "points must be at least 1"),
        ({"layout": "tabel"}, "Unknown layout"),
        ({"config": None, "preset": "spunet-scannet"}, "follows the data"),
    ],
)
def test_wrong_options(write, options, message):
    with pytest.raises(voxtool.OptionError, match=message):
        voxtool.fixed_network(**{"config": write(), "points": 9, "capacity": 9, "device": "cpu"} | options)


def test_wrong_inputs(backend, write):
    fixed = fix(backend, write(LAYERS[:1]))
    for rows, count, message in (
        (np.zeros((5, 3), np.int32), None, r"not \[N, 4\]"),
        (np.zeros((5, 2)), None, "x, y and z"),
        (np.zeros((2, 5, 3)), None, "batch_size is 1"),
        (cloud(5), backend.put(1.0), "one int32 or int64"),
    ):
        with pytest.raises(voxtool.DataError, match=message):
            fixed(backend.put(rows), count)
    with pytest.raises(voxtool.DataError, match="no voxel_size and range"):
        fix(backend, write(LAYERS[:1], shape=SHAPE))(backend.put(cloud(5)))
