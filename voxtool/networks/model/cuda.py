"""A model as a schedule of launches on buffers of a fixed capacity.

Rulebooks depend only on coordinates, so they run on a lane of their own, ahead of the convolutions. That lane
ends by sending the counts to the host, which can then size the results while the convolutions still run.
Kernels read each level's true count, and leave the other rows alone.
"""

from collections.abc import Mapping, Sequence
from math import prod
from time import sleep
from typing import Any, NamedTuple

import numpy as np
from cupy.cuda import runtime as cudart

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.numbers.divisor import divisor
from voxtool.backends.cuda.occupancy import Bounded, Buffers, Count
from voxtool.backends.cuda.schedule import Clear, Foreign, Schedule, Wait
from voxtool.backends.cuda.streams import Stream
from voxtool.backends.cuda.structs import read_struct
from voxtool.core.dtypes import DTYPE_NAMES
from voxtool.core.geometry import Shape
from voxtool.core.results import Array
from voxtool.networks.chain import Step
from voxtool.networks.fixed.chain import FixedChain
from voxtool.networks.model import (
    FUNCTIONS,
    ROW_FUNCTIONS,
    AcrossChannels,
    Call,
    Concatenation,
    Convolution,
    Densifying,
    Elementwise,
    Model,
    Pooling,
    Selection,
    Value,
    coords_of,
    parts_of,
    reads,
    working_type,
    writes,
)
from voxtool.networks.model.memory import Lease, PlanningStream
from voxtool.ops.conv.cuda import plans
from voxtool.ops.conv.cuda.layers import Plans, layer_plans, layer_specs
from voxtool.ops.conv.tiles import ELEMENTS
from voxtool.ops.iota.cuda import enqueue_iota
from voxtool.ops.pool.cuda import pool

SOURCE = "networks/model/rows.cu"
CHANNELS_SOURCE = "networks/model/channels.cu"
_pack_operand = read_struct(CHANNELS_SOURCE, "Operand").pack
_POLLS = 2000
"""A few milliseconds. Watching memory answers sooner than a synchronisation, but holds the GIL."""
_STILL_RUNNING = 600
"""`cudaErrorNotReady`."""


class Plan:
    """Making it compiles, allocates and packs the weights, with the stream's GPU current.

    A call is `begin`, then filling `features`, then `schedule.run`, then `counts`. The first three neither
    allocate nor wait, unless the model has a `Call`.

    Args:
        stream: Where the memory comes from.
        model: What to run.
        capacities: The most rows on each level.
        usual_rows: The rows on each level to choose the kernels for.
    """

    _MORE_SLOTS = 0
    """The rows of the buffers' status that are no level's."""

    def __init__(
        self, stream: Stream, model: Model, capacities: Mapping[int, int], usual_rows: Mapping[int, int]
    ) -> None:
        self.buffers = Buffers(stream, len(capacities) + self._MORE_SLOTS)
        self.chain = FixedChain(self.buffers, model.steps, model.extents, capacities, _tables_for)
        self.schedule = Schedule([stream.side(urgent=True)])
        writer = Writer(model, self.buffers, self.chain, self.schedule, usual_rows)
        self.features: Array = writer.features
        self._schedule_input()
        writer.write()
        self.arrays: Mapping[Value, Array] = writer.arrays
        """After a run, this has the outputs, with all the rows of their buffers."""
        self._memory = writer.stream.blocks
        stream.wait()

    def _schedule_input(self) -> None:
        """Start the schedule, so that the second lane has the input's voxels. Here `begin` supplies them."""
        main, side = self.schedule.lanes
        self.schedule.follow(side, main)

    def begin(self, on: int, rows: bytes, count: int) -> None:
        """Copy and check so many int32 `StridedRows` of coordinates."""
        self.chain.host_status.fill(-1)
        self.chain.enqueue_input(on, rows, count, Count())

    def counts(self, stream: Stream) -> dict[int, int] | None:
        """Each level's rows, as soon as they are known. None if they do not fit, are bad or repeat."""
        status = self.chain.host_status
        if not any(status.min() >= 0 for _ in range(_POLLS)):
            while status.min() < 0 and cudart.streamQuery(stream.handle) == _STILL_RUNNING:
                sleep(0)  # Other threads get their turn. A synchronisation would wait for the operations too.
            if status.min() < 0:
                stream.wait()
        overflow, *_ = found = status[:, 0].tolist()
        return (
            None
            if overflow
            else {number: found[each.rows.slot] for number, each in self.chain.levels.items()}
        )


def _tables_for(step: Step) -> tuple[str, ...]:
    return ("pair_fwd", "pair_bwd") if step.inverted else ("pair_fwd",)


class Place(NamedTuple):
    """Where a value lies. `pitch` counts the elements from row to row, and `lease` keeps the memory."""

    address: int
    pitch: int
    array: Array
    lease: Any = None


class Writer:
    """Making it places the input's `features`. `write` then adds the model's launches to the schedule."""

    def __init__(
        self,
        model: Model,
        buffers: Buffers,
        chain: FixedChain,
        schedule: Schedule,
        usual_rows: Mapping[int, int],
        input_rows: Bounded | None = None,
    ) -> None:
        """`input_rows` are the rows of the input level's values, if there can be more than its cells."""
        self._model, self._buffers, self._chain, self._schedule = model, buffers, chain, schedule
        self._usual_rows, (self._main, self._side) = usual_rows, schedule.lanes[:2]
        self._rows = {number: level.rows for number, level in chain.levels.items()}
        self._rows[0] = input_rows or self._rows[0]
        self._capacities = {number: rows.capacity for number, rows in self._rows.items()}
        self.stream = PlanningStream(buffers, self._main)
        self.arrays: dict[Value, Array] = {}
        self._places = {
            coords_of(number, len(level.shape)): Place(level.buffer.address, len(level.extents), level.coords)
            for number, level in chain.levels.items()
        }
        self._borrowed: dict[Value, list[Any]] = {}
        """For a `Call`'s result that has no place: the leases of what it may be a view of."""
        self._kernel_inputs = {
            value for each in model.operations if not isinstance(each, Call) for value in reads(each)
        }
        self._homes = _homes(model, self._movable())
        self._compile()
        self._identity = buffers.scratch(4 * (most_rows := max(self._capacities.values())))
        enqueue_iota(buffers.stream.handle, self._identity, most_rows, 0, 1, 4)

        self._ready: dict[int, Wait] = {}
        self._sorted: dict[int, plans.TableView] = {}
        self._input = self._place(model.features)  # Its lease is kept, so that only a caller writes there.
        self.features = self._input.array

    def write(self) -> None:
        """The rulebooks, on the second lane, and the operations, on the first."""
        self._write_rulebooks()
        self._write_operations()

    def _write_operations(self) -> None:
        model = self._model
        for operation, finished in model.with_last_uses():
            for value in (*reads(operation), *writes(operation)):  # Its rows may come before any layer's.
                if value.level:
                    self._wait_for(value.level - 1)
            self._write(operation, finished)
            self._release(finished)
        self._join()
        self.arrays.update({each: self._places[each].array for each in model.outputs if each in self._places})

    def _write_rulebooks(self) -> None:
        side = self._side
        self._chain.schedule(self._schedule, side, side, side, self._after_tables)
        self._chain.send_status(self._schedule, side)

    def _write(self, operation: Any, finished: list[Value]) -> None:
        match operation:
            case Convolution():
                self._convolve(operation)
            case Pooling():
                self._pool(operation)
            case Concatenation():
                self._concatenate(operation)
            case Densifying():
                self._densify(operation)
            case Elementwise():
                self._apply(operation)
            case AcrossChannels():
                self._reduce(operation)
            case Selection():
                self._select(operation)
            case Call():
                self._call(operation, finished)

    def _release(self, values: list[Value]) -> None:
        for value in values:
            self._places.pop(value, None)
            self._borrowed.pop(value, None)

    def _join(self) -> None:
        """End the schedule on the first lane."""
        self._schedule.follow(self._main, self._side)

    def _compile(self) -> None:
        """Make the plans of each convolution, by its result."""
        card = plans.card_of(self.stream.gpu)
        layers: dict[Value, Any] = {
            each.result: (
                each.precision,
                len(each.weight),
                each.source.channels,
                each.result.channels,
                each.groups,
            )
            for each in self._model.operations
            if isinstance(each, Convolution)
        }
        runtime.kernels([spec for each in set(layers.values()) for spec in layer_specs(card, *each)])
        self._layers: dict[Value, Plans] = {
            result: layer_plans(card, *layer) for result, layer in layers.items()
        }

    # Tables.

    def _table(self, number: int) -> plans.TableView:
        step, layer = self._model.steps[number], self._chain.layers[number]
        address = (layer.pair_fwd if step.inverse_of is None else layer.pair_bwd).address
        return self._view(address, step.source, step.target)

    def _view(self, address: int, source: int, target: int) -> plans.TableView:
        inputs, outputs = self._rows[source], self._rows[target]
        return plans.TableView(address, outputs.capacity, inputs.capacity, outputs.capacity, 0, outputs.count)

    def _wants_sorted(self, conv: Convolution) -> bool:
        return self._usual_rows[conv.result.level or 0] >= self._layers[conv.result].sorting.least_rows

    def _after_tables(self, number: int, lane: int) -> None:
        """Sort the tables of a step and of its inverse, for the convolutions that gain from it."""
        steps, stream = self._model.steps, PlanningStream(self._buffers, lane)
        for each in self._model.operations:
            if not isinstance(each, Convolution) or each.step is None or each.step in self._sorted:
                continue
            if number in (each.step, steps[each.step].inverse_of) and self._wants_sorted(each):
                table, offsets = self._table(each.step), steps[number].geometry.volume
                memory = map(self._buffers.scratch, plans.sort_bytes(offsets, table.outputs))
                in_regions = self._layers[each.result].sorting.in_regions
                self._sorted[each.step] = plans.sort_table(stream, table, offsets, in_regions, *memory)
        self._ready[number] = self._schedule.signal(lane)

    def _wait_for(self, number: int) -> None:
        undone = self._model.steps[number].inverse_of
        if wait := self._ready.pop(number if undone is None else undone, None):
            self._schedule.add(self._main, wait)

    # Values.

    def _place(self, value: Value) -> Place:
        if value not in self._places:
            if value in self._homes:
                whole, start = self._homes[value]
                self._places[value] = self._columns(whole, value, start)
            else:
                shape = value.shape if value.level is None else (self._capacities[value.level], *value.shape)
                address, lease = self.stream.scratch(prod(shape) * value.itemsize)
                array = self._array(lease, shape, value.dtype)
                self._places[value] = Place(address, prod(value.shape), array, lease)
        return self._places[value]

    def _columns(self, whole: Value, part: Value, start: int) -> Place:
        address, pitch, array, lease = self._place(whole)
        return Place(address + start * part.itemsize, pitch, array[:, start : start + part.shape[0]], lease)

    def _array(self, lease: Lease, shape: Shape, dtype: str) -> Array:
        return self._buffers.stream.typed(lease.owner, shape, dtype)

    def _movable(self) -> set[Value]:
        """The values that may lie among the channels of wider rows."""
        operations = self._model.operations
        movable = {each.result for each in operations if isinstance(each, Convolution)}
        # These read only contiguous rows.
        movable -= {each.source for each in operations if isinstance(each, Pooling | Densifying)}
        return movable - set(self._model.outputs)

    def _constant(self, array: np.ndarray) -> int:
        """The address of a copy that lasts as long as the plan."""
        address, owner = self.stream.upload(array)
        self.stream.blocks.append(owner)
        return address

    def _row_count(self, value: Value) -> int:
        return self._rows[value.level or 0].count

    def _on_rows(self, name: str, value: Value, **fields: Any) -> None:
        """Launch a kernel of rows.cu."""
        kernel = runtime.kernel(
            SOURCE, f"{name}<{'uint4' if value.itemsize == 16 else f'u{8 * value.itemsize}'}>"
        )
        arguments = kernel.arguments.given(row_count=self._row_count(value))(
            channels=prod(value.shape), **fields
        )
        kernel.launch(kernel.resident_blocks(256), 256, self._main, arguments)

    def _operand(self, operand: Value | np.ndarray | None, dtype: str) -> bytes:
        """An `Operand` of channels.cu. A vector is uploaded as `dtype`."""
        if isinstance(operand, Value):
            address, pitch, *_ = self._place(operand)
            pitch = operand.channels if operand.level is None else pitch
            dtype, step = operand.dtype, operand.channels > 1
        elif operand is None:
            address = pitch = step = False
        else:
            with np.errstate(over="ignore"):
                address, pitch, step = self._constant(operand.astype(dtype)), 0, operand.size > 1
        return _pack_operand(values=address, pitch=pitch, step=step, dtype=DTYPE_NAMES.index(dtype))

    def _on_channels(
        self,
        name: str,
        operation: Elementwise | AcrossChannels | Selection,
        operands: Sequence[Value | np.ndarray | None],
        channels: int,
        **fields: Any,
    ) -> None:
        """Launch a kernel of channels.cu."""
        result, dtype = operation.result, working_type(operation)
        kernel = runtime.kernel(CHANNELS_SOURCE, name, f"#define Element {ELEMENTS[dtype]}")
        arguments = kernel.arguments.given(function=0, epsilon=0, selected=0)(
            operands=[self._operand(each, dtype) for each in operands],
            result=self._operand(result, dtype),
            row_count=0 if result.level is None else self._row_count(result),
            frames=prod(result.shape[:1]) if result.level is None else 0,
            channels=divisor(channels),
            **fields,
        )
        kernel.launch(kernel.resident_blocks(256), 256, self._main, arguments)

    # Operations.

    def _apply(self, each: Elementwise) -> None:
        function = list(FUNCTIONS).index(each.function)
        self._on_channels("elementwise", each, each.operands, each.result.channels, function=function)

    def _reduce(self, each: AcrossChannels) -> None:
        operands = each.source, each.scale, each.shift
        fields = {"function": ROW_FUNCTIONS.index(each.function), "epsilon": each.epsilon}
        self._on_channels("across_channels", each, operands, each.source.channels, **fields)

    def _select(self, each: Selection) -> None:
        selected = self._constant(np.array(each.channels, np.int32))
        self._on_channels("select_channels", each, [each.source], len(each.channels), selected=selected)

    def _convolve(self, conv: Convolution) -> None:
        level, held = conv.source.level or 0, []
        table = self._view(self._identity, level, level)
        if conv.step is not None:
            self._wait_for(conv.step)
            table = self._sorted[conv.step] if self._wants_sorted(conv) else self._table(conv.step)

        def uploaded(array: np.ndarray | None) -> tuple[int, int]:
            if array is None:
                return plans.NO_VECTOR
            held.append(self.stream.upload(array))
            return held[-1][0], plans.TYPES[array.dtype.name]

        source, (_, inputs, outputs) = self._places[conv.source], conv.weight.shape
        self._layers[conv.result].convolve(
            self.stream,
            table,
            plans.RowsView(source.address, plans.TYPES[conv.source.dtype], source.pitch),
            plans.WeightsView(*uploaded(conv.weight), inputs * outputs, outputs, 1),
            self._place(conv.result)[:2],
            uploaded(conv.shift),
            uploaded(conv.scale),
            self._places[conv.residual][:2] if conv.residual else (0, 0),
            conv.relu,
            self._usual_rows[conv.result.level or 0],
            self._row_count(conv.source),
        )

    def _pool(self, pooling: Pooling) -> None:
        self._wait_for(pooling.step)
        source, sizes = (
            pooling.source,
            (self._model.steps[pooling.step].geometry.volume, *pooling.source.shape),
        )
        addresses = self._places[source].address, self._place(pooling.result).address
        pool(self._main, pooling.reduction, source.dtype, self._table(pooling.step), sizes, *addresses)

    def _concatenate(self, join: Concatenation) -> None:
        whole = self._place(join.result)
        for part, start in parts_of(join):
            if self._homes.get(part) != (join.result, start):
                source, target = self._places[part], whole.address + start * part.itemsize
                pitches = {"source_pitch": source.pitch, "target_pitch": whole.pitch}
                self._on_rows("copy_rows", part, source=source.address, target=target, **pitches)

    def _densify(self, densifying: Densifying) -> None:
        source, result = densifying.source, densifying.result
        dense = self._place(result).address
        self._schedule.add(self._main, Clear(dense, prod(result.shape) * result.itemsize))
        self._on_cells("scatter_rows", source, dense, densifying.axes)

    def _on_cells(self, name: str, rows: Value, dense: int, axes: Shape) -> None:
        """Copy between a level's contiguous rows and their cells in a dense array."""
        level = self._chain.levels[rows.level or 0]
        sizes = *level.extents, prod(rows.shape)
        *strides, channel_stride = (
            prod(sizes[later] for later in axes[axes.index(axis) + 1 :]) for axis in range(len(sizes))
        )
        self._on_rows(
            name,
            rows,
            features=self._place(rows).address,
            row_count=level.rows.count,
            coords=level.buffer.address,
            dense=dense,
            strides=strides,
            channel_stride=channel_stride,
            columns=len(strides),
        )

    def _call(self, call: Call, finished: list[Value]) -> None:
        """A result that a kernel reads gets a place. Any other stays in the library's own memory."""
        placed = {each: self._places[each].array for each in call.sources if each in self._places}
        leases = [self._places[each].lease for each in placed]
        leases += [lease for each in call.sources for lease in self._borrowed.get(each, ())]
        out = [self._place(each).array if each in self._kernel_inputs else None for each in call.results]
        for value in call.results:
            if value not in self._kernel_inputs:
                self._borrowed[value] = list(dict.fromkeys(leases))
        arrays, capacities = self.arrays, self._capacities

        def run() -> None:
            sources = [placed[each] if each in placed else arrays[each] for each in call.sources]
            for value, result, target in zip(
                call.results, call.function(capacities, sources, out), out, strict=True
            ):
                if target is None:
                    arrays[value] = result
                elif result is not target:
                    target[...] = result
            for value in finished:
                arrays.pop(value, None)

        self._schedule.add(self._main, Foreign(run))


def _homes(model: Model, movable: set[Value]) -> dict[Value, tuple[Value, int]]:
    """The concatenation and the channel at which a value is written, which saves a copy."""
    homes: dict[Value, tuple[Value, int]] = {}
    for join in (each for each in model.operations if isinstance(each, Concatenation)):
        for part, start in parts_of(join):
            if part in movable:
                homes.setdefault(part, (join.result, start))
    return homes
