"""What only a real GPU can show: large inputs, repeatability, torch tensors, streams and threads."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest

import voxtool
from tests.helpers.oracle import assert_arrays
from tests.helpers.rulebooks import MODES, each_mode
from tests.helpers.scenes import shell
from voxtool.backends.arrays import to_host

pytestmark = pytest.mark.real_gpu


@cache
def scene(shuffled, side=448):
    coords = shell(side)[0]
    return np.random.default_rng(0).permutation(coords) if shuffled else coords


def arrays_of(book):
    return {name: value for name, value in vars(book.map_arrays(to_host)).items() if hasattr(value, "dtype")}


@each_mode
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(("layout", "grid"), [("pairs", 448), ("table", 20_000)])
def test_a_large_scene_equals_the_cpu_on_every_run(options, shuffled, layout, grid):
    import cupy

    expected = arrays_of(voxtool.rulebook(scene(shuffled), grid, layout=layout, **options))
    coords = cupy.asarray(scene(shuffled))
    for _ in range(3):
        assert_arrays(voxtool.rulebook(coords, grid, layout=layout, **options).map_arrays(to_host), expected)


@pytest.mark.parametrize("width", [3000, 1_600_000])  # The wider index's top outgrows the cache.
def test_millions_of_shuffled_rows_give_the_sorted_rows_pairs(width):
    import cupy

    rows = np.argwhere(np.random.default_rng(0).random((1, 2500, 3000)) < 0.5).astype(np.int32)
    order = np.random.default_rng(1).permutation(len(rows))

    def built(coords, layout):
        return voxtool.rulebook(cupy.asarray(coords), (2500, width), kernel=3, subm=True, layout=layout)

    tables = []
    for coords in (rows[order], rows):  # After sorted rows, there would be no room for staging.
        tables.append(table := built(coords, "table").pair_fwd.get())
        offsets, inputs = np.nonzero(table[::-1] >= 0)
        np.testing.assert_array_equal(
            built(coords, "pairs").rulebook.get(), [inputs, table[::-1][offsets, inputs]]
        )
    np.testing.assert_array_equal(np.append(order, -1)[tables[0]], tables[1][:, order])


def test_torch_tensors_are_shared_and_run_on_torchs_stream():
    torch = pytest.importorskip("torch")
    rows = scene(True, 64)
    expected = arrays_of(voxtool.rulebook(rows, 64, **MODES["strided"]))
    source = torch.from_numpy(rows).cuda()
    coords = torch.full_like(source, -1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # On any other stream, the rows would still be -1.
        coords.copy_(source)
        book = voxtool.rulebook(coords, 64, batch_size=1, **MODES["strided"])
        torch.cuda.current_stream().synchronize()
    assert book.coords.data.ptr == coords.data_ptr()
    assert_arrays(book.map_arrays(to_host), expected)


def test_a_result_from_torchs_stream_is_safe_to_use_on_cupys():
    import cupy

    torch = pytest.importorskip("torch")
    rows = torch.arange(1000, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        for value in (1, 2):  # The first round compiles.
            dense = torch.zeros_like(rows)
            torch.cuda._sleep(50_000_000)
            found = voxtool.nonzero(dense.add_(value), values=True, count=1000).features
            assert voxtool.gather(found, cupy.asarray([999])).get().tolist() == [value]


def test_lazily_negated_tensors_keep_their_sign():
    torch = pytest.importorskip("torch")
    numbers = torch.tensor([1 + 2j], device="cuda").conj()
    assert voxtool.gather(numbers, [0]).get().tolist() == [1 - 2j]
    assert voxtool.gather(numbers.imag, [0]).get().tolist() == [-2]


def test_threads_on_their_own_streams():
    import cupy

    def run(side):
        rows = scene(True, side)
        with cupy.cuda.Stream(non_blocking=True):
            coords = cupy.asarray(rows)
            for mode in ("submanifold", "strided"):
                books = [voxtool.rulebook(coords, side, **MODES[mode]) for _ in range(20)]
                expected = arrays_of(voxtool.rulebook(rows, side, **MODES[mode]))
                for book in books:
                    assert_arrays(book.map_arrays(to_host), expected)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, [40, 60, 80, 100]))


def test_running_out_of_gpu_memory_gives_the_sizes():
    import cupy

    pool = cupy.cuda.MemoryPool()
    pool.set_limit(size=32 << 20)
    coords = cupy.asarray(scene(False))
    with (
        cupy.cuda.using_allocator(pool.malloc),
        pytest.raises(voxtool.LimitError, match=r"bytes.*\n.*run on the CPU"),
    ):
        voxtool.rulebook(coords, **MODES["submanifold-5"])


def test_a_result_that_fits_only_without_staging(monkeypatch):
    import cupy

    monkeypatch.setattr("voxtool.ops.rulebook.cuda.workspace.STAGE_FROM_ROWS", 1)
    rows, options = scene(True), MODES["submanifold"] | {"layout": "table"}
    pool, coords = cupy.cuda.MemoryPool(), cupy.asarray(rows)
    pool.set_limit(size=170 * len(rows))  # The result takes 112 bytes a row, and staging 64.
    with cupy.cuda.using_allocator(pool.malloc):
        book = voxtool.rulebook(coords, 448, batch_size=1, **options)
    np.testing.assert_array_equal(book.pair_fwd.get(), voxtool.rulebook(rows, 448, **options).pair_fwd)


def test_more_than_two_to_the_31_pairs():
    import cupy

    if cupy.cuda.runtime.memGetInfo()[0] < 24 << 30:
        pytest.skip("needs 24 GiB of GPU memory")
    rows, kernel = 2**27 + 9, 17
    coords = cupy.zeros((rows, 2), "int32")
    coords[:, 1] = cupy.arange(rows, dtype="int32")
    with cupy.cuda.using_allocator(None):
        book = voxtool.rulebook(coords, kernel=kernel, subm=True)
        assert book.counter.tolist() == [rows - abs(tap - 8) for tap in range(kernel)]
        assert book.num_pairs == book.offsets[-1].item() > 2**31
        assert book.rulebook[:, -1].tolist() == [rows - 1, rows - 9]
        del book
        with pytest.raises(voxtool.LimitError, match="paddle"):
            voxtool.rulebook(coords, kernel=kernel, subm=True, layout="paddle")
