"""`verify` on parent layers, even and cross-shaped kernels and given outputs, with right checksums."""

from dataclasses import replace

import numpy as np
import pytest

import voxtool
from tests.helpers.oracle import random_voxels
from tests.helpers.rulebooks import SEARCHED
from voxtool.store.verify import verify

SHAPE = (5, 6, 7)
COORDS, CELLS = (random_voxels(np.random.default_rng(seed), 90, 2, SHAPE) for seed in (0, 1))
LAYERS = SEARCHED | {"onto": {"kernel": 3, "padding": 1, "onto": CELLS}}


@pytest.fixture
def problems(tmp_path):
    def check(result):
        voxtool.save(result, tmp_path / "out.h5", force=True)
        return "\n".join(verify(tmp_path / "out.h5").problems)

    return check


@pytest.mark.parametrize("name", LAYERS)
def test_right_ones_pass_and_a_missing_pair_is_found(problems, name):
    for layout in ("table", "paddle", "pairs"):
        book = voxtool.rulebook(COORDS, SHAPE, layout=layout, **LAYERS[name])
        assert problems(book) == problems(book.inverse()) == ""
    counter = book.counter.copy()
    counter[-1] -= 1
    short = {"rulebook": book.rulebook[:, :-1].copy(), "offsets": np.append(0, counter.cumsum())}
    assert "lacks the pair" in problems(replace(book, counter=counter, num_pairs=book.num_pairs - 1, **short))


@pytest.mark.parametrize(
    ("rows", "message"),
    [([[0, 0]], "lacks the parent of row 1"), ([[0, 0], [0, 1], [0, 2]], "no voxel's parent")],
)
def test_wrong_parents_are_found(problems, rows, message):
    book = voxtool.rulebook([[0, 0], [0, 3]], 6, kernel=1, stride=2, parents=True)
    assert message in problems(replace(book, out_indices=np.int32(rows)))


def test_a_rulebook_that_hides_what_it_is_is_found(problems):
    assert "out of order" in problems(replace(voxtool.rulebook(COORDS, SHAPE, **LAYERS["onto"]), onto=False))
    assert "counter" in problems(replace(voxtool.rulebook(COORDS, SHAPE, **LAYERS["cross"]), cross=False))
