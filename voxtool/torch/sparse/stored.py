"""Rulebooks that came with a result, which layers use in place of building their own."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from voxtool.backends.arrays import on_gpu, operands
from voxtool.core.geometry import Shape
from voxtool.core.results import Array
from voxtool.ops.conv.pairs import typed_pairs, unsound
from voxtool.ops.rulebook import Rulebook
from voxtool.torch.engines import engine_for
from voxtool.torch.engines.table import Built, Table


def on_host(array: np.ndarray) -> Tensor:
    """A contiguous tensor, in the array's own memory if torch can take that as it is."""
    suitable = np.require(array, array.dtype.newbyteorder("="), ("C", "A", "W"))
    # An axis of length 1 counts as contiguous with any stride, even one that torch refuses.
    return torch.from_numpy(suitable.ravel()).view(array.shape)


def copied(array: Array, device: torch.device | None = None) -> Tensor:
    """A NumPy or CuPy array as a new contiguous tensor, by default on the array's own device."""
    if array.dtype.name == "bfloat16":  # Neither DLPack nor torch takes NumPy's.
        return copied(array.view(np.int16), device).view(torch.bfloat16)
    if on_gpu(array):
        shared = torch.from_dlpack(array if array.flags.c_contiguous else array.copy())
    else:
        shared = on_host(array)
    copy = shared.to(device or shared.device, copy=True)
    if shared.is_cuda:  # CuPy may reuse the array's memory as soon as the caller lets go of it.
        torch.cuda.current_stream(shared.device).synchronize()
    return copy


class StoredRulebook:
    """A rulebook of a layer that is no inverse, and the rulebooks that start from its output cells."""

    def __init__(self, book: Rulebook, others: Iterable[Rulebook]) -> None:
        self._book = book
        self.geometry = book.geometry
        extents = book.batch_size, *book.out_shape
        self.following = [] if book.mode == "submanifold" else stored_on(book.out_coords, extents, others)

    def tables(self, device: torch.device) -> Built:
        """Its tables. They may come from a file, so pairs that no builder could have made are refused."""
        book = self._book
        with operands(book.coords):
            pairs, starts = typed_pairs(book)
            pairs, starts = copied(pairs, device), copied(starts, torch.device("cpu"))
        counts = starts.diff()
        if starts[0] or starts[-1] != pairs.shape[1] or counts.min() < 0:
            raise unsound()
        rows, subm = (book.num_inputs, book.num_outputs), book.mode == "submanifold"
        tables = tables_of_pairs(pairs, counts.to(device, torch.int32), rows, not self.geometry.mirrored)
        return Built(*tables, None if subm else copied(book.out_coords, device))


def tables_of_pairs(pairs: Tensor, counter: Tensor, rows: Shape, both: bool) -> tuple[Table, Table | None]:
    """The forward table of pairs `[2, P]` that are sorted by offset, and with `both` the opposite table.

    `rows` has the number of inputs, then of outputs. Pairs that no builder could have made are refused.
    """
    offsets = torch.repeat_interleave(counter, output_size=pairs.shape[1]).long()

    def table(read: Tensor, written: Tensor, width: int) -> Table:
        sources = pairs.new_full((len(counter), width), -1)
        sources.view(-1)[offsets * width + written] = read
        if (sources >= 0).count_nonzero() != len(read):
            raise unsound()
        return Table(sources, counter, engine_for(sources))

    limits = torch.tensor(rows, device=pairs.device)
    if pairs.numel() and ((pairs.amin(1) < 0) | (pairs.amax(1) >= limits)).any():
        raise unsound()
    return table(pairs[0], pairs[1], rows[1]), table(pairs[1], pairs[0], rows[0]) if both else None


def stored_on(coords: Array, extents: Shape, books: Iterable[Rulebook]) -> list[StoredRulebook]:
    """Those of `books` that start from these very rows on this grid, each with those that follow it."""
    own: list[Rulebook] = []
    others: list[Rulebook] = []
    for book in books:
        on_grid = book.mode != "inverse" and (book.batch_size, *book.spatial_shape) == extents
        (own if on_grid and _same_rows(book.coords, coords) else others).append(book)
    return [StoredRulebook(book, others) for book in own]


def _same_rows(one: Array, other: Array) -> bool:
    if one is other or one.shape != other.shape:
        return one is other
    return torch.equal(rows := copied(one), copied(other, rows.device).to(rows.dtype))
