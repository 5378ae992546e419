"""Launches kernels.cu, on raw addresses. Rows are C-contiguous, and of a type that `ELEMENTS` names."""

from math import inf

from voxtool.backends.cuda import runtime
from voxtool.core.geometry import Shape
from voxtool.ops.conv.cuda.plans import TableView
from voxtool.ops.conv.tiles import ELEMENTS
from voxtool.ops.pool import Reduction

SOURCE = "ops/pool/kernels.cu"


def pool(
    on: int, reduction: Reduction, dtype: str, table: TableView, sizes: Shape, values: int, outputs: int
) -> None:
    """Reduce the rows that each output reads. `sizes` is (offsets, channels). Sums are float32 or float64."""
    from_zero = reduction == "maximum_from_zero"
    name = "pool_maximum" if from_zero else f"pool_{reduction}"
    _launch(on, name, dtype, table, sizes, values, outputs, floor=0 if from_zero else -inf)


def maximum_gradient(
    on: int, dtype: str, table: TableView, sizes: Shape, inputs: int, maxima: int, gradient: int, outputs: int
) -> None:
    """From the backward table. Each input that equals a maximum gets that maximum's gradient."""
    _launch(on, "maximum_gradient", dtype, table, sizes, gradient, outputs, inputs, maxima)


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
    floor: float = 0,
) -> None:
    kernel = runtime.kernel(SOURCE, name, f"#define Element {ELEMENTS[dtype]}")
    arguments = kernel.pack(
        table=table.address,
        row_count=table.row_count,
        values=values,
        inputs=inputs,
        maxima=maxima,
        outputs=outputs,
        offsets=sizes[0],
        rows=table.outputs,
        value_rows=table.inputs,
        channels=sizes[1],
        floor=floor,
    )
    kernel.for_each(table.outputs * sizes[1], on, arguments)
