"""Conversions between tables of rows, where -1 stands for no row, and lists of pairs."""

import numpy as np


def table_mask(table: np.ndarray) -> np.ndarray:
    """uint32 `[rows, ceil(K / 32)]`, with bit k set where `table[k, row]` is a row."""
    words = np.zeros((-(-len(table) // 32), table.shape[1]), np.uint32)
    for offset, rows in enumerate(table):
        words[offset // 32] |= (rows >= 0).astype(np.uint32) << np.uint32(offset % 32)
    return np.ascontiguousarray(words.T)


def compact(table: np.ndarray, partner: np.ndarray | None, total: int, swapped: bool) -> np.ndarray:
    """`[2, total]`: `partner`'s entries (else column numbers) and `table`'s, where that has a row."""
    present = table >= 0
    rows = (np.nonzero(present)[1] if partner is None else partner[present], table[present])
    return np.array(rows[::-1] if swapped else rows, np.int32)


def swap_last_rows(array: np.ndarray, width: int) -> np.ndarray:
    """A copy with the first axis's last two rows exchanged, and the last axis cut or padded to `width`."""
    result = np.full((*array.shape[:-1], width), -1, array.dtype)
    kept = min(width, array.shape[-1])
    result[:-2, ..., :kept] = array[:-2, ..., :kept]
    result[-2:, ..., :kept] = array[-2:, ..., :kept][::-1]
    return result
