"""Rulebooks and networks in arrays of a fixed capacity, beside their true counts."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from math import prod
from typing import Any, ClassVar, NamedTuple, NoReturn, TypeVar

import numpy as np

from voxtool.backends.arrays import to_host
from voxtool.core.errors import DataError
from voxtool.core.geometry import Shape
from voxtool.core.results import Array, Result
from voxtool.ops.rulebook.checks import check_paddle_offsets
from voxtool.ops.rulebook.layouts import Sizes, layout_named
from voxtool.ops.rulebook.results import Network, Rulebook

INPUT = "input"
"""What a network's input is called among its layers."""
PER_VOXEL = {"coords": -1, "features": 0, "labels": 0, "voxel_points": 0, "core": 0}
"""A network's own arrays that have a row for each voxel, and their padding."""
R = TypeVar("R", bound=Result)


class PaddedArray(NamedTuple):
    """What to allocate."""

    shape: Shape
    dtype: str
    padding: int

    @property
    def nbytes(self) -> int:
        """Its size."""
        return prod(self.shape) * np.dtype(self.dtype).itemsize


def padded_arrays(
    layout: str, volume: int, inputs: int, outputs: int, columns: int, pairs: int | None = None
) -> dict[str, PaddedArray]:
    """The arrays of a rulebook. By default, any pairs will fit."""
    kind, pairs = layout_named(layout), volume * min(inputs, outputs) if pairs is None else pairs
    arrays: dict[str, tuple[Shape, str, int]] = {
        "coords": ((inputs, columns), "int32", -1),
        "out_indices": ((outputs, columns), "int32", -1),
        "counter": ((volume,), "int32", 0),
        "offsets": ((volume + 1,), "int64", 0),
    }
    if kind.by_column:
        check_paddle_offsets(pairs)
        arrays |= {"out_indices": ((columns, outputs), "int32", -1), "offsets": ((volume,), "int32", 0)}
    for name, (dtype, shape) in kind.own_arrays(Sizes(volume, inputs, outputs, pairs)).items():
        arrays[name] = shape, dtype, 0 if name in ("mask", "pair_num") else -1
    if layout == "table":
        arrays["mask_argsort"] = (outputs,), "int32", -1
    return {name: PaddedArray(*array) for name, array in arrays.items()}


def argsort_masks(mask: np.ndarray) -> np.ndarray:
    """The stable ascending order of `[rows, words]` masks, whose last word is the highest."""
    return np.lexsort(mask.T).astype(np.int32)


def leading(array: Array, shape: Shape) -> Array:
    """The corner of `array` that has this shape."""
    return array[tuple(map(slice, shape))]


def fields_for(kind: type[Result], result: Result) -> dict[str, Any]:
    """The values of `result` that `kind` has fields for."""
    return {item.name: getattr(result, item.name) for item in fields(kind)}


@dataclass(frozen=True, eq=False, kw_only=True)
class PaddedRulebook(Rulebook):
    """A `Rulebook` whose N, M and P are capacities. Beyond the counts, indices are -1 and masks 0.

    `input_count` and `output_count` are int32 scalars, and the pairs number `counter`'s sum. A table has
    int32 `mask_argsort` `[M]`: its true rows in the stable ascending order of their masks.
    """

    kind: ClassVar[str] = "padded-rulebook"
    num_pairs: int = 0
    input_count: Array
    output_count: Array
    mask_argsort: Array | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "num_pairs", self.counter.size * min(self.num_inputs, self.num_outputs))

    def true_shapes(self) -> tuple[dict[str, Shape], int]:
        """The shape of each array without its padding, and the number of pairs. It waits for a GPU."""
        inputs, outputs, pairs = (
            int(to_host(each).sum()) for each in (self.input_count, self.output_count, self.counter)
        )
        arrays = padded_arrays(self.layout, self.counter.size, inputs, outputs, self.coords.shape[1], pairs)
        return {name: shape for name, (shape, _, _) in arrays.items()}, pairs

    def trimmed(self) -> Rulebook:
        """A copy without the padding. It waits for a GPU."""
        shapes, pairs = self.true_shapes()
        arrays = {
            name: leading(getattr(self, name), shapes[name]).copy()
            for name in shapes.keys() - {"mask_argsort"}
        }
        return replace(Rulebook(**fields_for(Rulebook, self) | arrays), num_pairs=pairs)

    def inverse(self) -> NoReturn:
        raise DataError(
            "A padded rulebook cannot be inverted.", "Add the inverse layer to the network, or use trimmed()."
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class PaddedNetwork(Network):
    """A `Network` of `PaddedRulebook`s. Of `coords` and `features`, the first `input_count` rows are true."""

    kind: ClassVar[str] = "padded-network"
    layers: Mapping[str, PaddedRulebook]
    input_count: Array

    @property
    def counts(self) -> dict[str, Array]:
        """int32 scalars on the arrays' device: the voxels of `input`, and each layer's outputs by name."""
        return {INPUT: self.input_count} | {name: book.output_count for name, book in self.layers.items()}

    def check(self) -> None:
        """Raise an error if the input did not fit. A stored result always did."""

    def trimmed(self) -> Network:
        """After `check`, a copy without the padding."""
        self.check()
        rows, values = int(to_host(self.input_count)), fields_for(Network, self)
        values |= {name: values[name][:rows].copy() for name in PER_VOXEL if values[name] is not None}
        books = {book: book.trimmed() for book in set(self.layers.values())}
        values["layers"] = {name: books[book] for name, book in self.layers.items()}
        return Network(**values)


def unpadded(result: R) -> R:
    """`result`, or its `trimmed()` if it is padded."""
    return result.trimmed() if isinstance(result, PaddedNetwork | PaddedRulebook) else result  # type: ignore[return-value]
