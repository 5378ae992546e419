"""A program's steps on buffers of a fixed capacity.

voxtool's kernels read each level's true count, and leave the other rows alone. torch's operators run on whole
buffers: rules.py admits only those in which an unused row cannot reach a used one.
"""

from collections.abc import Callable
from math import prod
from typing import TypeGuard

import torch
from torch import Tensor

from voxtool.backends.cuda import runtime
from voxtool.ops.conv.cuda import plans
from voxtool.torch.engines.cuda import CudaEngine, launch_pooling, weights_of
from voxtool.torch.engines.cuda.stream import TYPES, precision_of
from voxtool.torch.freezing.program import (
    Call,
    Convolution,
    Densifying,
    Pooling,
    Program,
    Step,
    Value,
    Values,
    indices_of,
    last_reads,
    reads,
)
from voxtool.torch.freezing.tables import FixedTables

DENSE_SOURCE = "torch/freezing/dense.cu"


def _pointer(tensor: Tensor | None) -> tuple[int, int]:
    return (0, 0) if tensor is None else (tensor.data_ptr(), TYPES[tensor.dtype])


def _joins_channels(step: Step) -> TypeGuard[Call]:
    if (
        not isinstance(step, Call)
        or step.operator is not torch.ops.aten.cat.default
        or step.result.level is None
    ):
        return False
    parts = step.arguments["tensors"]
    return len(step.result.row_shape) == 1 and all(part.dtype == step.result.dtype for part in parts)


class Launches:
    """Making this compiles the kernels and packs the weights, for about `row_counts` rows on each level."""

    def __init__(self, engine: CudaEngine, program: Program, tables: FixedTables, row_counts: dict[int, int]):
        self._program, self._tables, self._device = program, tables, engine.device
        self._plans: dict[Value, tuple[plans.PaddingPlan, plans.ForwardPlan, int, bool]] = {}
        convolutions = [step for step in program.steps if isinstance(step, Convolution)]
        for dtype in {each.result.dtype for each in convolutions}:
            widths = {each.weight.shape[::-2] for each in convolutions if each.result.dtype == dtype}
            plans.prepare(engine.card, precision_of(dtype), widths, False)
        for step in convolutions:
            (outputs, offsets, inputs), rows = step.weight.shape, row_counts[step.result.level or 0]
            layer = engine.plans_for(step.result.dtype, offsets, inputs, outputs)
            plan = layer.forward(rows)
            packed = tables.buffers.scratch(plan.packed_bytes)
            plan.pack(
                engine.handle, weights_of(step.weight), packed, _pointer(step.shift), _pointer(step.scale)
            )
            if sort := step.link is not None and rows >= layer.sort_from:
                tables.want_sorted(step.link or 0, step.inverse)
            self._plans[step.result] = layer.padding, plan, packed, sort

        # A convolution writes straight into the first concatenation that has its result as a part.
        self._homes: dict[Value, tuple[Value, int]] = {}
        for join in filter(_joins_channels, program.steps):
            for part, start in _parts(join):
                if part in self._plans:
                    self._homes.setdefault(part, (join.result, start))

    def enqueue(self, on: int, features: Tensor, batch_size: int, wait_for: Callable[[int], None]) -> Values:
        """Launch every step on torch's current stream, `on`. `wait_for(link)` comes before a link's use."""
        program, levels = self._program, self._tables.levels
        values = Values(batch_size, {number: level.rows.capacity for number, level in levels.items()})
        values[program.features] = features
        for number, level in levels.items():
            values[indices_of(number, len(level.extents) - 1)] = level.coords.array
        for step, finished in zip(program.steps, last_reads(program), strict=True):
            if isinstance(step, Convolution | Pooling) and step.link is not None:
                wait_for(step.link)
            for value in reads(step):  # Indices may be read before their level's first layer, or without it.
                if value.level:
                    wait_for(value.level - 1)
            if isinstance(step, Convolution):
                self._convolve(on, step, values)
            elif isinstance(step, Pooling):
                source, table = values[step.source].contiguous(), self._tables.plain(step.link, False)
                name, result = (
                    "pool_maximum" if step.largest else "pool_mean",
                    self._buffer(step.result, values),
                )
                offsets = program.links[step.link].geometry.volume
                launch_pooling(on, name, table.address, offsets, source, result, table.row_count)
            elif isinstance(step, Densifying):
                values[step.result] = self._densify(on, step, values[step.source].contiguous())
            elif _joins_channels(step):
                whole = self._buffer(step.result, values)
                for part, start in _parts(step):
                    if self._homes.get(part) != (step.result, start):
                        whole.narrow(1, start, *part.row_shape).copy_(values[part])
            else:
                values.call(step)
            for value in finished:
                del values[value]
        return values

    def _buffer(self, value: Value, values: Values) -> Tensor:
        if value in self._homes:
            whole, start = self._homes[value]
            values[value] = self._buffer(whole, values).narrow(1, start, *value.row_shape)
        elif value not in values:
            shape = (values.row_counts[value.level or 0], *value.row_shape)
            values[value] = torch.empty(shape, dtype=value.dtype, device=self._device)
        return values[value]

    def _convolve(self, on: int, step: Convolution, values: Values) -> None:
        (padding, plan, packed, sort), tables = self._plans[step.result], self._tables
        table = own = tables.identity(step.source.level or 0)
        if step.link is not None:
            table = (tables.sorted if sort else tables.plain)(step.link, step.inverse)
        x = values[step.source]
        rows = plans.RowsView(x.data_ptr(), TYPES[x.dtype], *x.stride())
        if not (pitch := padding.pitch_of(rows)):
            x, pitch = x.new_empty(len(x) * padding.row_bytes, dtype=torch.uint8), padding.row_bytes
            padding.enqueue(on, rows, own.outputs, x.data_ptr(), own.row_count)
        y, residual = self._buffer(step.result, values), (0, 0)
        if step.residual:
            added = values[step.residual]
            added = added if added.stride(1) == 1 else added.contiguous()
            residual = added.data_ptr(), added.stride(0)
        plan.enqueue(on, table, x.data_ptr(), pitch, packed, y.data_ptr(), y.stride(0), *residual, step.relu)

    def _densify(self, on: int, step: Densifying, features: Tensor) -> Tensor:
        level, channels = self._tables.levels[step.source.level or 0], step.source.row_shape
        (batch_size, *shape), width = level.extents, prod(channels)
        if step.channels_first:
            dense = features.new_zeros(batch_size, *channels, *shape)
            *strides, channel_stride = dense.view(batch_size, width, *shape).movedim(1, -1).stride()
        else:
            dense = features.new_zeros(batch_size, *shape, *channels)
            *strides, channel_stride = dense.view(batch_size, *shape, width).stride()
        kernel = runtime.kernel(DENSE_SOURCE, f"scatter_rows<u{8 * features.element_size()}>")
        arguments = kernel.pack(
            features=features.data_ptr(),
            coords=level.coords.address,
            row_count=level.rows.count,
            dense=dense.data_ptr(),
            strides=strides,
            channel_stride=channel_stride,
            columns=len(strides),
            channels=width,
        )
        kernel.launch(kernel.resident_blocks(256), 256, on, arguments)
        return dense


def _parts(concatenation: Call) -> list[tuple[Value, int]]:
    """Each part, and its first channel."""
    parts = concatenation.arguments["tensors"]
    return [(part, sum(each.row_shape[0] for each in parts[:number])) for number, part in enumerate(parts)]
