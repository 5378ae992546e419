"""`spconv.test_utils`: what test suites for sparse layers use."""

import unittest
from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

import numpy as np


class TestCase(unittest.TestCase):
    """Assertions on arrays. Shapes must be equal, with no broadcasting."""

    def assertAllEqual(self, a: Any, b: Any) -> None:
        """The arrays are equal, and have their NaNs in the same places."""
        self.assertEqual(np.shape(a), np.shape(b))
        np.testing.assert_array_equal(a, b)

    def assertAllClose(self, a: Any, b: Any, rtol: float = 1e-6, atol: float = 1e-6, msg: str = "") -> None:
        """The arrays are close, or those of two dicts with the same keys are."""
        if isinstance(a, dict) != isinstance(b, dict):
            raise ValueError(f"Only one of the two is a dict. {msg}")
        if isinstance(a, dict):
            self.assertCountEqual(a, b, msg)
            for key in a:
                self.assertAllClose(a[key], b[key], rtol, atol, f"{key}: {msg}")
        else:
            self.assertEqual(np.shape(a), np.shape(b), msg or None)
            np.testing.assert_allclose(a, b, rtol, atol, err_msg=msg)


def params_grid(*params: Iterable[Any]) -> list[list[Any]]:
    """Every choice of one value from each argument. The last one varies fastest."""
    return [list(choice) for choice in product(*params)]


def generate_sparse_data(
    shape: Sequence[int],
    num_points: Sequence[int],
    num_channels: int,
    integer: bool = False,
    data_range: Sequence[Any] = (-1, 1),
    with_dense: bool = True,
    dtype: Any = np.float32,
    shape_scale: int = 1,
) -> dict[str, np.ndarray]:
    """Random `features`, int32 `indices` with the frame's number last, and `features_dense` `[B, C, *shape]`.

    Frame b has `num_points[b]` distinct cells, at multiples of `shape_scale`. One seed of NumPy's global
    generator gives the data that it gives in spconv, so that tolerances which were tuned there still hold.
    """
    lattice = np.moveaxis(np.indices([size // shape_scale for size in shape]), 0, -1)
    cells = (lattice.swapaxes(0, 1) if len(shape) > 1 else lattice).reshape(-1, len(shape)) * shape_scale
    if max(num_points) > len(cells):
        raise ValueError(f"A frame has only {len(cells):,} cells, not {max(num_points):,}.")
    frames = []
    for frame, count in enumerate(num_points):
        cells = cells[np.random.permutation(len(cells))]
        frames.append(np.column_stack([cells[:count], np.full(count, frame)]))
    indices = np.concatenate(frames).astype(np.int32)
    draw = np.random.randint if integer else np.random.uniform
    features = draw(data_range[0], data_range[1], (len(indices), num_channels)).astype(dtype)
    data = {"features": features, "indices": indices}
    if with_dense:
        data["features_dense"] = dense = np.zeros((len(frames), num_channels, *shape), dtype)
        np.moveaxis(dense, (0, 1), (-2, -1))[tuple(indices.T)] = features
    return data
