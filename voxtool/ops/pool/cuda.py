"""Launches the pooling kernels on raw addresses. Rows are C-contiguous, of a type that `ELEMENTS` names."""

from functools import cache
from math import inf

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.compiler import KernelSpec
from voxtool.backends.cuda.numbers.divisor import divisor
from voxtool.core.geometry import Shape
from voxtool.ops.conv.cuda.plans import TableView
from voxtool.ops.conv.tiles import ELEMENTS
from voxtool.ops.pool import Reduction

SOURCE = "ops/pool/kernels.cu"
FRAME_REDUCTIONS = ("mean", "maximum", "sharers")
_SPANS = {"float16": 8, "bfloat16": 8, "float32": 4, "float64": 2}
"""The values in 16 bytes."""
_THREADS, _FRAME_BLOCKS, _FEWEST_ROWS = 256, 1024, 64


def pool(
    on: int, reduction: Reduction, dtype: str, table: TableView, sizes: Shape, values: int, outputs: int
) -> None:
    """Reduce the rows that each output reads. `sizes` is (offsets, channels)."""
    from_zero = reduction == "maximum_from_zero"
    name = "pool_maximum" if from_zero else f"pool_{reduction}"
    _launch(on, name, dtype, table, sizes, values, outputs, floor=0 if from_zero else -inf)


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
    _launch(on, "count_reads", "float32", tables[0], (sizes[0], 1), 0, 0, reads=reads)
    _launch(on, "mean_gradient", dtype, tables[1], sizes, gradient, outputs, reads=reads)


@cache
def _spec(name: str, dtype: str, span: int) -> KernelSpec:
    return KernelSpec(SOURCE, name, f"#define Element {ELEMENTS[dtype]}\n#define SPAN {span}")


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
    reads: int = 0,
    floor: float = 0,
) -> None:
    (offsets, channels), span = sizes, _SPANS[dtype]
    if channels % span or (values | outputs | inputs | maxima) % 16:
        span = 1
    kernel = runtime.loaded(_spec(name, dtype, span))
    arguments = kernel.pack(
        table=table.address,
        row_count=table.row_count,
        values=values,
        inputs=inputs,
        maxima=maxima,
        reads=reads,
        outputs=outputs,
        offsets=offsets,
        rows=table.outputs,
        value_rows=table.inputs,
        floor=floor,
        pieces=divisor(channels // span or 1),
    )
    kernel.for_each(table.outputs * (channels // span), on, arguments)


def frame_parts(rows: int, frames: int) -> int:
    """How many blocks share a frame in `pool_frames`. It is the same on every card, and so are the sums."""
    return max(min(_FRAME_BLOCKS, rows // _FEWEST_ROWS) // frames, 1)


def pool_frames(
    on: int, reduction: str, dtype: str, frames: int, rows: int, channels: int, **fields: int
) -> None:
    """Reduce parts of each frame's rows. `fields` are the addresses of `FramePooling`, and `columns`."""
    kernel = _frame_kernel("pool_frames", dtype)
    parts, lanes = frame_parts(rows, frames), min(1 << (channels - 1).bit_length(), _THREADS)
    code = FRAME_REDUCTIONS.index(reduction)
    job = kernel.pack(rows=rows, channels=channels, parts=parts, lanes=lanes, reduction=code, **fields)
    kernel.launch(frames * parts, _THREADS, on, job)


def frame_gradient(on: int, dtype: str, rows: int, channels: int, **fields: int) -> None:
    """The gradient of a frame's mean or maximum. `fields` are the others of `FrameGradient`."""
    kernel = _frame_kernel("frame_gradient", dtype)
    kernel.for_each(rows * channels, on, kernel.pack(rows=rows, channels=divisor(channels), **fields))


def _frame_kernel(name: str, dtype: str) -> runtime.Kernel:
    return runtime.kernel("ops/pool/frames.cu", name, f"#define Element {ELEMENTS[dtype]}")
