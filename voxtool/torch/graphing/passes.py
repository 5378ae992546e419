"""A training plan's two graphs, and the autograd node that replays the second."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._C._nn import unflatten_dense_tensors
from torch.autograd.function import Function

from voxtool.core.geometry import Shape
from voxtool.core.untraced import untraced
from voxtool.networks.model import Value
from voxtool.networks.training import Training
from voxtool.networks.training.cuda import TrainingPlan
from voxtool.torch.freezing.graph import Replaying
from voxtool.torch.graphing.room import Room
from voxtool.torch.graphing.tracing import generator_of, keeping_random_state
from voxtool.torch.sparse.autograd import Final, quick_apply


class _Frame(NamedTuple):
    """All that it takes to run a forward pass again, with the same bits."""

    features: Tensor
    indices: Tensor
    extents: Shape
    random_state: Tensor | None


class _Pass(NamedTuple):
    """A forward pass whose backward pass may follow."""

    passes: "Passes"
    number: int
    frame: _Frame
    counts: Mapping[int, int]


class Passes(Replaying):
    """Within one `turn`, a forward pass is `start`, then `counts`, and then `outputs` if they are wanted.

    The buffers hold one forward pass. A backward pass that finds another there first repeats its own.
    """

    _plan: TrainingPlan

    def __init__(
        self,
        example: Tensor,
        training: Training,
        weights: Mapping[Value, Tensor],
        room: Room,
        is_random: bool,
    ) -> None:
        super().__init__(example)
        self._training, self.room, self._is_random = training, room, is_random
        self._started = self._held = 0
        self._extents: Shape = ()
        self._frame: _Frame | None = None
        self._features = features = training.model.features
        # These keep the memory that the graphs read, whatever becomes of the model's own tensors.
        given = {value: tensor.detach() for value, tensor in weights.items()}
        by_type: dict[str, list[Value]] = defaultdict(list)
        for leaf in sorted(
            training.gradients.keys() - {features},
            key=lambda each: (given[each].nbytes % 16 > 0, each.number),
        ):
            by_type[leaf.dtype].append(leaf)
        self._flat: list[tuple[Tensor, list[Tensor]]] = []
        """The weights' gradients of each type in one array, which one launch copies, and their shapes."""
        for leaves in by_type.values():
            like = [given[each] for each in leaves]
            self._flat.append((flat := like[0].new_empty(sum(each.numel() for each in like)), like))
            given.update(
                zip(map(training.gradients.get, leaves), unflatten_dense_tensors(flat, like), strict=True)
            )
        self._leaves = [leaf for leaves in by_type.values() for leaf in leaves]
        self._weights = [weights[each] for each in self._leaves]
        self._parameters = [each for each in weights.values() if isinstance(each, nn.Parameter)]
        self._given = given
        if features in training.gradients:
            self._leaves.append(features)

        model = replace(training.model, extents=room.extents)
        with self._on_device(), keeping_random_state(self._device):
            plan = TrainingPlan(
                self._engine, model, room.capacities, room.usual_rows, given, room.takes_repeats
            )
            self._plan, self.arrays = plan, plan.arrays
            self._capture(plan.schedule, *[plan.backward][: bool(self._leaves)])

    def _reset(self) -> None:
        self._held, self._extents = 0, ()
        super()._reset()

    def start(self, features: Tensor, indices: Tensor, extents: Shape) -> None:
        """Enqueue the forward pass of a frame that the `room` may hold. `extents` are the input level's."""
        plan, count, features = self._plan, features.shape[0], features.detach()
        if extents != self._extents:
            plan.chain.set_extents(self._engine.handle, extents)
            self._extents = extents
        self._held = self._started = self._started + 1
        self._begin(indices)
        torch.index_select(features, 0, plan.order.row_at[:count], out=plan.features[:count])
        random_state = generator_of(self._device).get_state() if self._is_random else None
        self._replay(plan.schedule)
        if self._leaves:  # The caller may change its tensors before the backward pass.
            self._frame = _Frame(features.clone(), indices.clone(), extents, random_state)

    def counts(self) -> dict[int, int] | None:
        """Each level's rows. None if they do not fit, are bad, or repeat where there is no room for that."""
        return self._plan.counts(self._engine)

    def outputs(
        self, features: Tensor, values: Sequence[Value], counts: Mapping[int, int]
    ) -> dict[Value, Tensor]:
        """Copies, in the caller's order of rows, which autograd ties to `features` and the weights."""
        found, with_gradients = {}, self._training.output_gradients
        if self._frame:
            this, self._frame = _Pass(self, self._held, self._frame, counts), None
            leaves = [*self._weights, features][: len(self._leaves)]
            found = dict(zip(with_gradients, _replay(this, *leaves), strict=True))
        return found | {each: self._copy(each, counts) for each in values if each not in found}

    def _copy(self, value: Value, counts: Mapping[int, int]) -> Tensor:
        whole = self.arrays[value]
        if value.level == 0:
            return whole.index_select(0, self._plan.order.place_of[: counts[0]])
        used = whole if value.level is None else whole[: counts[value.level]]
        return used.clone(memory_format=torch.contiguous_format)

    def _fill(self, value: Value, gradient: Tensor | None, counts: Mapping[int, int]) -> None:
        used = self.arrays[value] if value.level is None else self.arrays[value][: counts[value.level]]
        if gradient is None or gradient._is_zerotensor():
            used.zero_()
        elif value.level == 0:
            torch.index_select(gradient, 0, self._plan.order.row_at[: counts[0]], out=used)
        else:
            used.copy_(gradient)

    def _repeat(self, frame: _Frame) -> None:
        with ExitStack() as stack:
            if frame.random_state is not None:
                stack.enter_context(keeping_random_state(self._device)).set_state(frame.random_state)
            self.start(frame.features, frame.indices, frame.extents)
        self._frame = None
        self.counts()

    def backward(self, this: _Pass, given: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The gradient of each leaf, or None if it reaches only outputs that have none."""
        training = self._training
        with self.turn(this.frame.features):
            if self._held != this.number:
                self._repeat(this.frame)
            self._held = 0
            for value, gradient in zip(training.output_gradients.values(), given, strict=True):
                self._fill(value, gradient, this.counts)
            self._replay(self._plan.backward)
            found: list[Any] = [
                each for flat, like in self._flat for each in unflatten_dense_tensors(flat.clone(), like)
            ]
            if len(found) < len(self._leaves):
                found.append(self._copy(training.gradients[self._features], this.counts))
        if any(each is None for each in given):
            used = (
                output
                for output, each in zip(training.output_gradients, given, strict=True)
                if each is not None
            )
            reached = set().union(*map(training.leaves_of.__getitem__, used))
            found = [
                each if leaf in reached else None for leaf, each in zip(self._leaves, found, strict=True)
            ]
        return found


class _Replay(Function):
    """From the leaves to those outputs that have gradients."""

    @staticmethod
    def forward(ctx: Any, this: _Pass, *leaves: Tensor) -> tuple[Tensor, ...]:
        passes, ctx.this = this.passes, this
        ctx.set_materialize_grads(False)
        # So autograd refuses a second backward pass, and one after a parameter has changed.
        ctx.save_for_backward(*passes._parameters, leaves[-1])
        return tuple(passes._copy(each, this.counts) for each in passes._training.output_gradients)

    @staticmethod
    @untraced
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, this = ctx.saved_tensors, ctx.this
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.this = None  # A kept loss keeps this node, which must not keep the buffers.
        with torch.no_grad():
            found = this.passes.backward(this, given)
        if torch.is_grad_enabled():
            found = [None if each is None else Final.apply(each, *given, *saved) for each in found]
        return None, *found


_replay = quick_apply(_Replay)
