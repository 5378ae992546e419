"""The four layouts of a rulebook. Each knows its arrays, their conversions and their checks."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from voxtool.backends.arrays import beside, empty_beside, on_gpu, to_host
from voxtool.backends.cpu.tables import table_mask
from voxtool.backends.dispatch import primitives
from voxtool.core.arguments import check_choice
from voxtool.core.geometry import LAYOUTS, Shape
from voxtool.core.invariants import check_array, demand, demand_none
from voxtool.core.results import Array
from voxtool.host.memory import check_host_memory
from voxtool.ops.rulebook.checks import check_paddle_offsets

Book: TypeAlias = Any
"""A `Rulebook`, which is built on this module."""
Arrays = dict[str, Array]
OffsetPairs = list[tuple[np.ndarray, np.ndarray]]
"""For each kernel offset, its input rows and its output rows."""


class Sizes(NamedTuple):
    """What the shapes of a rulebook's arrays depend on: K, N, M and P."""

    volume: int = 0
    inputs: int = 0
    outputs: int = 0
    pairs: int = 0
    index_type: str = "int32"


def _running_sum(counter: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(counter, dtype=np.int64)])


def _search(book: Book, lists: Array, line: Shape, places: range, first: int, end: int) -> slice:
    """Among `places` of `lists[-2:, *line]`, those whose leading row is from `first` to `end`."""
    side = len(lists) - (1 if book.mode == "inverse" else 2)
    rows = lists[(side, *line)]
    low = bisect_left(rows, first, places.start, places.stop)
    # No row has two pairs with one offset.
    return slice(low, bisect_left(rows, end, low, min(low + end - first, places.stop)))


class Layout(ABC):
    """Every layout has `out_indices`, `counter` and `offsets`. On a GPU, use one inside `operands`."""

    name: str
    by_column = False
    """Whether `out_indices` is `[1 + D, M]`."""
    index_types: tuple[str, ...] = ("int32",)
    """Those of `out_indices`. The last is for coordinates that were int64."""

    @abstractmethod
    def own_arrays(self, sizes: Sizes) -> dict[str, tuple[str, Shape]]:
        """The dtype and shape of each array that sets this layout apart."""

    @abstractmethod
    def pair_lists(self, book: Book) -> tuple[Array, Array]:
        """`rulebook` and `offsets` as the pairs layout has them."""

    @abstractmethod
    def inverted(self, book: Book) -> Arrays:
        """The arrays that change when inputs and outputs change places."""

    @abstractmethod
    def pairs_between(self, book: Book, number: int, first: int, end: int) -> Array:
        """On the host, one offset's input rows and output rows, for the leading rows from `first` to `end`.

        Pairs are in the order of their leading rows: the inputs, or an inverse's outputs.
        """

    @abstractmethod
    def _fill(self, arrays: Arrays, pairs: OffsetPairs) -> None:
        """Write the pairs into the layout's own arrays."""

    @abstractmethod
    def _fill_from(
        self, arrays: Arrays, books: Sequence[Book], starts: np.ndarray, counts: np.ndarray
    ) -> None:
        """Write the books' pairs instead.

        `starts` `[B, 2]` has each book's first input and first output, and `counts` `[B, K]` its `counter`.
        """

    @abstractmethod
    def _checked_offset(self, book: Book, number: int, start: int, count: int) -> Array:
        """One offset's input rows and output rows, after checking how they are stored."""

    def offsets_of(self, counter: np.ndarray) -> np.ndarray:
        """The `offsets` that go with a `counter`."""
        return _running_sum(counter)

    def nbytes(self, sizes: Sizes) -> int:
        """The size of the layout's own arrays."""
        return sum(np.dtype(dtype).itemsize * prod(shape) for dtype, shape in self.own_arrays(sizes).values())

    def arrange(self, pairs: OffsetPairs, inputs: int, out_coords: np.ndarray, wide: bool) -> Arrays:
        """A `Rulebook`'s array fields on the host, but for `coords`."""
        counter = np.array([len(rows) for rows, _ in pairs], np.int32)
        self._fill(arrays := self._allocate(counter, inputs, out_coords, wide), pairs)
        return arrays

    def join(self, books: Sequence[Book], out_coords: Array) -> Arrays:
        """`arrange`, on any device, for the batch in which the rows of rulebooks follow one another."""
        counts = np.array([to_host(book.counter) for book in books], np.int64)
        starts = np.cumsum([(0, 0), *((book.num_inputs, book.num_outputs) for book in books)], axis=0)
        wide = any(book.out_indices.dtype == np.int64 for book in books)
        arrays = self._allocate(counts.sum(axis=0, dtype=np.int32), int(starts[-1, 0]), out_coords, wide)
        self._fill_from(arrays, books, starts[:-1].astype(np.int32), counts)
        return arrays

    def _allocate(self, counter: np.ndarray, inputs: int, out_coords: Array, wide: bool) -> Arrays:
        offsets, total = self.offsets_of(counter), int(counter.sum(dtype=np.int64))
        sizes = Sizes(len(counter), inputs, len(out_coords), total, self.index_types[-1 if wide else 0])
        own = self.own_arrays(sizes)
        if not on_gpu(out_coords):
            check_host_memory(self.nbytes(sizes), f"A rulebook of {total:,} pairs in the {self.name} layout")
        arrays = {
            name: empty_beside(out_coords, shape, np.dtype(dtype)) for name, (dtype, shape) in own.items()
        }
        outputs = (out_coords.T if self.by_column else out_coords).astype(sizes.index_type, "C", copy=False)
        counts = {"counter": beside(counter, out_coords), "offsets": beside(offsets, out_coords)}
        return arrays | counts | {"out_indices": outputs}

    def check_arrays(self, book: Book) -> None:
        """Raise `Violation` unless a host rulebook's arrays have the right dtypes, shapes and counts."""
        shape = (None, book.coords.shape[1])[:: -1 if self.by_column else 1]
        check_array("out_indices", book.out_indices, " ".join(self.index_types), *shape)
        counts = book.geometry.volume, book.num_inputs, book.num_outputs, book.num_pairs
        sizes = Sizes(*counts, book.out_indices.dtype.name)
        check_array("counter", book.counter, "int32", sizes.volume)
        most = min(sizes.inputs, sizes.outputs)
        demand_none((book.counter < 0) | (book.counter > most), "counter[{}] is impossible")
        sums = self.offsets_of(book.counter)
        check_array("offsets", book.offsets, sums.dtype.name, len(sums))
        demand_none(book.offsets != sums, "offsets[{}] is not the running sum of counter")
        for name, (dtype, own_shape) in self.own_arrays(sizes).items():
            check_array(name, getattr(book, name), dtype, *own_shape)

    def checked_pairs(self, book: Book) -> Iterator[Array]:
        """Each offset's (input rows, output rows); for an inverse, those of the rulebook that it inverts."""
        for number, count in enumerate(book.counter.tolist()):
            pairs = self._checked_offset(book, number, int(book.offsets[number]), count)
            yield pairs[::-1] if book.mode == "inverse" else pairs


class _Pairs(Layout):
    name = "pairs"

    def own_arrays(self, sizes: Sizes) -> dict[str, tuple[str, Shape]]:
        return {"rulebook": ("int32", (2, sizes.pairs))}

    def pair_lists(self, book: Book) -> tuple[Array, Array]:
        return book.rulebook, book.offsets

    def inverted(self, book: Book) -> Arrays:
        return {"rulebook": primitives("tables", book.rulebook).swap_last_rows(book.rulebook, book.num_pairs)}

    def pairs_between(self, book: Book, number: int, first: int, end: int) -> Array:
        places = range(start := int(book.offsets[number]), start + int(book.counter[number]))
        return book.rulebook[-2:, _search(book, book.rulebook, (), places, first, end)]

    def _fill(self, arrays: Arrays, pairs: OffsetPairs) -> None:
        for side in (-2, -1):
            np.concatenate([each[side] for each in pairs], out=arrays["rulebook"][side])

    def _fill_from(
        self, arrays: Arrays, books: Sequence[Book], starts: np.ndarray, counts: np.ndarray
    ) -> None:
        joined, places = arrays["rulebook"][-2:], _running_sum(counts.sum(axis=0))[:-1]
        for book, shift, count in zip(books, starts, counts, strict=True):
            runs = np.array([_running_sum(count)[:-1], places, count])
            primitives("joining", joined).copy_runs(book.rulebook[-2:], runs, shift, joined)
            places += count

    def _checked_offset(self, book: Book, number: int, start: int, count: int) -> Array:
        return book.rulebook[-2:, start : start + count]


class _Paddle(_Pairs):
    """The pairs layout with each pair's offset in a first row, and with int32 offsets that lack their end."""

    name, by_column, index_types = "paddle", True, ("int32", "int64")

    def own_arrays(self, sizes: Sizes) -> dict[str, tuple[str, Shape]]:
        return {"rulebook": (sizes.index_type, (3, sizes.pairs))}

    def pair_lists(self, book: Book) -> tuple[Array, Array]:
        offsets = beside(_running_sum(to_host(book.counter)), book.counter)
        return book.rulebook[1:].astype(np.int32, copy=False), offsets

    def inverted(self, book: Book) -> Arrays:
        outputs = book.coords.T.astype(book.out_indices.dtype, order="C")
        return super().inverted(book) | {"coords": book.out_coords, "out_indices": outputs}

    def offsets_of(self, counter: np.ndarray) -> np.ndarray:
        check_paddle_offsets(int(counter.sum(dtype=np.int64)))
        return _running_sum(counter)[:-1].astype(np.int32)

    def _allocate(self, counter: np.ndarray, inputs: int, out_coords: Array, wide: bool) -> Arrays:
        arrays = super()._allocate(counter, inputs, out_coords, wide)
        arrays["rulebook"][0] = beside(
            np.repeat(np.arange(len(counter), dtype=np.int16), counter), out_coords
        )
        return arrays

    def _checked_offset(self, book: Book, number: int, start: int, count: int) -> Array:
        named = book.rulebook[0, start : start + count]
        demand_none(named != number, "rulebook[0, {}] names the wrong offset", start)
        return super()._checked_offset(book, number, start, count)


class _Spconv(Layout):
    name = "spconv"

    def own_arrays(self, sizes: Sizes) -> dict[str, tuple[str, Shape]]:
        return {"pair": ("int32", (2, sizes.volume, sizes.inputs)), "pair_num": ("int32", (sizes.volume,))}

    def pair_lists(self, book: Book) -> tuple[Array, Array]:
        compact = primitives("tables", book.pair).compact
        return compact(book.pair[1], book.pair[0], book.num_pairs, False), book.offsets

    def inverted(self, book: Book) -> Arrays:
        return {"pair": primitives("tables", book.pair).swap_last_rows(book.pair, book.num_outputs)}

    def pairs_between(self, book: Book, number: int, first: int, end: int) -> Array:
        return book.pair[
            :, number, _search(book, book.pair, (number,), range(book.counter[number]), first, end)
        ]

    def _allocate(self, counter: np.ndarray, inputs: int, out_coords: Array, wide: bool) -> Arrays:
        arrays = super()._allocate(counter, inputs, out_coords, wide)
        if on_gpu(out_coords):
            primitives("joining", out_coords).fill(arrays["pair"], -1)
        else:  # The rest is about to be written.
            for offset, count in enumerate(counter.tolist()):
                arrays["pair"][:, offset, count:] = -1
        return arrays | {"pair_num": arrays["counter"]}

    def _fill(self, arrays: Arrays, pairs: OffsetPairs) -> None:
        pair = arrays["pair"]
        for offset, (sources, targets) in enumerate(pairs):
            pair[0, offset, : len(sources)], pair[1, offset, : len(sources)] = sources, targets

    def _fill_from(
        self, arrays: Arrays, books: Sequence[Book], starts: np.ndarray, counts: np.ndarray
    ) -> None:
        def as_lists(pair: Array) -> tuple[Array, np.ndarray]:
            """Its lines end to end, and where each begins."""
            return pair.reshape(2, pair.size // 2), np.arange(pair.shape[1]) * pair.shape[2]

        joined, places = as_lists(arrays["pair"])
        for book, shift, count in zip(books, starts, counts, strict=True):
            pairs, firsts = as_lists(book.pair)
            primitives("joining", joined).copy_runs(pairs, np.array([firsts, places, count]), shift, joined)
            places += count

    def _checked_offset(self, book: Book, number: int, start: int, count: int) -> Array:
        demand(book.pair_num[number] == count, f"pair_num[{number}] differs from counter")
        padded = (book.pair[:, number, count:] == -1).all()
        demand(padded, f"offset {number} of pair is not padded with -1 after {count:,} pairs")
        return book.pair[:, number, :count]


class _Table(Layout):
    """An inverse's pairs are in the order of its output rows, as they are those of another rulebook."""

    name = "table"

    def own_arrays(self, sizes: Sizes) -> dict[str, tuple[str, Shape]]:
        return {
            "pair_fwd": ("int32", (sizes.volume, sizes.outputs)),
            "pair_bwd": ("int32", (sizes.volume, sizes.inputs)),
            "mask": ("uint32", (sizes.outputs, -(-sizes.volume // 32))),
        }

    def pair_lists(self, book: Book) -> tuple[Array, Array]:
        swapped = book.mode == "inverse"
        table = book.pair_fwd if swapped else book.pair_bwd
        return primitives("tables", table).compact(table, None, book.num_pairs, swapped), book.offsets

    def inverted(self, book: Book) -> Arrays:
        mask = primitives("tables", book.pair_bwd).table_mask(book.pair_bwd)
        return {"pair_fwd": book.pair_bwd, "pair_bwd": book.pair_fwd, "mask": mask}

    def pairs_between(self, book: Book, number: int, first: int, end: int) -> Array:
        swapped = book.mode == "inverse"
        partners = (book.pair_fwd if swapped else book.pair_bwd)[number, first:end]
        rows = np.flatnonzero(partners >= 0)
        return (rows + first, partners.take(rows))[:: -1 if swapped else 1]

    def _fill(self, arrays: Arrays, pairs: OffsetPairs) -> None:
        forward, backward = arrays["pair_fwd"], arrays["pair_bwd"]
        forward[:] = backward[:] = -1
        for offset, (sources, targets) in enumerate(pairs):
            forward[offset, targets], backward[offset, sources] = sources, targets
        arrays["mask"] = table_mask(forward)

    def _fill_from(
        self, arrays: Arrays, books: Sequence[Book], starts: np.ndarray, counts: np.ndarray
    ) -> None:
        joining = primitives("joining", arrays["mask"])
        for book, (first_input, first_output) in zip(books, starts.tolist(), strict=True):
            joining.add_to_rows(
                book.pair_fwd, first_input, arrays["pair_fwd"][:, first_output:][:, : book.num_outputs]
            )
            joining.add_to_rows(
                book.pair_bwd, first_output, arrays["pair_bwd"][:, first_input:][:, : book.num_inputs]
            )
        arrays["mask"] = joining.concatenate([book.mask for book in books])

    def _checked_offset(self, book: Book, number: int, start: int, count: int) -> Array:
        bits = book.mask[:, number // 32] >> (number % 32)
        if number < len(book.counter) - 1:  # Above the last offset's bit, every bit is 0.
            bits &= 1
        present = book.pair_fwd[number] >= 0
        demand_none(bits != present, f"row {{}} of mask disagrees with pair_fwd at offset {number}")
        direction = -1 if book.mode == "inverse" else 1
        there, back = (book.pair_bwd[number], book.pair_fwd[number])[::direction]
        starts = np.flatnonzero(there != -1)
        ends = there[starts]
        agree = len(starts) == count == np.count_nonzero(back != -1)
        agree = agree and ((ends >= 0) & (ends < len(back))).all() and np.array_equal(back[ends], starts)
        demand(agree, f"pair_fwd, pair_bwd and counter disagree at offset {number}")
        return (starts, ends)[::direction]


_BY_NAME = {layout.name: layout for layout in (_Pairs(), _Paddle(), _Spconv(), _Table())}


def layout_named(name: str) -> Layout:
    """The layout that a caller, a `Rulebook` or a file names."""
    check_choice("layout", name, LAYOUTS)
    return _BY_NAME[name]


def pair_lists(book: Book) -> tuple[Array, Array]:
    """int32 `[2, P]` pairs and their int64 `[K + 1]` offsets, from any layout. Call it inside `operands`."""
    return layout_named(book.layout).pair_lists(book)
