"""A rulebook's tables as the kernels take them. Each is made and checked once, and lives as it does."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from voxtool.backends.arrays import on_gpu
from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.streams import Stream
from voxtool.core.results import Array
from voxtool.ops.conv.cuda.plans import FOLDER, TableView, sort_bytes, sort_table
from voxtool.ops.conv.pairs import checked_array, typed_pairs, unsound
from voxtool.ops.rulebook import Rulebook

_SOURCE = f"{FOLDER}/tabulate.cu"
_STRETCH = 4096
"""How many entries of a table one block checks."""


def _here(array: Array) -> Array:
    return runtime.contiguous(array) if on_gpu(array) else runtime.upload(array)


class CheckedTable:
    """The table that leads to a rulebook's output rows, or with `backward` to its input rows.

    It is complete when it is handed out, so any stream may read it.
    """

    def __init__(self, stream: Stream, book: Rulebook, backward: bool) -> None:
        inputs, outputs = (book.num_inputs, book.num_outputs)[:: -1 if backward else 1]
        offsets, mailbox = book.geometry.volume, runtime.mailbox()
        self.counter = runtime.filled(offsets, np.int32)
        fields: dict[str, Any] = {
            "counter": self.counter,
            "fault": mailbox.address,
            "offsets": offsets,
            "inputs": inputs,
            "outputs": outputs,
        }
        mailbox.values[0] = 0
        try:
            if book.layout == "table":
                given = checked_array(book, "pair_bwd" if backward else "pair_fwd")
                self._array, blocks = _here(given), offsets * runtime.blocks_for(outputs, _STRETCH)
                runtime.kernel(_SOURCE, "check_table")(blocks, 256, table=self._array, **fields)
            else:
                pairs, starts = map(_here, typed_pairs(book))
                self._array = runtime.filled((offsets, outputs), np.int32, 0xFF)
                fields |= {
                    "sources": pairs[int(backward)],
                    "targets": pairs[int(not backward)],
                    "starts": starts,
                }
                items = max(pairs.shape[1], offsets)
                runtime.for_each(
                    _SOURCE, "tabulate", items, table=self._array, pairs=pairs.shape[1], **fields
                )
        finally:
            stream.wait()
        if mailbox.values[0]:
            raise unsound()
        self.plain = TableView(self._array.data.ptr, outputs, inputs, outputs)
        self._sorted: list[tuple[TableView, Any]] = []

    def undone_by(self, stream: Stream, other: "CheckedTable", mirrored: bool = False) -> bool:
        """Whether `other`, with `mirrored` in reverse order of offsets, has each of these pairs swapped."""
        ours, theirs, mailbox = self.plain, other.plain, runtime.mailbox()
        if (ours.inputs, ours.outputs) != (theirs.outputs, theirs.inputs):
            return False
        offsets = len(self.counter)
        mailbox.values[0] = 0
        try:
            runtime.kernel(_SOURCE, "check_opposite")(
                offsets * runtime.blocks_for(ours.outputs, _STRETCH),
                256,
                table=ours.address,
                opposite=theirs.address + 4 * (offsets - 1) * theirs.stride * mirrored,
                opposite_stride=-theirs.stride if mirrored else theirs.stride,
                fault=mailbox.address,
                offsets=offsets,
                inputs=ours.inputs,
                outputs=ours.outputs,
            )
        finally:
            stream.wait()
        return not mailbox.values[0]

    def sorted(self, stream: Stream, in_regions: bool) -> TableView:
        """The same, with its columns sorted as the first caller asks."""
        if not self._sorted:
            offsets = len(self.counter)
            (result, owner), (scratch, _held) = map(stream.scratch, sort_bytes(offsets, self.plain.outputs))
            table = sort_table(stream, self.plain, offsets, in_regions, result, scratch)
            stream.wait()
            self._sorted.append((table, owner))  # If two threads get here, both results stay valid.
        return self._sorted[0][0]


_tables: WeakKeyDictionary[Rulebook, dict[tuple[int, bool], CheckedTable]] = WeakKeyDictionary()


def table_of(stream: Stream, book: Rulebook, backward: bool = False) -> CheckedTable:
    """The rulebook's table on the stream's GPU.

    Where the backward one is the forward one with the offsets in reverse, both are the same object.
    """
    known, key = _tables.setdefault(book, {}), (stream.gpu, backward)
    return known.get(key) or known.setdefault(
        key, _backward_table(stream, book) if backward else CheckedTable(stream, book, False)
    )


def _backward_table(stream: Stream, book: Rulebook) -> CheckedTable:
    forward = table_of(stream, book)
    if book.geometry.mirrored and forward.undone_by(stream, forward, mirrored=True):
        return forward
    backward = CheckedTable(stream, book, True)
    if book.layout == "table" and not (
        forward.undone_by(stream, backward) and backward.undone_by(stream, forward)
    ):
        raise unsound()
    return backward
