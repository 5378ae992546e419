"""What a forward pass changes in the model's buffers. A graph changes nothing, so these follow it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree


class Blend(NamedTuple):
    """A running statistic, which moves towards the batch's."""

    target: Tensor
    momentum: float


class Change(NamedTuple):
    """An operator that changes a buffer by plain numbers and sizes, such as a count of batches."""

    operator: Any
    target: Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def counts(self) -> bool:
        """Whether it only adds 1."""
        is_one = len(self.args) == 1 and type(self.args[0]) is int and self.args[0] == 1
        return is_one and self.operator is torch.ops.aten.add_.Tensor and not self.kwargs


@dataclass
class Updates:
    """In the model's order. The last outputs of its trace are the batch's statistics, one for each blend."""

    blends: list[Blend] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)

    def targets(self) -> list[Tensor]:
        """The buffers that change."""
        return [each.target for each in self.blends] + [each.target for each in self.changes]

    def fixed_launches(self, of_batch: Sequence[Tensor]) -> list[Callable[[], Any]]:
        """The blends and counts in few launches, which a graph can capture. `of_batch` has the statistics."""
        turns = Counter[int]()  # A module that runs twice needs two launches.
        blends: dict[tuple[Any, ...], list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for (target, momentum), array in zip(self.blends, of_batch, strict=True):
            turns[id(target)] += 1
            # Like BatchNorm itself, this must not count as a change to what autograd has saved.
            blends[turns[id(target)], momentum, target.dtype].append((target.data, array))
        launches: list[Callable[[], Any]] = [
            partial(torch._foreach_lerp_, *zip(*pairs, strict=True), momentum)
            for (_, momentum, _), pairs in sorted(blends.items(), key=lambda item: item[0][0])
        ]
        if counters := [each.target.data for each in self.changes if id(each.target) in self._counters]:
            launches.append(partial(torch._foreach_add_, counters, 1))
        return launches

    def make_other_changes(self, number_of: Callable[[Any], Any]) -> None:
        """`number_of` gives a symbolic size's value for this frame, and anything else as it is."""
        for operator, target, *arguments in self._other_changes:
            args, kwargs = pytree.tree_map(number_of, arguments)
            operator(target, *args, **kwargs)

    @cached_property
    def _counters(self) -> set[int]:
        """The ids of the buffers whose only change is to count a call."""
        times = Counter(id(each.target) for each in self.changes)
        return {id(each.target) for each in self.changes if each.counts and times[id(each.target)] == 1}

    @cached_property
    def _other_changes(self) -> list[Change]:
        return [each for each in self.changes if id(each.target) not in self._counters]
