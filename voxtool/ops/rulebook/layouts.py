"""The four layouts of a rulebook: making them on the host, and reading any of them back."""

import numpy as np

from voxtool.backends.arrays import beside, on_gpu, to_host
from voxtool.core.results import Array, Rulebook
from voxtool.host.memory import check_host_memory
from voxtool.ops.rulebook.checks import check_paddle_offsets
from voxtool.ops.rulebook.level import cuda_backend

OffsetPairs = list[tuple[np.ndarray, np.ndarray]]
"""For each kernel offset, its input rows and its output rows."""


def _running_sum(counter: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(counter, dtype=np.int64)])


def arrange(
    pairs: OffsetPairs, layout: str, inputs: int, out_indices: np.ndarray, wide: bool
) -> dict[str, np.ndarray]:
    """The array fields of a `Rulebook` in `layout`, but for `coords`."""
    counter = np.array([len(rows) for rows, _ in pairs], np.int32)
    offsets = _running_sum(counter)
    volume, total, outputs = len(pairs), int(offsets[-1]), len(out_indices)
    arrays = {"out_indices": out_indices, "counter": counter, "offsets": offsets}
    if layout == "paddle":
        check_paddle_offsets(total)
    dtype = np.dtype(np.int64 if wide and layout == "paddle" else np.int32)
    items = {"pairs": 2 * total, "paddle": 3 * total, "spconv": 2 * volume * inputs}
    nbytes = dtype.itemsize * items.get(layout, volume * (inputs + outputs))
    check_host_memory(nbytes, f"A rulebook of {total:,} pairs in the {layout} layout")

    if layout == "spconv":
        pair = np.full((2, volume, inputs), -1, np.int32)
        for offset, (sources, targets) in enumerate(pairs):
            pair[0, offset, : len(sources)], pair[1, offset, : len(sources)] = sources, targets
        return arrays | {"pair": pair, "pair_num": counter}
    if layout == "table":
        forward, backward = (np.full((volume, rows), -1, np.int32) for rows in (outputs, inputs))
        for offset, (sources, targets) in enumerate(pairs):
            forward[offset, targets], backward[offset, sources] = sources, targets
        return arrays | {"pair_fwd": forward, "pair_bwd": backward, "mask": table_mask(forward)}

    book = np.empty((3 if layout == "paddle" else 2, total), dtype)
    for side in (0, 1):
        np.concatenate([each[side] for each in pairs], out=book[side - 2])
    if layout == "paddle":
        book[0] = np.repeat(np.arange(volume, dtype=np.int16), counter)
        arrays["out_indices"] = np.ascontiguousarray(out_indices.T, dtype)
        arrays["offsets"] = offsets[:-1].astype(np.int32)
    return arrays | {"rulebook": book}


def table_mask(table: Array) -> Array:
    """uint32 `[rows, ceil(K / 32)]`, with bit k set where `table[k, row]` is a row."""
    if on_gpu(table):
        return cuda_backend("cuda.arrays").table_mask(table)
    words = np.zeros((-(-len(table) // 32), table.shape[1]), np.uint32)
    for offset, rows in enumerate(table):
        words[offset // 32] |= (rows >= 0).astype(np.uint32) << np.uint32(offset % 32)
    return np.ascontiguousarray(words.T)


def _compact(table: Array, partner: Array | None, total: int, swapped: bool) -> Array:
    """`[2, total]`: `partner`'s entries (else column numbers) and `table`'s, where that has a row."""
    if on_gpu(table):
        return cuda_backend("cuda.arrays").compact(table, partner, total, swapped)
    present = table >= 0
    rows = (np.nonzero(present)[1] if partner is None else partner[present], table[present])
    return np.array(rows[::-1] if swapped else rows, np.int32)


def pair_lists(book: Rulebook) -> tuple[Array, Array]:
    """`rulebook` and `offsets` as the pairs layout has them, from any layout. Call it inside `operands`."""
    if book.layout == "spconv":
        assert book.pair is not None
        return _compact(book.pair[1], book.pair[0], book.num_pairs, False), book.offsets
    if book.layout == "table":
        swapped = book.mode == "inverse"  # Its pairs are in the order of its output rows.
        return _compact(
            book.pair_fwd if swapped else book.pair_bwd, None, book.num_pairs, swapped
        ), book.offsets
    assert book.rulebook is not None
    if book.layout == "paddle":
        offsets = beside(_running_sum(to_host(book.counter)), book.counter)
        return book.rulebook[1:].astype(np.int32, copy=False), offsets
    return book.rulebook, book.offsets
