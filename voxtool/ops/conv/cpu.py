"""Convolution through BLAS.

An offset's pairs are gathered, multiplied, and added to their output rows. In a narrow layer the adding costs
the most, so the offsets that most rows have are instead gathered side by side, for one product.
"""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from weakref import WeakKeyDictionary

import numpy as np

from voxtool.core.dtypes import sum_type
from voxtool.host.memory import check_host_memory
from voxtool.ops.conv.blocks import block_gradients, blocks_of, groups_of, in_bundles, product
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

    def common_offsets(self, multiplications: int) -> list[int]:
        """Those for which a product for every row costs less than adding each pair to its row."""
        cost = multiplications / 35  # Nanoseconds, as are the costs of moving a row.
        least = self.rows * (10 + cost) / (50 + 1.35 * cost)  # A small product is slower.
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


def _for_blas(rows: np.ndarray, result: np.dtype) -> np.ndarray:
    """The rows, contiguous and in the type in which such a result is summed."""
    dtype = np.dtype(sum_type(result.name))
    if rows.dtype != dtype or not rows.flags.c_contiguous:
        check_host_memory(rows.size * dtype.itemsize, f"A {dtype} copy of {len(rows):,} rows")
    return np.ascontiguousarray(rows, dtype)


def _whole_rows(array: np.ndarray) -> np.ndarray:
    """Each row as one item, which NumPy scatters several times as fast."""
    return array.view(f"V{array.shape[1] * array.itemsize}")[:, 0]


def _multiply_side_by_side(
    rows: np.ndarray, blocks: np.ndarray, table: np.ndarray, output: np.ndarray
) -> None:
    check_host_memory(rows.nbytes, f"A copy of {len(rows):,} rows")
    padded = np.concatenate([np.zeros_like(rows[:1]), rows])
    blocks, (offsets, count, inputs, outputs) = np.ascontiguousarray(blocks, rows.dtype), blocks.shape
    if count > 1 and inputs * outputs > 1:  # A block's inputs would not be adjacent, so offsets take turns.
        step = max(_BATCH_VALUES // 2 // rows.shape[1], _LEAST_BATCH)
        for first in range(0, len(table), step):
            for sources, own in zip(table[first : first + step].T, blocks, strict=True):
                output[first : first + step] += product(np, padded.take(sources, 0, mode="clip"), own)
        return
    step = max(_BATCH_VALUES // (offsets * rows.shape[1]), _LEAST_BATCH if count == 1 else 32)
    gathered = np.empty((min(step, len(table)), offsets, rows.shape[1]), rows.dtype)
    for first in range(0, len(table), step):
        sources, sums = table[first : first + step], output[first : first + step]
        batch = padded.take(sources, 0, gathered[: len(sources)], "clip")
        if count == 1:
            np.dot(batch.reshape(len(batch), -1), blocks.reshape(-1, outputs), sums)
        else:
            np.einsum("rkc,kc->rc", batch, blocks[:, :, 0, 0], out=sums)


def _convolve(rows: np.ndarray, blocks: np.ndarray, direction: _Direction) -> np.ndarray:
    return in_bundles(np, rows, blocks, partial(_convolve_blocks, direction=direction))


def _convolve_blocks(rows: np.ndarray, blocks: np.ndarray, direction: _Direction) -> np.ndarray:
    count, channels = direction.rows, blocks.shape[1] * blocks.shape[3]
    check_host_memory(count * channels * rows.itemsize, f"The features of {count:,} voxels")
    output = np.zeros((count, channels), rows.dtype)
    if not output.size or not rows.size:
        return output
    # A missing row's zeros would turn an infinite weight into a NaN.
    common = direction.common_offsets(blocks[0].size) if np.isfinite(blocks).all() else []
    if common:
        _multiply_side_by_side(rows, blocks[common], direction.table(common), output)
    whole = _whole_rows(output)
    for offset in sorted(set(range(len(blocks))) - set(common)):
        own = np.ascontiguousarray(blocks[offset], rows.dtype)
        for sources, targets in _batches(direction.pairs[offset], max(rows.shape[1], channels)):
            sums = product(np, rows.take(sources, 0, mode="clip"), own)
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
    blocks = blocks_of(weights, groups_of(features.shape[1], weights.shape[1]))
    output = _convolve(_for_blas(features, dtype), blocks, forward)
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
    features, gradient = (_for_blas(rows, dtype) for rows in (features, gradient))
    groups = groups_of(features.shape[1], weights.shape[1])
    of_features = _convolve(gradient, blocks_of(weights, groups).swapaxes(2, 3), backward)
    of_weights = np.empty(weights.shape, features.dtype)
    for offset, own in enumerate(forward.pairs):
        total = np.zeros(weights.shape[1:], np.float64)  # An offset may have millions of pairs.
        for sources, targets in _batches(own, max(features.shape[1], gradient.shape[1], 1)):
            total += block_gradients(features.take(sources, axis=0), gradient.take(targets, axis=0), groups)
        of_weights[offset] = total
    return of_features.astype(dtype, copy=False), of_weights.astype(dtype, copy=False)
