"""`fixed_network` on real frames and in CUDA graphs, which only a GPU can run."""

from functools import cache

import numpy as np
import pytest

import voxtool
from tests.helpers.padded import assert_network
from tests.helpers.scenes import lidar_points
from voxtool.backends.arrays import to_host

pytestmark = pytest.mark.real_gpu
PRESET, ROOM = "centerpoint-waymo", {"points": 170_000, "capacity": 100_000}
LENGTHS = (160_000, 900, 0, 70_000)


@cache
def scan():
    points = np.ascontiguousarray(lidar_points(0), np.float32)
    points[::101] = np.nan
    return points


@cache
def expected(length, layout="table"):
    return voxtool.network(scan()[:length], preset=PRESET, layout=layout, batch_size=1)


def assert_result(result, length, layout="table"):
    result.check()
    assert_network(result.map_arrays(to_host), expected(length, layout))


@pytest.mark.parametrize("layout", ["pairs", "paddle", "spconv"])
def test_whole_frames_as_lists(layout):
    fixed = voxtool.fixed_network(PRESET, **ROOM, layout=layout)
    for length in LENGTHS[:2]:
        assert_result(fixed(scan()[:length]), length, layout)


def test_ten_thousand_replays_of_a_cupy_graph_take_no_memory():
    import cupy

    fixed, pool = voxtool.fixed_network(PRESET, **ROOM), cupy.get_default_memory_pool()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        points, count = cupy.asarray(scan()), cupy.zeros((), "int32")
        lengths = cupy.asarray(LENGTHS, "int32")
        held = pool.used_bytes()
        stream.begin_capture()  # The very first call.
        result = fixed(points, count)
        graph = stream.end_capture()
        for number in range(10_000 + len(LENGTHS)):
            count.data.copy_from_device_async(lengths[number % len(LENGTHS)].data, 4, stream)
            graph.launch(stream)
            if number >= 10_000:
                assert_result(result, LENGTHS[number % len(LENGTHS)])
        assert pool.used_bytes() <= held


def test_a_graph_reports_an_overflow_and_recovers():
    import cupy

    needed = expected(LENGTHS[0]).layers["spconv3"].num_outputs
    capacity = dict.fromkeys(expected(0).layers, 100000) | {"spconv3": needed - 1}
    fixed = voxtool.fixed_network(PRESET, points=170_000, capacity=capacity)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        points, count = cupy.asarray(scan()), cupy.array(LENGTHS[0])
        stream.begin_capture()
        result = fixed(points, count)
        graph = stream.end_capture()
        graph.launch(stream)
        with pytest.raises(voxtool.LimitError, match=f"'spconv3': There are {needed:,}"):
            result.check()
        count.set(np.array(900))
        graph.launch(stream)
    assert_result(result, 900)


def test_a_torch_graph_and_tensors_that_share_the_buffers():
    torch = pytest.importorskip("torch")
    fixed, graph = voxtool.fixed_network(PRESET, **ROOM), torch.cuda.CUDAGraph()
    points, count = torch.from_numpy(scan()).cuda(), torch.tensor(5, device="cuda")
    result = fixed(points, count)
    table, rows = torch.from_dlpack(result.layers["res2"].pair_bwd), torch.from_dlpack(result.counts["res2"])
    with torch.cuda.graph(graph):
        assert fixed(points, count) is result
        pairs = (table >= 0).sum()
    for length in LENGTHS:
        count.fill_(length)
        graph.replay()
        assert_result(result, length)
        book = expected(length).layers["res2"]
        assert (rows.item(), pairs.item()) == (book.num_outputs, book.num_pairs)


def test_shuffled_voxels_of_a_u_net():
    import cupy

    voxels = voxtool.voxelize(scan(), 0.2, axes="xyz")
    rows, options = (
        np.random.default_rng(0).permutation(voxels.coords),
        {"preset": "spunet-scannet", "shape": (900, 900, 128)},
    )
    fixed = voxtool.fixed_network(**options, **ROOM)
    for length in (len(rows), 3000):
        found = fixed(cupy.asarray(rows), length).map_arrays(to_host)
        assert_network(found, voxtool.network(rows[:length], layout="table", **options))
