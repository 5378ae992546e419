"""Convolution through BLAS.

An offset's pairs are gathered, multiplied, and added to their output rows. In a narrow layer the adding costs
the most, so the offsets that most rows have are instead gathered side by side, for one product.
"""

from collections.abc import Iterator
from itertools import pairwise
from weakref import WeakKeyDictionary

import numpy as np

from voxtool.host.memory import check_host_memory
from voxtool.ops.conv.pairs import typed_pairs, unsound
from voxtool.ops.rulebook import Rulebook

_BATCH_VALUES = 1 << 17
"""So that a batch stays in the cache."""
_LEAST_BATCH = 512


class _Direction:
    """A rulebook's checked pairs, leading to its output rows or to its input rows."""

    def __init__(self, pairs: list[np.ndarray], rows: int) -> None:
        self.pairs, self.rows = pairs, rows
        """For each offset, `[2, pairs]`: its sources and its targets. Then the number of target rows."""
        self._kept: tuple[list[int], np.ndarray] = [], np.empty((rows, 0), np.int32)

    def common_offsets(self, in_channels: int, out_channels: int) -> list[int]:
        """Those for which a product for every row costs less than adding each pair to its row."""
        product = in_channels * out_channels / 35  # Nanoseconds, as are the costs of moving a row.
        least = self.rows * (10 + product) / (50 + 1.35 * product)  # A small product is slower.
        return [offset for offset, own in enumerate(self.pairs) if own.shape[1] > least]

    def table(self, offsets: list[int]) -> np.ndarray:
        """`[rows, len(offsets)]`: each target's sources plus 1, or 0. The latest is kept."""
        if (kept := self._kept)[0] != offsets:
            check_host_memory(8 * len(offsets) * self.rows, f"A table of {self.rows:,} voxels")
            table = np.zeros((len(offsets), self.rows), np.int32)
            for line, offset in zip(table, offsets, strict=True):
                line[self.pairs[offset][1]] = self.pairs[offset][0] + 1
            kept = self._kept = offsets, np.ascontiguousarray(table.T)
        return kept[1]


_checked: WeakKeyDictionary[Rulebook, tuple[_Direction, _Direction]] = WeakKeyDictionary()


def _distinct_rows(rows: np.ndarray, places: np.ndarray) -> bool:
    """Whether `rows` are distinct indices of `places`, which is scratch."""
    if not rows.size or not 0 <= rows.min() <= rows.max() < len(places):
        return not rows.size
    if (rows[1:] > rows[:-1]).all():
        return True
    places[rows] = numbers = np.arange(len(rows), dtype=places.dtype)
    return np.array_equal(places.take(rows), numbers)


def _directions(book: Rulebook) -> tuple[_Direction, _Direction]:
    """Forward and backward."""
    if book not in _checked:
        pairs, offsets = typed_pairs(book)
        if (np.diff(offsets, prepend=0, append=pairs.shape[1]) < 0).any():
            raise unsound()
        found = [pairs[:, begin:end] for begin, end in pairwise(offsets.tolist())]
        for side, count in enumerate((book.num_inputs, book.num_outputs)):
            places = np.empty(count, np.int32)
            if not all(_distinct_rows(each[side], places) for each in found):
                raise unsound()
        swapped = [each[::-1] for each in found]
        _checked[book] = _Direction(found, book.num_outputs), _Direction(swapped, book.num_inputs)
    return _checked[book]


def _batches(pairs: np.ndarray, channels: int) -> Iterator[np.ndarray]:
    step = max(_BATCH_VALUES // channels, _LEAST_BATCH)
    for first in range(0, pairs.shape[1], step):
        yield pairs[:, first : first + step].astype(np.intp)


def _summed(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"f{max(dtype.itemsize, 4)}")


def _widened(rows: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if rows.dtype != dtype or not rows.flags.c_contiguous:
        check_host_memory(rows.size * dtype.itemsize, f"A {dtype} copy of {len(rows):,} rows")
    return np.ascontiguousarray(rows, dtype)


def _whole_rows(array: np.ndarray) -> np.ndarray:
    """Each row as one item, which NumPy scatters several times as fast."""
    return array.view(f"V{array.shape[1] * array.itemsize}")[:, 0]


def _multiply_side_by_side(
    rows: np.ndarray, weights: np.ndarray, table: np.ndarray, output: np.ndarray
) -> None:
    check_host_memory(rows.nbytes, f"A copy of {len(rows):,} rows")
    padded = np.concatenate([np.zeros_like(rows[:1]), rows])
    matrix = weights.astype(rows.dtype).reshape(-1, weights.shape[2])
    step = max(_BATCH_VALUES // len(matrix), _LEAST_BATCH)
    gathered = np.empty((min(step, len(table)), *weights.shape[:2]), rows.dtype)
    for first in range(0, len(table), step):
        sources = table[first : first + step]
        batch = padded.take(sources, 0, gathered[: len(sources)], "clip")
        np.dot(batch.reshape(len(batch), -1), matrix, output[first : first + step])


def _convolve(rows: np.ndarray, weights: np.ndarray, direction: _Direction) -> np.ndarray:
    count = direction.rows
    check_host_memory(count * weights.shape[2] * rows.itemsize, f"The features of {count:,} voxels")
    output = np.zeros((count, weights.shape[2]), rows.dtype)
    if not output.size or not rows.size:
        return output
    # A missing row's zeros would turn an infinite weight into a NaN.
    common = direction.common_offsets(*weights.shape[1:]) if np.isfinite(weights).all() else []
    if common:
        _multiply_side_by_side(rows, weights[common], direction.table(common), output)
    whole = _whole_rows(output)
    for offset in sorted(set(range(len(weights))) - set(common)):
        matrix = np.ascontiguousarray(weights[offset], rows.dtype)
        for sources, targets in _batches(direction.pairs[offset], max(matrix.shape)):
            sums = np.dot(rows.take(sources, 0, mode="clip"), matrix)
            sums += output.take(targets, 0, mode="clip")  # One offset never names a row twice.
            whole.put(targets, _whole_rows(sums), "clip")
    return output


@np.errstate(all="ignore")
def conv(
    features: np.ndarray,
    weights: np.ndarray,
    bias: np.ndarray | None,
    book: Rulebook,
    dtype: np.dtype,
    tf32: bool,
) -> np.ndarray:
    """The output features. `tf32` changes nothing here."""
    forward, _ = _directions(book)
    output = _convolve(_widened(features, _summed(dtype)), weights, forward)
    if bias is not None:
        output += bias.astype(output.dtype)
    return output.astype(dtype, copy=False)


@np.errstate(all="ignore")
def gradients(
    features: np.ndarray,
    weights: np.ndarray,
    gradient: np.ndarray,
    book: Rulebook,
    dtype: np.dtype,
    tf32: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """The gradients of the features and of the weights."""
    forward, backward = _directions(book)
    features, gradient = (_widened(rows, _summed(dtype)) for rows in (features, gradient))
    of_features = _convolve(gradient, weights.transpose(0, 2, 1), backward)
    of_weights = np.empty(weights.shape, features.dtype)
    for offset, own in enumerate(forward.pairs):
        total = np.zeros(weights.shape[1:], np.float64)  # An offset may have millions of pairs.
        for sources, targets in _batches(own, max(*weights.shape[1:], 1)):
            total += features.take(sources, axis=0).T @ gradient.take(targets, axis=0)
        of_weights[offset] = total
    return of_features.astype(dtype, copy=False), of_weights.astype(dtype, copy=False)
