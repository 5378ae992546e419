"""Tracing a model whose weights change, so that the trace shows where gradients go.

Every tensor that exists before the model runs counts as a weight. The graph refers to it, and computes
nothing from it in advance. The model's changes to its buffers stay out of the graph, as `Updates`.
"""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.autograd.function import BackwardCFunction
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree as pytree

from voxtool.core.errors import VoxtoolError
from voxtool.networks.model import writes
from voxtool.torch.core import SparseConvTensor
from voxtool.torch.freezing import rules
from voxtool.torch.freezing.branches import first_rows
from voxtool.torch.freezing.checking import alike
from voxtool.torch.freezing.rules import refuse
from voxtool.torch.freezing.tracing import Constants, Functions, Shared, Sizes, Trace, memory_of, trace
from voxtool.torch.freezing.translating import operator_of
from voxtool.torch.graphing.normalizing import normalize_batch
from voxtool.torch.graphing.updates import Blend, Change, Updates
from voxtool.torch.state import ModelState

Model = Callable[[SparseConvTensor], Any]
_OUTSIDE = "Do that outside the part that is graphed."
_ON_GRADIENTS = {"register_hook", "retain_grad", "register_post_accumulate_grad_hook", "backward", "grad"}
_READS_ONE_NUMBER = {"item", "__bool__", "__float__", "__int__", "__index__"}


@dataclass
class _Learning(Shared):
    learns: ClassVar[bool] = True
    updates: Updates = field(default_factory=Updates)
    batch_statistics: list[Tensor] = field(default_factory=list)

    def modes(self, sizes: Sizes, fake_mode: FakeTensorMode) -> tuple[Functions, Constants]:
        constants = _Weights(fake_mode, self)
        return _Gradients(sizes, constants, self), constants

    def finish(self, outputs: list[Any]) -> list[Any]:
        """A trace shows the forward pass of an `autograd.Function`, whose backward pass may be anything."""
        waiting, seen = [each.grad_fn for each in outputs if isinstance(each, Tensor)], set()
        while waiting:
            if (node := waiting.pop()) is not None and node not in seen:
                if isinstance(node, BackwardCFunction) and "_voxtool_" not in (name := node.name()):
                    refuse(name.removesuffix("Backward"), "has a backward pass of its own")
                seen.add(node)
                waiting += [earlier for earlier, _ in node.next_functions]
        return [*outputs, *self.batch_statistics]


class _Weights(Constants):
    def __init__(self, fake_mode: FakeTensorMode, learning: _Learning) -> None:
        super().__init__(fake_mode, learning)
        self._updates = learning.updates

    def is_weight(self, argument: Any) -> bool:
        is_real = isinstance(argument, Tensor) and not isinstance(argument, FakeTensor)
        return is_real and memory_of(argument) not in self._made_here

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator._schema.is_mutable and args and self.is_weight(target := args[0]):
            given = pytree.arg_tree_leaves(*args[1:], **kwargs or {})
            if (
                isinstance(target, nn.Parameter)
                or rules.is_random(operator)
                or any(isinstance(each, Tensor) for each in given)
            ):
                refuse(rules.name_of(operator), "changes the model's own state", _OUTSIDE)
            self._updates.changes.append(Change(operator, target, args[1:], kwargs or {}))
            return target
        return super().__torch_dispatch__(operator, types, args, kwargs)

    def _goes_into_graph(self, operator: Any, arguments: list[Any]) -> bool:
        if rules.name_of(operator) == "lift_fresh":  # `torch.tensor` has just made its argument.
            return False
        varies = rules.is_random(operator) or any(map(self.is_weight, arguments))
        return varies or super()._goes_into_graph(operator, arguments)

    def own(self, tensor: Tensor) -> Tensor:
        return tensor if self.is_weight(tensor) else super().own(tensor)


class _Gradients(Functions):
    """Writes `no_grad` as `detach`, and BatchNorm and dropout in one way for every device."""

    def __init__(self, sizes: Sizes, weights: _Weights, learning: _Learning) -> None:
        super().__init__(sizes)
        self._weights, self._learning, self._has_gradients = weights, learning, torch.is_grad_enabled()

    def _changes(self, tensor: Tensor) -> bool:
        return isinstance(tensor, FakeTensor) or self._weights.is_weight(tensor)

    def _call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if name in _ON_GRADIENTS:
            refuse(name, "works on gradients", _OUTSIDE)
        if name in _READS_ONE_NUMBER and self._changes(args[0]):
            refuse(name.strip("_"), "makes the host wait for its result")
        if switch := _switches_gradients(name, function, args, kwargs):
            refuse(switch, "changes in place whether a tensor has a gradient", "Use detach() or no_grad.")
        own = {nn.functional.batch_norm: self._batch_norm, nn.functional.dropout: _dropout}
        function = own.get(function, function)
        if not self._has_gradients or torch.is_grad_enabled():
            return super()._call(function, args, kwargs)
        detached, kwargs = pytree.tree_map_only(Tensor, _detached, (args, kwargs))
        result = super()._call(function, detached, kwargs)
        # Such as `float` or `contiguous` may give back the tensor itself, which still has its gradient.
        changes_it = name.endswith("_")
        return args[0] if args and result is detached[0] and not changes_it else result

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Any,
        running_var: Any,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        types = {each.dtype for each in (weight, bias, running_mean, running_var) if each is not None}
        if len(types) > 1:
            refuse("BatchNorm", "has parameters and statistics of several types", "Give them one type.")
        dtype = next(iter(types), torch.promote_types(input.dtype, torch.float32))
        used = (None, None) if training else (running_mean, running_var)
        result, *of_batch = normalize_batch(input, weight, bias, *used, eps, dtype)
        if training and running_mean is not None:
            if not all(map(self._weights.is_weight, (running_mean, running_var))):
                refuse("BatchNorm", "has running statistics that the model computes")
            self._learning.updates.blends += [Blend(running_mean, momentum), Blend(running_var, momentum)]
            self._learning.batch_statistics += of_batch
        return result


def _switches_gradients(name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
    """The name of a call that changes a tensor's `requires_grad`, which no operator in a trace shows."""
    if name == "__set__" and function.__self__.__name__ == "requires_grad":
        name = "requires_grad_"
    if name not in ("detach_", "requires_grad_"):
        return None
    wanted = name == "requires_grad_" and all([*args[1:], *kwargs.values()])
    return name if args[0].requires_grad != wanted else None


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not training or not p:
        return input
    kept = torch.bernoulli(input.detach(), 1 - p) * (1 / (1 - p) if p < 1 else 0)
    return input.mul_(kept) if inplace else input * kept


def check_modules(modules: list[nn.Module]) -> None:
    """Refuse the modules that a trace would misread, or would not name."""
    for module in modules:
        name = type(module).__name__
        if isinstance(module, DistributedDataParallel):
            refuse(name, "waits for other processes", "Graph the model itself, and wrap the result.")
        if module._backward_hooks or module._backward_pre_hooks:
            refuse(name, "has a backward hook", "Remove the hook, or put it on a parameter.")
        if not (isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training):
            continue
        if isinstance(module, nn.SyncBatchNorm) and _processes(module.process_group) > 1:
            refuse(name, "waits for other processes", "Use BatchNorm1d.")
        if module.momentum is None and module.track_running_stats:
            refuse(name, "has no momentum", "Give it one.")


def _processes(group: Any) -> int:
    distributed = torch.distributed
    return (
        distributed.get_world_size(group)
        if distributed.is_available() and distributed.is_initialized()
        else 1
    )


def generator_of(device: torch.device) -> torch.Generator:
    """The generator that random operators use by default."""
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


@contextmanager
def keeping_random_state(device: torch.device) -> Iterator[torch.Generator]:
    """After the block, the device's generator goes on as if the block had not run."""
    state = (generator := generator_of(device)).get_state()
    try:
        yield generator
    finally:
        generator.set_state(state)


def own_result(model: Model, x: SparseConvTensor, modules: list[nn.Module]) -> Any:
    """The model's result. A trace would keep whatever it draws from Python or NumPy, so that is refused."""
    for _ in range(2):  # The first time, another thread may have drawn.
        before, result = _host_random_state(modules), _run_aside(model, x, modules)
        if _host_random_state(modules) == before:
            return result
    refuse("The model", "draws random numbers from Python or NumPy", "Draw them as tensors, with torch.")


def _host_random_state(modules: list[nn.Module]) -> bytes:
    kinds = random.Random, np.random.RandomState, np.random.Generator
    own = [each for module in modules for each in vars(module).values() if isinstance(each, kinds)]
    return pickle.dumps([random.getstate(), np.random.get_state(), own])


def _run_aside(model: Model, x: SparseConvTensor, modules: list[nn.Module]) -> Any:
    """The model may fill caches, but its buffers stay as they were, and its result has no gradients."""
    buffers = {id(each): each.data for module in modules for each in module.buffers(recurse=False)}
    kept = [(each, each.clone()) for each in buffers.values()]
    try:
        with keeping_random_state(x.features.device), torch.compiler.set_stance("force_eager"):
            result = model(first_rows(x, len(x.features), x.batch_size))
        return pytree.tree_map_only(Tensor, Tensor.detach, result)
    finally:
        for buffer, before in kept:
            buffer.copy_(before)


def checked_trace(model: Model, x: SparseConvTensor, expected: Any) -> tuple[Trace, Updates]:
    """A trace for any batch size and grid or, if the model computes with those, for the ones of `x`."""
    found = None
    with suppress(VoxtoolError):
        found = _trace(model, x, True)
    if found is None or _computes_with_extents(found[0]) or not _gives(found[0], x, expected):
        found = _trace(model, x, False)
        if not _gives(found[0], x, expected):
            refuse("The model", "computes outside torch's operators, such as in a compiled extension")
    return found


def _trace(model: Model, x: SparseConvTensor, any_extents: bool) -> tuple[Trace, Updates]:
    learning = _Learning()
    with ModelState(model) as state, torch.compiler.set_stance("force_eager"):
        traced = trace(model, x, learning, any_extents, (), any_extents)
        if state.keeps_symbolic():
            refuse("The model", "keeps a tensor of the frame, as in an attribute or a hook", "Return it.")
        if state.has_moved_on():
            refuse("The model", "changes from one call to the next", _OUTSIDE)
    updated = {memory_of(each) for each in learning.updates.targets()}
    for weight in traced.lowering.weights.values():
        if memory_of(weight) in updated:
            refuse("The model", "reads a buffer that it also changes")
    for weight in (*traced.lowering.weights.values(), *learning.updates.targets()):
        is_number = weight.is_cpu and not (
            weight.dim() or weight.requires_grad or memory_of(weight) in updated
        )
        if weight.device != x.features.device and not is_number:
            refuse("The model", f"has a tensor on {weight.device}", "Move it to the input's device.")
    for node in traced.module.graph.nodes:
        if rules.is_random(node.target) and node.meta["val"].device != x.features.device:
            refuse(rules.name_of(node.target), "draws on another device", "Give it the input's device.")
    return traced, learning.updates


def _computes_with_extents(traced: Trace) -> bool:
    symbols = torch.SymInt, torch.SymFloat, torch.SymBool
    return any(
        any(-1 in each.shape for each in writes(call))
        or any(isinstance(each, symbols) for each in pytree.tree_leaves(operator_of(call).arguments))
        for call in traced.lowering.calls
    )


def is_random(traced: Trace) -> bool:
    """Whether the trace draws random numbers."""
    return any(rules.is_random(operator_of(call).target) for call in traced.lowering.calls)


def _gives(traced: Trace, x: SparseConvTensor, expected: Any) -> bool:
    """Whether the trace gives what the model did, as far as that can be told."""
    if is_random(traced):
        return True
    extents = (x.batch_size,) if traced.batch_size else (x.batch_size, *x.spatial_shape)
    with torch.no_grad(), torch.autocast(x.features.device.type, enabled=False):
        flat = traced.module(x.features, x._indices.rows().to(x.features.device), torch.empty(*extents, 0))
    return alike(traced.rebuild(iter(flat)), expected)
