"""`voxtool rulebook` with --parents, --cross and --onto, and the commands that take its result."""

from pathlib import Path

import h5py
import numpy as np
import pytest

import voxtool as library
from tests.helpers.oracle import assert_arrays, brute_force_rulebook, in_layout, random_voxels
from tests.helpers.running import refuse, succeed, voxtool, write

SHAPE = (5, 6, 7)
COORDS, CELLS = (random_voxels(np.random.default_rng(seed), 90, 2, SHAPE) for seed in (0, 1))
CASES = {
    "--kernel 3 --stride 2 --parents": (
        {"kernel": 3, "stride": 2, "parents": True},
        "parent 3x3x3, stride 2\n",
    ),
    "--kernel 2 --subm": ({"kernel": 2, "subm": True}, "submanifold 2x2x2\n"),
    "--kernel 3 --subm --cross": ({"kernel": 3, "subm": True, "cross": True}, "submanifold 3x3x3 cross\n"),
    "--kernel 3 --subm --onto cells.npy": (
        {"kernel": 3, "subm": True, "onto": CELLS},
        "regular 3x3x3, padding 1, onto given cells\n",
    ),
}


@pytest.fixture
def scene():
    np.save("cells.npy", CELLS)
    return write("in.h5", {"spatial_shape": SHAPE}, coords=COORDS, features=np.ones((len(COORDS), 1), "f4"))


@pytest.mark.parametrize("flags", CASES)
def test_it_is_stored_shown_verified_and_convolved(device, scene, flags):
    options, shown = CASES[flags]
    expected = brute_force_rulebook(COORDS, SHAPE, **options)
    succeed("rulebook", scene, flags, device)
    book = library.load("in.rulebook.h5")
    assert_arrays(book, in_layout(expected, "pairs") | {"features": np.ones((len(COORDS), 1), "f4")})
    assert (book.cross, book.onto) == ("cross" in options, "onto" in options)
    text = voxtool("info in.rulebook.h5").out
    assert shown in text
    assert "format version 2" in text
    succeed("verify in.rulebook.h5")
    np.save("w.npy", np.ones((len(expected.counter), 1, 1), "f4"))
    succeed("conv in.rulebook.h5 --weights w.npy -o y.h5", device)
    reads = np.bincount(expected.rulebook[1], minlength=len(expected.out_indices))
    np.testing.assert_array_equal(library.load("y.h5").features[:, 0], reads)


def test_an_ordinary_rulebook_is_written_as_it_always_was(scene):
    succeed("rulebook", scene, "--kernel 3 --subm")
    with h5py.File("in.rulebook.h5") as file:
        assert file.attrs["format_version"] == 1
        assert not {"cross", "onto"} & set(file.attrs)
        assert "cross" not in file.attrs["options"]


def test_up_again_onto_a_stored_rulebook(device, scene):
    succeed("rulebook", scene, "--kernel 2 --stride 2 --parents -o down.h5", device)
    succeed(
        "rulebook down.h5::/out_indices --kernel 2 --stride 2 --transposed --onto down.h5 -o up.h5", device
    )
    up = library.load("up.h5")
    assert (up.out_shape, up.num_pairs) == (SHAPE, len(COORDS))
    np.testing.assert_array_equal(up.out_indices, COORDS)


def test_negative_cells_in_two_tables_with_the_same_columns(device):
    Path("in.csv").write_text("a,b\n-3,10\n-2,10\n")
    Path("to.csv").write_text("a,b\n-2,10\n-4,10\n7,9\n")
    command = "rulebook in.csv --columns b,a --dims 2 --kernel 1,3 --subm --onto to.csv"
    assert "--shift" in refuse(command, device)
    assert succeed(command, "--shift", device)["shift"] == [9, -4]
    book = library.load("in.rulebook.h5")
    assert book.out_indices.tolist() == [[0, 1, 2], [0, 1, 0], [0, 0, 11]]
    assert book.rulebook.tolist() == [[0, 1, 0], [0, 0, 1]]


def test_the_cells_are_never_replaced_and_bad_ones_are_named(scene):
    write("to.h5", coords=CELLS)
    before = Path("to.h5").read_bytes()
    refuse("rulebook", scene, "--kernel 1 --onto to.h5 -o to.h5 --force")
    assert Path("to.h5").read_bytes() == before
    assert "absent.npy" in refuse("rulebook", scene, "--kernel 1 --onto absent.npy")
    np.save("twice.npy", CELLS[[0, 0]])
    assert "the onto cells: Rows that duplicate" in refuse("rulebook", scene, "--kernel 1 --onto twice.npy")


def test_a_batch_follows_each_input_to_its_cells(scene):
    np.save("in.to.npy", CELLS)
    command = "batch rulebook", scene, "--kernel 1 --onto {stem}.to.npy -o out"
    for rows in (50, 20):
        np.save("in.to.npy", CELLS[:rows])
        succeed(*command)
        np.testing.assert_array_equal(library.load("out/in.rulebook.h5").out_indices, CELLS[:rows])
    assert "--tile" in voxtool(*command, "--tile 4 --force").err
