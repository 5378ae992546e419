"""Checks what a padded result adds to an ordinary one: its counts, its padding and its order of masks."""

import numpy as np

from voxtool.core.geometry import Shape
from voxtool.core.invariants import check_array, demand, demand_none
from voxtool.core.results import Array
from voxtool.ops.rulebook.layouts import layout_named
from voxtool.ops.rulebook.padded import PER_VOXEL, PaddedNetwork, PaddedRulebook, leading, padded_arrays


def _check_count(name: str, count: Array, capacity: int) -> int:
    check_array(name, count, "int32")
    demand(0 <= count <= capacity, f"{name} is {count}, but the capacity is {capacity:,}")
    return int(count)


def _check_beyond(name: str, array: Array, shape: Shape, padding: Array) -> None:
    others = array != padding
    leading(others, shape)[...] = False
    demand(not others.any(), f"{name} is not padded with {padding}")


def _check_rulebook(book: PaddedRulebook) -> None:
    check_array("coords", book.coords, "int32", None, None)
    check_array("out_indices", book.out_indices, "int32", None, None)
    check_array("counter", book.counter, "int32", None)
    sizes = len(book.counter), book.num_inputs, book.num_outputs, book.coords.shape[1]
    arrays = padded_arrays(layout_named(book.layout).name, *sizes)
    for name, (shape, dtype, _) in arrays.items():
        demand(getattr(book, name) is not None, f"{name} is missing")
        check_array(name, getattr(book, name), dtype, *shape)
    inputs = _check_count("input_count", book.input_count, book.num_inputs)
    rows = _check_count("output_count", book.output_count, book.num_outputs)
    demand_none((book.counter < 0) | (book.counter > min(inputs, rows)), "counter[{}] is impossible")
    for name, shape in book.true_shapes()[0].items():
        _check_beyond(name, getattr(book, name), shape, arrays[name].padding)
    if book.mask_argsort is not None and book.mask is not None:
        order = book.mask_argsort[:rows]
        demand(np.array_equal(np.sort(order), np.arange(rows)), "mask_argsort does not name each row once")
        ascends = order[1:] > order[:-1]
        for word in book.mask[order].T:
            ascends = np.where(word[1:] == word[:-1], ascends, word[1:] > word[:-1])
        demand_none(~ascends, "mask_argsort[{}] is out of order", 1)


def check_padding(result: PaddedNetwork | PaddedRulebook) -> None:
    """Raise `Violation` unless the result can be trimmed, losing only padding. Layers are checked apart."""
    if isinstance(result, PaddedRulebook):
        return _check_rulebook(result)
    check_array("coords", result.coords, "int32", None, None)
    rows = _check_count("input_count", result.input_count, len(result.coords))
    for name, padding in PER_VOXEL.items():
        if (array := getattr(result, name)) is not None:
            demand(array.shape[:1] == result.coords.shape[:1], f"{name} does not have the rows of coords")
            _check_beyond(name, array, (rows,), padding or np.zeros((), array.dtype))
