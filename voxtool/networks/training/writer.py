"""Writing the launches of a training plan.

Beside the lanes of any plan there are two more. One packs the weights, ahead of the convolutions. The other
makes the gradients of weights and biases, for which nothing in the backward pass has to wait.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple

import numpy as np

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.occupancy import Buffers
from voxtool.backends.cuda.schedule import Clear, Schedule, Wait
from voxtool.core.geometry import Shape
from voxtool.core.results import Array
from voxtool.networks.fixed.chain import FixedChain
from voxtool.networks.model import Model, Value, reads, writes
from voxtool.networks.model.cuda import Place, Writer
from voxtool.networks.model.memory import Lease, PlanningStream
from voxtool.networks.training import (
    NEED_CONTIGUOUS_ROWS,
    BiasGradient,
    Columns,
    DenseGradient,
    LearnedConvolution,
    Normalization,
    NormalizationGradient,
    PoolingGradient,
    Turn,
    WeightGradient,
    count_of,
)
from voxtool.networks.training.arena import Arena
from voxtool.networks.training.ordering import RowOrder
from voxtool.ops.batch_norm.cuda import BatchNormPlan, batch_norm_plan
from voxtool.ops.conv.cuda import plans
from voxtool.ops.conv.cuda.layers import layer_plans, layer_specs
from voxtool.ops.conv.tiles import CHUNK
from voxtool.ops.pool import cuda as pooling

_MEMORY_FOR_OVERLAP = 1.05
"""A second layer's gradients under way save up to 3% of a step's time. They may take this much memory."""


class _Aside(NamedTuple):
    """Work on the gradients' lane: what to wait for, what it is, and the leases of all that it touches."""

    done: Wait
    operation: WeightGradient | BiasGradient
    leases: list[Any]


class _ArenaStream(PlanningStream):
    """A lane whose memory is the arena's. It keeps its leases in `held`, if that is a list."""

    def __init__(self, buffers: Buffers, lane: int, arena: Arena) -> None:
        super().__init__(buffers, lane)
        self._arena = arena
        self.held: list[Any] | None = None
        self.pass_start = 0
        """The arena's time when the pass began. The packing lane may write at any time from then on."""

    def scratch(self, nbytes: int) -> tuple[int, Lease]:
        address, lease = self._arena.scratch(nbytes)
        if self.held is not None:
            self.held.append(lease)
        return address, lease

    def packing_scratch(self, nbytes: int) -> tuple[int, Any]:
        return self._arena.scratch(nbytes, self.pass_start)


class TrainingWriter(Writer):
    """It writes both passes into one schedule, of which the first `forward_entries` are the forward pass."""

    def __init__(
        self,
        model: Model,
        buffers: Buffers,
        chain: FixedChain,
        schedule: Schedule,
        usual_rows: Mapping[int, int],
        order: RowOrder,
        given: Mapping[Value, Array],
    ) -> None:
        self._operations: list[Any] = list(model.operations)
        self._card = plans.card_of(buffers.stream.gpu)
        super().__init__(model, buffers, chain, schedule, usual_rows, order.rows)
        self._order, self._given, (self._packing, self._gradients) = order, given, schedule.lanes[2:]
        self._kernel_inputs.update(model.outputs)
        for value, array in given.items():
            address = buffers.stream.address(array) if value in self._kernel_inputs else 0
            self._places[value] = Place(address, prod(value.shape), array)
        for level, rows in self._rows.items():
            self._places[count_of(level)] = Place(rows.count, 1, buffers.status[rows.slot, 0])
        self._first_stream, self._arena = self.stream, Arena()
        self.stream = _ArenaStream(buffers, self._main, self._arena)
        self._convolving = _ArenaStream(buffers, schedule.behind(self._main, self._packing), self._arena)
        self._for_gradients = _ArenaStream(buffers, self._gradients, self._arena)
        self._tables: dict[tuple[int, bool], plans.TableView] = {}
        """By step, and whether it is that of the input gradient."""
        self._sorted_copies: dict[int, plans.TableView] = {}
        """By the address of the unsorted table."""
        self._counters: dict[int, int] = {}
        self.orders: dict[Shape, tuple[int, Any]] = {(): (0, None)}
        """The address and the owner of each order of offsets. Unlike the `blocks`, no run writes them."""
        self._aside: deque[_Aside] = deque()
        self._most_aside = 1
        """The layers whose gradients may be under way on their own lane. Each keeps its memory from reuse."""
        self._forked: list[int] = [self._side]
        self.forward_entries = 0
        self.at_turn: dict[Value, Array] = {}
        """The outputs of the forward pass, and their gradients."""

    def blocks(self) -> list[Any]:
        """The owners of the memory that the launches use."""
        return [*self._first_stream.blocks, *self.stream.blocks, self._arena.memory]

    def write(self) -> None:
        """The operations are written several times. All but the last only show the arena what they need."""
        self._write_rulebooks()
        entries, ready, places, forked = self._schedule.entries, self._ready, self._places, self._forked
        count = len(entries)

        def write_with(most_aside: int) -> None:
            del entries[count:]
            self._ready, self._places, self._forked = dict(ready), dict(places), list(forked)
            self._convolving.pass_start, self._most_aside = 0, most_aside
            self._write_operations()

        layouts = {}
        for most_aside in (1, 2):
            write_with(most_aside)
            layouts[most_aside] = self._arena.lay_out()
        chosen = 2 if layouts[2].nbytes <= _MEMORY_FOR_OVERLAP * layouts[1].nbytes else 1
        self._arena.settle(self._buffers.stream, layouts[chosen])
        write_with(chosen)
        self._arena.check()

    def _compile(self) -> None:
        specs, self._layers = [], {}
        layers = {each.result: _layer_of(each) for each in self._operations if isinstance(each, _ON_WEIGHTS)}
        for each in self._operations:
            if isinstance(each, _ON_WEIGHTS):
                precision, offsets, inputs, outputs, groups, transposed = layers[each.result]
                widths = (outputs, inputs) if transposed else (inputs, outputs)
                gradients = transposed or isinstance(each, WeightGradient)
                specs += layer_specs(self._card, precision, offsets, *widths, groups, gradients)
            elif isinstance(each, Normalization):
                specs += self._norm_plan(each, each.source, True).forward_specs
            elif isinstance(each, NormalizationGradient):
                specs += self._norm_plan(each, each.source, True).backward_specs
        runtime.kernels(specs)
        self._layers = {result: layer_plans(self._card, *layer) for result, layer in layers.items()}

    # Lanes and memory.

    def _fork(self, lane: int) -> None:
        self._schedule.follow(lane, self._main)
        if lane not in self._forked:
            self._forked.append(lane)

    def _join(self) -> None:
        while self._forked:
            self._schedule.follow(self._main, self._forked.pop())
        self._aside.clear()

    def _finish_aside(self, most: int) -> None:
        while len(self._aside) > most:
            self._schedule.add(self._main, self._aside.popleft().done)

    @contextmanager
    def _beside(self, operation: WeightGradient | BiasGradient) -> Iterator[None]:
        """Around launches on the gradients' lane."""
        if not (self._aside and self._aside[-1].operation.gradient == operation.gradient):
            self._finish_aside(self._most_aside - 1)
        leases = [self._place(each).lease for each in (operation.result, *reads(operation))]
        self._fork(self._gradients)
        self._for_gradients.held = leases
        yield
        self._for_gradients.held = None
        self._aside.append(_Aside(self._schedule.signal(self._gradients), operation, leases))

    def _array(self, lease: Lease, shape: Shape, dtype: str) -> Array:
        if lease.owner is None:  # The arena has no memory yet.
            return np.broadcast_to(False, shape)
        return super()._array(lease, shape, dtype)

    def _movable(self) -> set[Value]:
        kinds = LearnedConvolution, Normalization
        movable = {writes(each)[0] for each in self._operations if isinstance(each, kinds)}
        pinned = (each for each in self._operations if isinstance(each, NEED_CONTIGUOUS_ROWS))
        return movable - {value for each in pinned for value in reads(each)}

    # Tables.

    def _write_rulebooks(self) -> None:
        """What only the backward pass needs comes last, so that it is made beside the forward pass."""
        self._fork(self._packing)
        super()._write_rulebooks()
        for each in self._operations:
            if isinstance(each, WeightGradient) and each.step is not None and each.step not in self._counters:
                self._counters[each.step] = self._order.counter(
                    self._side, self._table(each.step), each.shape[0]
                )
            elif isinstance(each, LearnedConvolution) and each.backward:
                self._table_for(each)

    def _after_tables(self, number: int, lane: int) -> None:
        steps = self._model.steps
        for each in self._operations:
            is_forward = isinstance(each, LearnedConvolution) and not each.backward
            if is_forward and each.step is not None and number in (each.step, steps[each.step].inverse_of):
                self._table_for(each)
        self._ready[number] = self._schedule.signal(lane)

    def _writes_repeats(self, number: int | None) -> bool:
        """Whether several of a step's output rows may share a cell."""
        return self._order.takes_repeats and number is not None and self._model.steps[number].target == 0

    def _table(self, number: int, backward: bool = False) -> plans.TableView:
        """A step's table, or the opposite one. Any launch that restates it goes on the rulebooks' lane."""
        if (number, backward) not in self._tables:
            step, layer = self._model.steps[number], self._chain.layers[number]
            mirrored, is_inverse = step.geometry.mirrored, step.inverse_of is not None
            array = layer.pair_fwd if mirrored or backward == is_inverse else layer.pair_bwd
            table = self._view(array.address, *(step.source, step.target)[:: -1 if backward else 1])
            if self._writes_repeats(number):
                restate = self._order.reading_sums if backward else self._order.extended
                table = restate(self._side, table, step.geometry.volume, mirrored)
            self._tables[number, backward] = table
        return self._tables[number, backward]

    def _table_for(self, conv: LearnedConvolution) -> plans.TableView:
        """The table that a convolution runs on, which is sorted if it gains from that."""
        level = conv.result.level or 0
        if conv.step is None:
            return self._view(self._identity, level, level)
        table, offsets = self._table(conv.step, conv.backward), conv.weights.shape[0]
        least_rows, in_regions = self._layers[conv.result].sorting
        if self._usual_rows[level] < least_rows:
            return table
        if table.address not in self._sorted_copies:
            memory = map(self._buffers.scratch, plans.sort_bytes(offsets, table.outputs))
            stream = PlanningStream(self._buffers, self._side)
            self._sorted_copies[table.address] = plans.sort_table(stream, table, offsets, in_regions, *memory)
        return self._sorted_copies[table.address]

    # Operations.

    def _write(self, operation: Any, finished: list[Value]) -> None:
        if any(each.operation.result in reads(operation) for each in self._aside):
            self._finish_aside(0)
        match operation:
            case LearnedConvolution():
                self._convolve_learned(operation)
            case Normalization():
                self._normalize(operation)
            case Turn():
                self._turn(operation, finished)
            case WeightGradient():
                self._weight_gradient(operation)
            case BiasGradient():
                self._bias_gradient(operation)
            case NormalizationGradient():
                self._normalization_gradient(operation)
            case PoolingGradient():
                self._pooling_gradient(operation)
            case DenseGradient():
                self._dense_gradient(operation)
            case Columns():
                self._places[operation.result] = self._columns(
                    operation.source, operation.result, operation.start
                )
            case _:
                super()._write(operation, finished)

    def _turn(self, turn: Turn, finished: list[Value]) -> None:
        """The caller has taken the outputs before it gives the gradients, so those may use their memory."""
        self._join()
        self._ready.clear()
        self._convolving.pass_start = self._arena.now
        self.forward_entries = len(self._schedule.entries)
        self.at_turn.update({each: self._place(each).array for each in turn.outputs})
        self._release([each for each in finished if each in turn.outputs])
        self.at_turn.update({each: self._place(each).array for each in turn.gradients})
        if turn.gradients:
            self._fork(self._packing)

    def _rows_view(self, value: Value) -> plans.RowsView:
        address, pitch, *_ = self._places[value]
        return plans.RowsView(address, plans.TYPES[value.dtype], pitch)

    def _typed(self, value: Value | None) -> tuple[int, int]:
        return (self._place(value).address, plans.TYPES[value.dtype]) if value else plans.NO_VECTOR

    def _weights_view(self, value: Value, strides: Shape, order: Shape) -> plans.WeightsView:
        if order not in self.orders:
            self.orders[order] = self.stream.upload(np.array(order, np.int32))
        return plans.WeightsView(*self._typed(value), *strides)._replace(order=self.orders[order][0])

    def _convolve_learned(self, conv: LearnedConvolution) -> None:
        value, (offsets, *_), strides, order = conv.weights
        if conv.backward and conv.step is not None and self._model.steps[conv.step].geometry.mirrored:
            # The opposite table is the table itself, with the offsets in reverse.
            order = tuple(reversed(order or range(offsets)))
        weights = self._weights_view(value, strides, order)
        source, input_count = self._rows_view(conv.source), self._row_count(conv.source)
        if conv.step is not None:
            self._wait_for(conv.step)
        if conv.backward:
            weights = weights.transposed()
            if self._writes_repeats(conv.step):
                rows = source.address, source.row_stride, conv.source.channels, conv.source.dtype
                self._order.enqueue_sums(self._main, *rows)
                input_count = self._order.with_sums.count
        # Weights that the model computes are ready only on the first lane.
        ahead = all(each in self._given for each in (value, conv.bias) if each)
        self._convolving.packing_handle = self._packing if ahead else self._main
        self._layers[conv.result].convolve(
            self._convolving,
            self._table_for(conv),
            source,
            weights,
            self._place(conv.result)[:2],
            self._typed(conv.bias),
            residual=self._places[conv.residual][:2] if conv.residual else (0, 0),
            usual_outputs=self._usual_rows[conv.result.level or 0],
            input_count=input_count,
        )

    def _weight_gradient(self, each: WeightGradient) -> None:
        level, count = each.source.level or 0, self._row_count(each.source)
        table, counter = self._view(self._identity, level, level), count
        if each.step is not None:
            table, counter = self._table(each.step), self._counters[each.step]
        with self._beside(each):
            source = self._remade(each) if each.statistics else self._rows_view(each.source)
            rows = source, self._rows_view(each.gradient)
            result = self._weights_view(each.result, each.strides, each.order)
            self._layers[each.result].weight_gradient(
                self._for_gradients, table, counter, *rows, result, count
            )

    def _remade(self, each: WeightGradient) -> plans.RowsView:
        """The convolution's source, made again on the gradients' lane."""
        rows, channels = each.source, each.source.channels
        address, _ = self._for_gradients.scratch(self._capacities[rows.level or 0] * channels * rows.itemsize)
        plan = batch_norm_plan(self._card, rows.dtype, channels, self._aligned(rows), each.activation)
        plan.repeat(
            self._gradients,
            outputs=address,
            statistics=self._typed(each.statistics)[0],
            parameter_type=0,
            constants=each.constants,
            **self._norm_fields(rows, None),
        )
        return plans.RowsView(address, plans.TYPES[rows.dtype], channels)

    def _bias_gradient(self, each: BiasGradient) -> None:
        with self._beside(each):
            gradient, (address, kind) = each.gradient, self._typed(each.result)
            plan = batch_norm_plan(self._card, gradient.dtype, gradient.channels, self._aligned(gradient))
            fields = self._norm_fields(gradient, None)
            sums, _ = self._for_gradients.scratch(plan.sums_bytes_for(fields["rows"]))
            plan.totals(self._gradients, sums=sums, beta=address, parameter_type=kind, **fields)

    def _aligned(self, *values: Value | None) -> bool:
        places = [(self._place(each), each.itemsize) for each in values if each]
        return not any((place.address | place.pitch * size) % CHUNK for place, size in places)

    def _norm_plan(
        self, norm: Normalization | NormalizationGradient, rows: Value, aligned: bool
    ) -> BatchNormPlan:
        fused = norm.activation, norm.residual is not None
        return batch_norm_plan(self._card, rows.dtype, rows.channels, aligned, *fused)

    def _norm_fields(self, source: Value, residual: Value | None) -> dict[str, Any]:
        fields = {"rows": self._usual_rows[source.level or 0], "row_count": self._row_count(source)}
        fields["inputs"], fields["input_pitch"] = self._places[source][:2]
        if residual:
            fields["residual"], fields["residual_pitch"] = self._places[residual][:2]
        return fields

    def _normalize(self, norm: Normalization) -> None:
        rows, batch_mean, batch_variance, statistics = norm.results
        plan = self._norm_plan(norm, rows, self._aligned(rows, norm.source, norm.residual))
        mean, variance = (norm.mean, norm.variance) if norm.mean else (batch_mean, batch_variance)
        sums, _sums = self.stream.scratch(plan.sums_bytes_for(self._usual_rows[rows.level or 0]))
        plan.forward(
            self._main,
            training=norm.mean is None,
            sums=sums,
            outputs=self._places[rows].address,
            output_pitch=self._places[rows].pitch,
            statistics=self._place(statistics).address,
            gamma=self._typed(norm.scale)[0],
            beta=self._typed(norm.shift)[0],
            running_mean=self._typed(mean)[0],
            running_var=self._typed(variance)[0],
            parameter_type=plans.TYPES[batch_mean.dtype],
            epsilon=norm.epsilon,
            constants=norm.constants,
            **self._norm_fields(norm.source, norm.residual),
        )

    def _normalization_gradient(self, each: NormalizationGradient) -> None:
        rows, of_scale, of_shift, of_residual = each.results
        plan = self._norm_plan(
            each, rows, self._aligned(rows, of_residual, each.source, each.residual, each.gradient)
        )
        sums, _sums = self.stream.scratch(plan.sums_bytes_for(self._usual_rows[rows.level or 0]))
        plan.backward(
            self._main,
            residual_gradient=self._typed(of_residual)[0],
            training=each.training,
            sums=sums,
            gradient=self._places[each.gradient].address,
            gradient_pitch=self._places[each.gradient].pitch,
            outputs=self._places[rows].address,
            statistics=self._places[each.statistics].address,
            gamma=self._typed(of_scale)[0],
            beta=self._typed(of_shift)[0],
            parameter_type=self._typed(of_scale or of_shift)[1],
            constants=each.constants,
            **self._norm_fields(each.source, each.residual),
        )

    def _pooling_gradient(self, each: PoolingGradient) -> None:
        tables = forward, backward = self._table(each.step), self._table(each.step, backward=True)
        on, dtype, channels = self._main, each.result.dtype, each.result.channels
        sizes = self._model.steps[each.step].geometry.volume, channels
        compared = [self._places[value].address for value in each.compared]
        rows = self._places[each.gradient].address, self._place(each.result).address
        match each.reduction:
            case "sum":
                pooling.pool(on, "sum", dtype, backward, sizes, *rows)
            case "mean":
                counts, _counts = self.stream.scratch(4 * forward.outputs)
                pooling.mean_gradient(on, dtype, tables, sizes, *rows, counts)
            case "first_maximum":
                winners, _winners = self.stream.scratch(4 * forward.outputs * channels)
                pooling.first_maximum_gradient(on, dtype, tables, sizes, compared[0], *rows, winners)
            case _:
                pooling.maximum_gradient(on, dtype, backward, sizes, compared[0], compared[1], *rows)

    def _dense_gradient(self, each: DenseGradient) -> None:
        rows = each.result
        if self._order.takes_repeats and not rows.level:  # A cell takes only its first row.
            nbytes = self._capacities[0] * prod(rows.shape) * rows.itemsize
            self._schedule.add(self._main, Clear(self._place(rows).address, nbytes))
        self._on_cells("gather_rows", rows, self._places[each.gradient].address, each.axes)


_ON_WEIGHTS = LearnedConvolution, WeightGradient


def _layer_of(each: LearnedConvolution | WeightGradient) -> tuple[Any, ...]:
    """The arguments of `layer_plans`, after the card."""
    if isinstance(each, WeightGradient):
        offsets, width, outputs = each.shape
        return each.precision, offsets, each.source.channels, outputs, each.source.channels // width, False
    widths = each.source.channels, each.result.channels
    return each.precision, each.weights.shape[0], *widths, each.groups, each.backward
