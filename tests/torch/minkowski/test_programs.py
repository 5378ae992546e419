"""Whole programs give the answers that MinkowskiEngine gave."""

from pathlib import Path

import numpy as np
import pytest

from tests.helpers.optional import OnFirstUse, installed

programs = OnFirstUse("tests.helpers.minkowski_programs")
pytestmark = installed("torch")
ANSWERS = dict(np.load(Path(__file__).with_name("answers.npz")))


@pytest.mark.parametrize("name", dict.fromkeys(key.partition("/")[0] for key in ANSWERS))
def test_a_stored_answer(name, device):
    for key, found in programs.answer(pytest.importorskip("voxtool.minkowski"), name, device).items():
        expected = ANSWERS[key]
        assert found.shape == expected.shape, key
        assert np.linalg.norm(found - expected) <= (expected.dtype.kind == "f") * 1e-4 * np.linalg.norm(
            expected
        ), key
