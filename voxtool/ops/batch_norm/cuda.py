"""Launches kernels.cu on raw addresses. Nothing here allocates or waits."""

from functools import cache, cached_property
from typing import Any

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.compiler import KernelSpec
from voxtool.backends.cuda.runtime import blocks_for
from voxtool.backends.cuda.structs import read_struct
from voxtool.ops.conv.tiles import CHUNK, ELEMENTS, ITEM_BYTES, Card

SOURCE = "ops/batch_norm/kernels.cu"
_THREADS, _AHEAD, _BLOCKS_PER_MULTIPROCESSOR = 256, 4, 4
_OPTIONAL = (
    *("residual", "gradient", "outputs", "statistics", "gamma", "beta", "running_mean", "running_var"),
    *("sums", "batches", "row_count", "epsilon"),
)
_PITCHES = ("input_pitch", "residual_pitch", "gradient_pitch", "output_pitch")


def spec(
    name: str, dtype: str, span: int = 1, activation: str = "copy", residual: bool = False
) -> KernelSpec:
    """One of the kernels."""
    constants = {
        "Element": ELEMENTS[dtype],
        "SPAN": span,
        "ACTIVATION": f"Function::{activation.upper()}",
        "RESIDUAL": int(residual),
    }
    return KernelSpec(SOURCE, name, "\n".join(f"#define {key} {value}" for key, value in constants.items()))


class BatchNormPlan:
    """One layer's launches. Their `fields` are `Normalization`'s, where a pitch defaults to `channels`.

    `rows` decides how many blocks share the work, so with a `row_count` it should be the usual number.
    `sums` is scratch of `sums_bytes`. `aligned` says that every row starts at a multiple of `CHUNK` bytes.
    """

    def __init__(
        self,
        card: Card,
        dtype: str,
        channels: int,
        aligned: bool,
        activation: str = "copy",
        residual: bool = False,
    ) -> None:
        span = CHUNK // ITEM_BYTES[dtype]
        span = span if aligned and channels % span == 0 else 1
        plain, fused, columns = (dtype, span), (dtype, span, activation, residual), channels // span
        finishing = "float64" if dtype == "float64" else "float32"
        self.forward_specs = [
            spec("sum_rows<false>", *plain),
            spec("finish_sums<false>", finishing),
            spec("write_rows<false>", *fused),
        ]
        self.backward_specs = [
            spec("sum_rows<true>", *fused),
            spec("finish_sums<true>", finishing),
            spec("write_rows<true>", *(plain if residual else fused)),
        ]
        self.total_specs = [spec("total_rows", *plain), spec("store_totals", finishing)]
        self._evaluation_spec = spec("evaluate_rows", *plain)
        self._channels, self._sections = channels, blocks_for(columns, _THREADS)
        self._finishing_blocks = blocks_for(32 * channels, _THREADS)
        self._rows_per_block = _AHEAD * max(_THREADS // columns, 1)
        self._most_parts = blocks_for(_BLOCKS_PER_MULTIPROCESSOR * card.multiprocessors, self._sections)
        self.sums_bytes = 16 * channels * self._most_parts
        defaults = dict.fromkeys(_OPTIONAL, 0) | dict.fromkeys(("channels", *_PITCHES), channels)
        self._pack = read_struct(SOURCE, "Normalization").given(
            **defaults, momentum=1, constants=(0, 0), training=True
        )

    @cached_property
    def _forward(self) -> list[runtime.Kernel]:
        return runtime.kernels(self.forward_specs)

    @cached_property
    def _backward(self) -> list[runtime.Kernel]:
        return runtime.kernels(self.backward_specs)

    @cached_property
    def _totals(self) -> list[runtime.Kernel]:
        return runtime.kernels(self.total_specs)

    @cached_property
    def _evaluation(self) -> runtime.Kernel:
        return runtime.loaded(self._evaluation_spec)

    def _parts(self, rows: int) -> int:
        return min(-(-rows // self._rows_per_block), self._most_parts)

    def sums_bytes_for(self, rows: int) -> int:
        """The part of `sums_bytes` that launches for so many `rows` use."""
        return 16 * self._channels * self._parts(rows)

    def forward(self, on: int, rows: int, training: bool = True, **fields: Any) -> None:
        """Write `outputs` and `statistics`. In evaluation, those come from the running statistics."""
        (summing, finishing, writing), parts = self._forward, self._parts(rows)
        arguments = first = self._pack(rows=rows, parts=parts, **fields)
        if training:
            summing.launch(parts * self._sections, _THREADS, on, arguments)
        else:
            first = self._pack(rows=rows, parts=0, training=False, **fields)
        finishing.launch(self._finishing_blocks, _THREADS, on, first)
        writing.launch(parts * self._sections, _THREADS, on, arguments)

    def evaluate(self, on: int, rows: int, **fields: Any) -> None:
        """Write only `outputs`, from the running statistics, with no activation. Nothing is float64."""
        parts = self._parts(rows)
        self._evaluation.launch(
            parts * self._sections, _THREADS, on, self._pack(rows=rows, parts=parts, **fields)
        )

    def repeat(self, on: int, rows: int, **fields: Any) -> None:
        """Write `outputs` again, from the `statistics` of a forward pass."""
        parts = self._parts(rows)
        self._forward[2].launch(
            parts * self._sections, _THREADS, on, self._pack(rows=rows, parts=parts, **fields)
        )

    def backward(self, on: int, rows: int, residual_gradient: int = 0, **fields: Any) -> None:
        """Write the gradients `outputs`, `gamma` and `beta`, and any residual's in contiguous rows."""
        (summing, finishing, writing), parts = self._backward, self._parts(rows)
        first = last = self._pack(rows=rows, parts=parts, **fields)
        if residual_gradient:  # The first pass takes the gradient through the activation, once and for all.
            written = {"outputs": residual_gradient, "output_pitch": self._channels}
            read = {"gradient": residual_gradient, "gradient_pitch": self._channels}
            first, last = (self._pack(rows=rows, parts=parts, **fields | each) for each in (written, read))
        summing.launch(parts * self._sections, _THREADS, on, first)
        finishing.launch(self._finishing_blocks, _THREADS, on, first)
        writing.launch(parts * self._sections, _THREADS, on, last)

    def totals(self, on: int, rows: int, **fields: Any) -> None:
        """Write the sum of each channel of `inputs` at `beta`."""
        (summing, storing), parts = self._totals, self._parts(rows)
        arguments = self._pack(rows=rows, parts=parts, **fields)
        summing.launch(parts * self._sections, _THREADS, on, arguments)
        storing.launch(self._finishing_blocks, _THREADS, on, arguments)


batch_norm_plan = cache(BatchNormPlan)
