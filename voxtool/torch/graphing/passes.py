"""A training plan's graphs, and the autograd nodes that replay the backward one."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.autograd import Variable
from torch.autograd.function import Function

from voxtool.backends.cuda.schedule import Foreign, Schedule
from voxtool.core.geometry import Shape
from voxtool.core.untraced import untraced
from voxtool.networks.model import Value
from voxtool.networks.training import Training
from voxtool.networks.training.cuda import TrainingPlan
from voxtool.ops.gather.cuda import enqueue_rows
from voxtool.torch.freezing.graph import Replaying
from voxtool.torch.graphing.bundles import Bundle
from voxtool.torch.graphing.room import Room
from voxtool.torch.graphing.tracing import generator_of, keeping_random_state
from voxtool.torch.graphing.versions import Version, Versions
from voxtool.torch.sparse.autograd import Final, quick_apply


@dataclass(eq=False)
class _Pass:
    """A forward pass whose backward pass may follow, and what it takes to repeat it with the same bits."""

    passes: "Passes"
    counts: Mapping[int, int]
    extents: Shape
    random_state: Tensor | None
    version: Version
    frame: tuple[Tensor, Tensor] | None = None
    """The features and the indices, once the plan no longer has them."""
    _running: dict[int, tuple[dict[Value, Tensor], dict[int, Tensor]]] = field(default_factory=dict)

    def gradients(self) -> tuple[dict[Value, Tensor], dict[int, Tensor]]:
        """In the running backward pass: those given so far for outputs, and those found for leaves."""
        if (task := torch._C._current_graph_task_id()) not in self._running:
            self._running[task] = {}, {}
            Variable._execution_engine.queue_callback(partial(self._running.__delitem__, task))
        return self._running[task]


class Passes(Replaying):
    """Within one `turn`, a forward pass is `start`, then `counts`, and then `finish` if it is to count.

    The buffers hold one forward pass. A backward pass that finds another there first repeats its own.

    Args:
        example: Features on the device.
        training, weights, room: What to plan.
        is_random: Whether the model draws random numbers.
        statistics: The outputs that are BatchNorm's.
        updates: From their arrays, it makes the launches that change the model's buffers.
    """

    _plan: TrainingPlan

    def __init__(
        self,
        example: Tensor,
        training: Training,
        weights: Mapping[Value, Tensor],
        room: Room,
        is_random: bool,
        statistics: Sequence[Value],
        updates: Callable[[list[Tensor]], list[Callable[[], Any]]],
    ) -> None:
        super().__init__(example)
        self._training, self.room, self._is_random = training, room, is_random
        self._versions = Versions(weights.values(), self._device)
        # These keep the memory that the graphs read, whatever becomes of the model's own tensors.
        self._given = given = {value: tensor.detach() for value, tensor in weights.items()}
        self._features = features = training.model.features
        self._bundles: list[Bundle] = []
        self._reach: list[tuple[bool, ...]] = []
        """For each bundle, and then for features that have a gradient: the outputs that depend on it."""
        for (_, reach), leaves in _bundled(training).items():
            self._bundles.append(bundle := Bundle([weights[each] for each in leaves]))
            given.update(zip(map(training.gradients.__getitem__, leaves), bundle.gradients, strict=True))
            self._reach.append(reach)
        self._reach += [_reach(training, features)] if features in training.gradients else []
        self._gates = {outputs: example.new_ones((), dtype=torch.bool) for outputs in training.gates}
        given.update(zip(training.gates.values(), self._gates.values(), strict=True))
        self._used: set[Value] = set()
        """The outputs with gradients, for which the gates were last set."""
        self._ties: tuple[int, list[Tensor]] | None = None
        self._extents: Shape = ()
        self._random_state: Tensor | None = None
        self._latest: Callable[[], _Pass | None] = _nothing
        """The pass whose input the plan has."""
        self._is_intact = False
        """Whether the plan also has all that the forward pass left."""

        model, self._updating = replace(training.model, extents=room.extents), Schedule()
        with self._on_device(), keeping_random_state(self._device):
            sizes = room.capacities, room.usual_rows
            self._plan = plan = TrainingPlan(self._engine, model, *sizes, given, room.takes_repeats)
            for launch in updates([plan.arrays[each] for each in statistics]):
                self._updating.add(0, Foreign(launch))
            schedules = [plan.schedule, plan.backward] if self._reach else [plan.schedule]
            self._capture(*schedules, untried=[self._updating] if self._updating.entries else [])

    def _reset(self) -> None:
        self._set_input_aside()
        self._extents = ()
        super()._reset()

    def _set_input_aside(self) -> None:
        """Before the plan loses the input of a pass whose backward pass may still come."""
        this, self._latest, plan = self._latest(), _nothing, self._plan
        if this and not this.frame:
            this.frame = (
                self._copy(plan.features, 0, this.counts),
                self._copy(plan.chain.input.coords, 0, this.counts),
            )

    def start(self, features: Tensor, indices: Tensor, extents: Shape) -> None:
        """Enqueue the forward pass of a frame that the `room` may hold. `extents` are the input level's."""
        plan = self._plan
        self._set_input_aside()
        if extents != self._extents:
            plan.chain.set_extents(self._engine.handle, extents)
            self._extents = extents
        self._begin(indices)
        self._permute(features, plan.order.row_at, plan.features, features.shape[0])
        self._random_state = generator_of(self._device).get_state() if self._is_random else None
        self._replay(plan.schedule)

    def counts(self) -> dict[int, int] | None:
        """Each level's rows. None if they do not fit, are bad, or repeat where there is no room for that."""
        return self._plan.counts(self._engine)

    def finish(
        self, features: Tensor, values: Sequence[Value], counts: Mapping[int, int]
    ) -> dict[Value, Tensor]:
        """Update the model's buffers, and give copies of these outputs, which autograd ties to the leaves."""
        found = {}
        if self._updating.entries:
            self._replay(self._updating)
        if self._reach:
            if not self._ties or self._ties[0] != self._engine.handle:
                self._ties = None  # Then the weights' own nodes are made anew too, for this stream.
                self._ties = self._engine.handle, [each.tie() for each in self._bundles]
            this = _Pass(self, counts, self._extents, self._random_state, self._versions.now())
            self._latest, self._is_intact = ref(this), True
            leaves = [*self._ties[1], features][: len(self._reach)]
            tokens = [_leaf(this, number, leaves, each) for number, each in enumerate(leaves)]
            for number, output in enumerate(self._training.output_gradients):
                found[output] = _output(
                    this, output, *compress(tokens, (each[number] for each in self._reach))
                )
        return found | {each: self.output(each, counts) for each in values if each not in found}

    def output(self, value: Value, counts: Mapping[int, int]) -> Tensor:
        """A copy, in the caller's order of rows."""
        return self._copy(self._plan.arrays[value], value.level, counts)

    def _copy(self, whole: Tensor, level: int | None, counts: Mapping[int, int]) -> Tensor:
        if level == 0:
            rows = whole.new_empty(counts[0], *whole.shape[1:])
            self._permute(whole, self._plan.order.place_of, rows, counts[0])
            return rows
        return (whole if level is None else whole[: counts[level]]).clone(
            memory_format=torch.contiguous_format
        )

    def _permute(self, source: Tensor, order: int, target: Tensor, count: int) -> None:
        """Fill the first rows of the contiguous `target`. torch's own gather takes four times as long."""
        if not source.is_contiguous() or source.is_neg():
            source = source[:count].detach().resolve_neg().contiguous()
        if row_bytes := target.nbytes // target.shape[0]:
            addresses = self._engine.address(source), order, target.data_ptr()
            enqueue_rows(self._engine.handle, *addresses, count, count, row_bytes)

    def _fill(self, value: Value, gradient: Tensor | None, counts: Mapping[int, int]) -> None:
        whole = self._plan.arrays[value]
        if gradient is None or gradient._is_zerotensor():
            whole.zero_()
        elif value.level == 0:
            self._permute(gradient, self._plan.order.row_at, whole, counts[0])
        else:
            (whole if value.level is None else whole[: counts[value.level]]).copy_(gradient)

    def _set_gates(self, used: set[Value]) -> None:
        if used != self._used:
            self._used = set()
            for outputs, gate in self._gates.items():
                gate.fill_(not outputs.isdisjoint(used))
            self._used = used

    def _repeat(self, this: _Pass) -> None:
        self._set_input_aside()
        assert this.frame
        with ExitStack() as stack:
            if this.random_state is not None:
                stack.enter_context(keeping_random_state(self._device)).set_state(this.random_state)
            self.start(*this.frame, this.extents)
        self.counts()

    def backward(self, this: _Pass, given: Mapping[Value, Tensor]) -> list[Tensor]:
        """The gradients of the bundles and the features, from those of some outputs."""
        self._versions.check(this.version)
        training, plan = self._training, self._plan
        with self.turn(plan.features):
            if not (self._is_intact and self._latest() is this):
                self._repeat(this)
            self._is_intact = False
            for output, value in training.output_gradients.items():
                self._fill(value, given.get(output), this.counts)
            self._set_gates(set(given))
            self._replay(plan.backward)
            found = [each.gradient.clone() for each in self._bundles]
            if len(found) < len(self._reach):
                found.append(self.output(training.gradients[self._features], this.counts))
        return found


def _nothing() -> None:
    return None


def _reach(training: Training, leaf: Value) -> tuple[bool, ...]:
    """Whether each of the outputs that have gradients depends on a leaf."""
    return tuple(leaf in training.leaves_of[each] for each in training.output_gradients)


def _bundled(training: Training) -> dict[tuple[str, tuple[bool, ...]], list[Value]]:
    """The weights that have gradients, by type and reach. Those of a bundle all get a gradient, or none."""
    found = defaultdict(list)
    for leaf in training.gradients:
        if leaf != training.model.features:
            found[leaf.dtype, _reach(training, leaf)].append(leaf)
    return found


def _take_pass(ctx: Any) -> _Pass:
    """A node's pass. A kept loss keeps its nodes, which must not keep the buffers."""
    this = ctx.this
    if not torch._C._autograd._get_current_graph_task_keep_graph():
        ctx.this = None
    return this


class _Leaf(Function):
    """From a bundle or the features to an empty tensor, on which the outputs that it reaches depend.

    Autograd thus visits only the weights that reach the loss, and calls only their hooks.
    """

    @staticmethod
    def forward(ctx: Any, this: _Pass, number: int, leaves: Sequence[Tensor], leaf: Tensor) -> Tensor:
        ctx.this, ctx.number = this, number
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*leaves)
        return leaf.new_empty(0)

    @staticmethod
    @untraced
    def backward(ctx: Any, token: Tensor | None) -> tuple[Tensor | None, ...]:
        leaves, this = ctx.saved_tensors, _take_pass(ctx)
        if token is None:
            return None, None, None, None
        # Autograd takes later nodes first, so all the outputs have usually been heard, and one replay serves
        # every leaf. Those that this leaf reaches always have.
        given, found = this.gradients()
        if not found:
            with torch.no_grad():
                found.update(enumerate(this.passes.backward(this, given)))
        gradient = found.pop(ctx.number)
        if torch.is_grad_enabled():
            gradient = Final.apply(gradient, *given.values(), *leaves)
        return None, None, None, gradient


class _Output(Function):
    """An output that has a gradient, from what `_Leaf` gave for each leaf that reaches it."""

    @staticmethod
    def forward(ctx: Any, this: _Pass, output: Value, *tokens: Tensor) -> Tensor:
        ctx.this, ctx.output = this, output
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tokens)  # So that autograd refuses a second backward pass, unless it may.
        return this.passes.output(output, this.counts)

    @staticmethod
    @untraced
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        tokens, this = ctx.saved_tensors, _take_pass(ctx)
        if gradient is None:
            return None, None, *(None for _ in tokens)
        given, found = this.gradients()
        given[ctx.output] = gradient
        found.clear()
        return None, None, *(each.detach() for each in tokens)


_leaf, _output = quick_apply(_Leaf), quick_apply(_Output)
