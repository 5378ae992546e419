"""Wrong results are saved with right checksums, so only the invariants can catch them."""

import subprocess
from dataclasses import replace

import h5py
import numpy as np
import pytest

import voxtool
from tests.helpers.examples import MODES, NAMES, example, flip, needs, stored_bytes
from tests.helpers.oracle import brute_force_rulebook, in_layout, random_voxels
from tests.helpers.running import COMMAND
from voxtool import FileError
from voxtool.core.geometry import LAYOUTS
from voxtool.store.damage import damaged_datasets
from voxtool.store.results import write_result
from voxtool.store.verify import arrays as verify_arrays, rulebook as verify_rulebook, verify


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.h5"


@pytest.fixture
def problems(path):
    def check(result):
        path.unlink(missing_ok=True)
        write_result(result, path, sync=False)
        return "\n".join(verify(path).problems)

    return check


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(verify_arrays, "_STEP", 16)


@pytest.mark.parametrize("name", NAMES)
def test_right_results_pass(problems, name):
    assert problems(example(name)) == ""


def test_random_geometries_pass(problems):
    rng = np.random.default_rng(1)
    for _ in range(25):
        shape = rng.integers(7, 10, dims := rng.integers(1, 5)).tolist()
        options = {name: rng.integers(1, 4, dims).tolist() for name in ("kernel", "stride", "dilation")}
        options |= {"padding": rng.integers(0, 3, dims).tolist(), "transposed": bool(rng.integers(2))}
        book = voxtool.rulebook(
            random_voxels(rng, 9, 2, shape), shape, layout=rng.choice(LAYOUTS).item(), **options
        )
        assert problems(book) == problems(book.inverse()) == ""


def test_any_triangle_passes(problems):
    for rows, cols in (0, 5), (3, 9), (9, 3):
        for offset in -11, -4, 0, 2, 11:
            assert problems(voxtool.triu_indices(rows, cols, offset)) == ""
    assert problems(voxtool.triu_indices(100_000, start=2**32 - 20, stop=2**32 + 20)) == ""


@pytest.mark.parametrize("compress", ["none", "gzip", "zstd"])
@pytest.mark.parametrize("name", ["rulebook-with-all", "network-table", "voxelize", "nonzero", "triu"])
def test_one_flipped_bit_in_any_dataset_fails(path, name, compress):
    needs(compress)
    voxtool.save(example(name), path, compress=compress)
    assert damaged_datasets(path) == []
    for dataset, span in stored_bytes(path).items():
        flip(path, span[len(span) // 2])
        assert any(problem.startswith(f"/{dataset} ") for problem in verify(path).problems)
        flip(path, span[len(span) // 2])
    flip(path, span[len(span) // 2])
    assert dataset in damaged_datasets(path)


@pytest.mark.parametrize("name", [name for name in NAMES if not name.startswith(("empty", "network"))])
def test_one_changed_index_in_any_array_fails(problems, name):
    result, rng = example(name), np.random.default_rng(2)
    free = {"features", "batch_ids", "input_inverse"}  # These may hold other values and still be right.
    for field, array in vars(result).items():
        if isinstance(array, np.ndarray) and array.size and field not in free:
            # A moved voxel may be a right one of another input, unless it leaves the grid.
            for change in (1, 1000) if field != "coords" and "inverse" not in name else (1000,):
                wrong = array.copy()
                wrong.flat[rng.integers(array.size)] += change
                assert problems(replace(result, **{field: wrong})), (field, change)


def without_pair(book, layout, number):
    """A rulebook that lacks one pair, and is consistent in every other way."""
    pairs = brute_force_rulebook(book.coords, book.spatial_shape, **MODES[book.mode])
    pairs.counter[np.searchsorted(pairs.offsets, number, "right") - 1] -= 1
    pairs.offsets[1:] = np.cumsum(pairs.counter)
    pairs.rulebook = np.delete(pairs.rulebook, number, axis=1)
    return replace(book, num_pairs=book.num_pairs - 1, **in_layout(pairs, layout))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mode", MODES)
def test_a_missing_pair_fails(problems, mode, layout):
    book = example(f"{mode}-{layout}")
    for number in 0, book.num_pairs // 2, book.num_pairs - 1:
        wrong = without_pair(book, layout, number)
        assert "lacks the pair" in problems(wrong)
        assert "lacks the pair" in problems(wrong.inverse())


def test_beyond_the_sample_a_wrong_pair_still_fails(path, problems, monkeypatch):
    monkeypatch.setattr(verify_rulebook, "SAMPLE_LOOKUPS", 27 * 5)
    book = example("regular-pairs")
    assert (problems(book), verify(path).rows_rebuilt) == ("", 5)
    for number in range(0, book.num_pairs, 19):
        wrong = book.rulebook.copy()
        wrong[1, number] = (wrong[1, number] + 1) % book.num_outputs
        assert "joins cells" in problems(replace(book, rulebook=wrong))


def swapped(array, first=0):
    array = array.copy()
    array[[first, first + 1]] = array[[first + 1, first]]
    return array


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("regular-pairs", lambda r: {"rulebook": swapped(r.rulebook.T).T}, "out of order"),
        ("regular-pairs", lambda r: {"rulebook": r.rulebook.astype("i8")}, "is int64, not int32"),
        ("regular-pairs", lambda r: {"out_shape": (9, 9, 9)}, "does not fit the geometry"),
        ("regular-pairs", lambda r: {"kernel": (3, 9)}, "not 3 whole numbers"),
        ("regular-pairs", lambda r: {"stride": (0, 1, 1)}, "from 1"),
        ("regular-pairs", lambda r: {"mode": "deformable"}, "unknown"),
        ("regular-pairs", lambda r: {"features": np.ones(3)}, "features does not have"),
        ("regular-pairs", lambda r: {"batch_ids": np.ones(1)}, "every frame"),
        ("regular-pairs", lambda r: {"input_inverse": np.zeros(3, "i4")}, "leads to row 1"),
        ("regular-pairs-inverse", lambda r: {"attrs": {}}, "inverse_of"),
        (
            "transposed-pairs",
            lambda r: {"out_indices": np.int32([*r.out_indices, [1, 12, 14, 16]])},
            "no pair reaches",
        ),
        ("conv", lambda r: {"coords": r.coords[[0, *range(len(r.coords) - 1)]]}, "row 1 of coords repeats"),
        ("coalesce", lambda r: {"coords": swapped(r.coords)}, "out of order"),
        ("voxelize", lambda r: {"not_finite": 0}, "leaves out"),
        (
            "nonzero",
            lambda r: {"coords": swapped(r.coords, 15)},
            "row 16 of coords is repeated or out of order",
        ),
        ("nonzero", lambda r: {"features": ~r.features}, "features[0] is zero"),
        ("nonzero-padded", lambda r: {"coords": swapped(r.coords, 2)}, "outside the grid"),
        ("triu", lambda r: {"indices": r.indices[:, :-1]}, "pairs, not"),
        (
            "triu",
            lambda r: {"attrs": {**r.attrs, "start": 2, "stop": r.attrs["stop"] - 1}},
            "pair 0 is wrong",
        ),
        ("network-pairs", lambda r: {"coords": swapped(r.coords)}, "layer subm are neither"),
        (
            "network-pairs",
            lambda r: {"layers": {"a": replace(r.layers["down"], padding=(1, 1, 1))}},
            "/layers/a: the output grid",
        ),
    ],
)
def test_broken_invariants_are_named(problems, name, change, words):
    assert words in problems(replace(example(name), **change(example(name))))


def test_every_result_in_a_file_is_checked(path):
    voxtool.save(example("network-pairs"), path)
    voxtool.save(example("conv"), f"{path}::/more/conv")
    found = verify(path)
    assert (found.ok, found.results, found.rulebooks) == (True, 2, 3)
    with h5py.File(path, "r+") as file:
        del file["more/conv/features"], file["layers/down"].attrs["kernel"]
    assert verify(path).problems == ("/layers/down lacks kernel", "/more/conv/features is missing")
    with pytest.raises(FileError, match="no voxtool result"):
        verify(f"{path}::/coords")


@pytest.mark.parametrize("group", ["", "::/new", "::/added"])
def test_zeros_among_the_strings_are_damage_and_no_endless_loop(path, group):
    if group == "::/added":
        h5py.File(path, "w").close()
    voxtool.save(example("conv"), f"{path}{group}")
    data = path.read_bytes()
    at = data.rindex(b"GCOL") + 40
    path.write_bytes(data[:at] + bytes(64) + data[at + 64 :])
    # In a process of its own, since nothing interrupts that loop.
    for words in (["verify"], ["info"], ["coalesce", "-o", path.with_name("other.h5")]):
        done = subprocess.run(
            [*COMMAND, *words, path], capture_output=True, text=True, timeout=120, check=False
        )
        assert "attributes is damaged" in done.stdout + done.stderr
        assert done.returncode == 1 or words == ["info"]  # It lists whatever it can.


def test_damage_to_a_layers_own_checksums_fails_as_loading_does(path):
    voxtool.save(example("network-pairs"), path)
    with h5py.File(path, "r+") as file:
        attrs = file["layers/down"].attrs
        attrs["checksums"] = attrs["checksums"].replace('"counter": "', '"counter": "0')
    with pytest.raises(FileError, match="checksum"):
        voxtool.load(path)
    assert verify(path).problems == ("/layers/down has other checksums than its network",)
    assert damaged_datasets(path) == ["layers/down"]
