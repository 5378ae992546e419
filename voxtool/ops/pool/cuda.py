"""Launches the pooling kernels on raw addresses. Rows are C-contiguous, of the float type `dtype`."""

from math import inf

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.numbers import piece_spec, span_of
from voxtool.backends.cuda.numbers.divisor import divisor
from voxtool.core.geometry import Shape
from voxtool.ops.conv.cuda.plans import TableView
from voxtool.ops.pool import Reduction

SOURCE = "ops/pool/kernels.cu"


def pool(
    on: int, reduction: Reduction, dtype: str, table: TableView, sizes: Shape, values: int, outputs: int
) -> None:
    """Reduce the rows that each output reads. `sizes` is (offsets, channels).

    The gradient of a sum is the sum over the backward table.
    """
    name = "pool_maximum" if "maximum" in reduction else f"pool_{reduction}"
    _launch(
        on, name, dtype, table, sizes, values, outputs, floor=0 if reduction == "maximum_from_zero" else -inf
    )


def maximum_gradient(
    on: int, dtype: str, table: TableView, sizes: Shape, inputs: int, maxima: int, gradient: int, outputs: int
) -> None:
    """From the backward table. Each input that equals a maximum gets that maximum's gradient."""
    _launch(on, "maximum_gradient", dtype, table, sizes, gradient, outputs, inputs, maxima)


def mean_gradient(
    on: int,
    dtype: str,
    tables: tuple[TableView, TableView],
    sizes: Shape,
    gradient: int,
    outputs: int,
    reads: int,
) -> None:
    """From the forward and the backward table. `reads` is scratch: an int32 for each row of `gradient`."""
    _launch(on, "count_reads", "float32", tables[0], (sizes[0], 1), 0, 0, notes=reads)
    _launch(on, "mean_gradient", dtype, tables[1], sizes, gradient, outputs, notes=reads)


def first_maximum_gradient(
    on: int,
    dtype: str,
    tables: tuple[TableView, TableView],
    sizes: Shape,
    inputs: int,
    gradient: int,
    outputs: int,
    winners: int,
) -> None:
    """From both tables. `winners` is scratch: an int32 for each value of `gradient`."""
    _launch(on, "find_winners", dtype, tables[0], sizes, inputs, 0, notes=winners)
    _launch(on, "winners_gradient", dtype, tables[1], sizes, gradient, outputs, notes=winners)


def _launch(
    on: int,
    name: str,
    dtype: str,
    table: TableView,
    sizes: Shape,
    values: int,
    outputs: int,
    inputs: int = 0,
    maxima: int = 0,
    notes: int = 0,
    floor: float = 0,
) -> None:
    offsets, channels = sizes
    span = span_of(dtype, channels, values | outputs | inputs | maxima)
    kernel = runtime.loaded(piece_spec(SOURCE, name, dtype, span))
    arguments = kernel.pack(
        table=table.address,
        row_count=table.row_count,
        values=values,
        inputs=inputs,
        maxima=maxima,
        notes=notes,
        outputs=outputs,
        offsets=offsets,
        rows=table.outputs,
        value_rows=table.inputs,
        floor=floor,
        pieces=divisor(channels // span or 1),
    )
    kernel.for_each(table.outputs * (channels // span), on, arguments)
