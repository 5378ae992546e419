"""Tracing a model with `make_fx`, on tensors whose numbers of rows are symbols.

torch cannot decide a branch on such a number, so it asks. The answer is the one for the example, and the
question is kept as a `Condition` that later frames must meet.
"""

import builtins
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from threading import RLock
from typing import Any, ClassVar, NamedTuple

import sympy
import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import config as dynamo_config
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from voxtool.core.errors import VoxtoolError, first_line
from voxtool.torch.core import SparseConvTensor
from voxtool.torch.freezing import rules
from voxtool.torch.freezing.lowering import Lowering
from voxtool.torch.freezing.rewriting import portable
from voxtool.torch.freezing.rules import refuse

Rebuild = Callable[[Iterator[Any]], Any]
"""Makes a model's result from the graph's flat outputs."""

_TORCH = str(Path(torch.__file__).parent)
_HOST_READS = ("tolist", "numpy", "data_ptr", "__array__", "__dlpack__")
_READS_ON_HOST = "hands the input's numbers to code outside torch"
_one_at_a_time = RLock()


class Condition(NamedTuple):
    """What a question about sizes must come to, and the line of the model that asked it."""

    expression: Any
    value: Any
    line: str


class Trace(NamedTuple):
    """`module(features, indices, frames)` gives flat outputs.

    `frames` is empty: `[batch size, 0]`, or `[batch size, *grid, 0]` for a trace that takes any grid.
    """

    module: fx.GraphModule
    lowering: Lowering
    rebuild: Rebuild
    conditions: list[Condition]
    batch_size: int | None
    """None if it takes any."""

    def unmet(self, row_counts: Mapping[int, int], *extents: int) -> Condition | None:
        """The first condition that a frame with so many rows on each level fails."""
        sizes = self.lowering.sizes(row_counts, *extents)
        return next((each for each in self.conditions if each.expression.xreplace(sizes) != each.value), None)

    def unmet_by(self, x: SparseConvTensor, batch_size: int) -> Condition | None:
        """The first condition that the rows of `x` fail, at this batch size."""
        return (
            self.unmet(self.lowering.row_counts(x), batch_size, *x.spatial_shape) if self.conditions else None
        )


@dataclass
class Shared:
    """What the traces of one model have in common."""

    copies: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """By the id of each weight, its copy and the weight, which is kept so that no other gets its id."""
    constant_fills: bool = False
    """Whether `ones_like` and its kin give constants. A model can then cache them, but not add into them."""
    learns: ClassVar[bool] = False
    """Whether the graph uses the model's own weights, and must show where gradients go."""

    def modes(self, sizes: "Sizes", fake_mode: FakeTensorMode) -> tuple["Functions", "Constants"]:
        """What watches the model while it runs."""
        return Functions(sizes), Constants(fake_mode, self)

    def finish(self, outputs: list[Any]) -> list[Any]:
        """The graph's flat outputs, from the model's."""
        return outputs


class RemembersError(rules.RefusalError):
    """The model's result depends on its earlier calls."""

    def __init__(self, reason: str = "remembers an earlier frame") -> None:
        error = rules.refusal("The model", reason, "{Verb} the part that works on one frame.")
        super().__init__(error.cause, error.remedy)


def trace(
    model: Callable[[SparseConvTensor], Any],
    x: SparseConvTensor,
    shared: Shared,
    any_batch_size: bool = False,
    answers: Sequence[bool] = (),
    any_grid: bool = False,
) -> Trace:
    """What the model does with frames like `x`.

    The model's first branches on sizes get the `answers`, whatever `x` would give.
    """
    sizes = Sizes(x, answers, shared.learns)
    fake_mode = FakeTensorMode(shape_env=sizes, allow_non_fake_inputs=True)
    with fake_mode, sizes.ignore_fresh_unbacked_symbols():
        rows, frames = _size(sizes, 0), _size(sizes, 1) if any_batch_size else x.batch_size
        inputs = [
            torch.empty(rows, *each.shape[1:], dtype=each.dtype, device=x.features.device)
            for each in (x.features, x.indices)
        ]
        inputs[0].requires_grad_(shared.learns and x.features.requires_grad)
        inputs.append(torch.empty(frames, *[_size(sizes, 1) for _ in x.spatial_shape if any_grid], 0))
    rebuild: list[Rebuild] = []

    def run(features: Tensor, indices: Tensor, frames: Tensor) -> list[Any]:
        sizes.tracer = get_proxy_mode().tracer  # type: ignore[union-attr]
        (functions, constants), (batch_size, *grid, _) = shared.modes(sizes, fake_mode), frames.shape
        with functions, constants, _symbolic_len():
            given = SparseConvTensor(torch.empty(0, 0), indices, grid or x.spatial_shape, batch_size)
            outputs: list[Any] = []
            rebuild.append(_flatten(model(given.replace_feature(features)), outputs))
            return [
                constants.own(each) if isinstance(each, Tensor) else each for each in shared.finish(outputs)
            ]

    try:
        with fake_mode, enable_python_dispatcher(), _uncompiled():
            module = make_fx(run)(*inputs)
    except VoxtoolError:
        raise
    except Exception as error:
        sizes.lowered()  # An earlier operator may be the cause, and has a name.
        raise rules.refusal("The model", f"cannot run on symbolic tensors ({first_line(error)})") from error
    if sizes.refusals:
        raise sizes.refusals[0]
    module = fx.GraphModule(module, portable(module.graph, shared.learns))
    lowering = Lowering(module, module.graph, x, shared.learns)
    return Trace(module, lowering, rebuild[0], sizes.conditions, None if any_batch_size else x.batch_size)


def _size(sizes: ShapeEnv, least: int) -> Any:
    torch._check((size := sizes.create_unbacked_symint()) >= least)
    return size


def _flatten(result: Any, outputs: list[Any]) -> Rebuild:
    """Append a result's tensors and sizes to `outputs`."""
    if isinstance(result, SparseConvTensor):
        outputs += [result.features, result.indices, result.batch_size]
        grid = _flatten(list(result.spatial_shape), outputs)
        return lambda flat: SparseConvTensor(
            next(flat), next(flat), batch_size=next(flat), spatial_shape=grid(flat)
        )
    if isinstance(result, Tensor | torch.SymInt | torch.SymFloat | torch.SymBool):
        outputs.append(result)
        return next
    if isinstance(result, int | float | str | None):
        return lambda flat: result
    if isinstance(result, dict):
        return _flatten_dict(result, outputs)
    if not isinstance(result, tuple | list):
        remedy = "Return tensors, numbers and strings, in tuples, lists or dicts."
        refuse(f"An output of the type {type(result).__name__}", "may hide tensors", remedy)
    parts, kind = [_flatten(each, outputs) for each in result], getattr(type(result), "_make", type(result))
    return lambda flat: kind([part(flat) for part in parts])


def _flatten_dict(result: dict[Any, Any], outputs: list[Any]) -> Rebuild:
    """A subclass may show its items as attributes too, or have other tensors as attributes."""
    items = {key: _flatten(value, outputs) for key, value in result.items()}
    own = getattr(result, "__dict__", {})
    mirrored = [name for name, value in own.items() if name in result and result[name] is value]
    attributes = {
        name: _flatten(value, outputs)
        for name, value in own.items()
        if name not in mirrored and pytree.tree_any_only((Tensor, torch.SymInt), lambda _: True, value)
    }
    (template := copy(result)).clear()
    is_own_dict = own is result

    def rebuild(flat: Iterator[Any]) -> Any:
        new = copy(template)
        for key, part in items.items():
            new[key] = part(flat)
        if is_own_dict:
            new.__dict__ = new
        elif mirrored or attributes:
            vars(new).update({name: new[name] for name in mirrored})
            vars(new).update({name: part(flat) for name, part in attributes.items()})
        return new

    return rebuild


@contextmanager
def _uncompiled() -> Iterator[None]:
    """Compiled and scripted parts run their operators one by one, as they were written."""
    with dynamo_config.patch(error_on_nested_fx_trace=False), torch.jit.optimized_execution(False):
        yield


@contextmanager
def _symbolic_len() -> Iterator[None]:
    """Python's `len` insists on an int, which would fix the number of rows. Others are not affected."""
    with _one_at_a_time:
        plain = builtins.len

        def length(value: Any, /) -> Any:
            return value.shape[0] if type(value) is FakeTensor and value.dim() else plain(value)

        builtins.len = length
        try:
            yield
        finally:
            builtins.len = plain


class Sizes(ShapeEnv):
    """Answers questions about sizes as they are for the example, and keeps the model's as conditions."""

    def __init__(self, example: SparseConvTensor, answers: Sequence[bool], learns: bool) -> None:
        super().__init__()
        self._example, self._answers, self._learns = example, list(answers), learns
        self._known: dict[Any, Any] = {}
        self.conditions: list[Condition] = []
        self.tracer: Any = None
        self.inside_torch = False
        self.refusals: list[VoxtoolError] = []
        """Those that the model has met. It may catch one, and go a way that it never goes on real tensors."""

    @contextmanager
    def noting_refusals(self) -> Iterator[None]:
        """Around whatever the model calls."""
        try:
            yield
        except VoxtoolError as error:
            self.refusals += [] if self.inside_torch else [error]
            raise

    def lowered(self) -> Lowering:
        """The model as far as it has run. That refuses whatever cannot be frozen."""
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            graph = portable(self.tracer.graph, self._learns)
            return Lowering(self.tracer.root, graph, self._example, self._learns)

    def evaluate_expr(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().evaluate_expr(*arguments, **options)
        except GuardOnDataDependentSymNode as error:
            question = error.cond
        with self.noting_refusals():
            return self._answer(question)

    def _answer(self, question: Any) -> Any:
        if not question.free_symbols <= self._known.keys():
            lowering = self.lowered()
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                x = self._example
                self._known = lowering.sizes(lowering.row_counts(x), x.batch_size, *x.spatial_shape)
        answer = question.xreplace(self._known)
        is_branch = isinstance(question, sympy.logic.boolalg.Boolean) and not question.is_Symbol
        if is_branch and self.inside_torch:  # torch is only choosing among ways to one result.
            return answer
        stack = traceback.extract_stack()
        caller = next(each for each in reversed(stack) if not each.filename.startswith((_TORCH, __file__)))
        line = f"{Path(caller.filename).name}, line {caller.lineno}"
        if not is_branch:
            if any(each.name == "tolist" for each in stack):  # A symbolic tensor has its own.
                refuse("tolist", _READS_ON_HOST)
            refuse(f"The code at {line}", "needs the number of rows as a plain number")
        for earlier in self.conditions:
            if earlier.expression == question:
                return earlier.value
        if self._answers:
            answer = sympy.sympify(self._answers.pop(0))
        self.conditions.append(Condition(question, answer, line))
        return answer


class Functions(TorchFunctionMode):
    """Refuses the ways to a tensor's numbers that no operator shows, and notes when torch's own code runs."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self._sizes = sizes

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self._sizes.noting_refusals():
            return self._call(function, args, kwargs or {})

    def _call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if name in _HOST_READS:
            if self._changes(args[0]):
                refuse(name, _READS_ON_HOST)
            with _disable_current_modes():
                return function(*args, **kwargs)
        if name == "__set__" and function.__self__.__name__ == "data":
            refuse("An assignment to data", "swaps a tensor's memory", rules.MAKE_NEW)
        if name in ("squeeze", "squeeze_"):
            _ask_which_axes_go(*args, **kwargs)
        self._sizes.inside_torch = True
        try:
            return function(*args, **kwargs)
        finally:
            self._sizes.inside_torch = False

    def _changes(self, tensor: Tensor) -> bool:
        """Whether its numbers may differ in a later call."""
        return isinstance(tensor, FakeTensor)


def _ask_which_axes_go(input: Tensor, *axes: Any, dim: Any = None) -> None:
    """`squeeze` takes it for granted that a symbol is not 1. Asking makes a condition of that."""
    for axis in pytree.tree_leaves(axes if dim is None else dim) or range(input.dim()):
        if input.dim():
            bool(input.shape[axis] == 1)


class Constants(TorchDispatchMode):
    """Computes at once whatever does not depend on the input, and gives the graph copies of what it uses."""

    def __init__(self, fake_mode: FakeTensorMode, shared: Shared) -> None:
        super().__init__()
        self._fake_mode, self._shared = fake_mode, shared
        self._made_here: dict[int, Tensor] = {}
        """The constants that this run has made, by their memory. Only those may be changed in place."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, schema = kwargs or {}, rules.name_of(operator), operator._schema
        # Outside inference mode, torch has already taken apart such operators as `linear`.
        if torch.is_inference_mode_enabled() and operator.namespace == "aten":
            with self:
                if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if name in rules.FILLS_LIKE and self._shared.constant_fills:
            args = _of_same_kind(args[0], name), *args[1:]
        leaves = pytree.arg_tree_leaves(*args, **kwargs)
        if self._goes_into_graph(operator, leaves):
            if schema.is_mutable and not isinstance(leaves[0], FakeTensor):
                refuse(name, "writes into an existing tensor", rules.MAKE_NEW)
            args, kwargs = pytree.tree_map_only(Tensor, self.own, (args, kwargs))
            return operator(*args, **kwargs)
        if rules.is_random(operator):
            refuse(name, "is random", "Call eval() on the model first.")
        with _disable_current_modes():
            if schema.is_mutable and memory_of(leaves[0]) not in self._made_here:
                refuse(name, "changes the model's own state", "Call eval() on the model first.")
            result = operator(*args, **kwargs)
            if name == "lift_fresh" or not any(each.alias_info for each in schema.returns):
                made = (each for each in pytree.tree_leaves(result) if isinstance(each, Tensor))
                self._made_here |= {memory_of(each): each for each in made}
        return result

    def _goes_into_graph(self, operator: Any, arguments: list[Any]) -> bool:
        return any(isinstance(each, FakeTensor | torch.SymInt | torch.SymFloat) for each in arguments)

    def own(self, tensor: Tensor) -> Tensor:
        """A tensor as the graph may hold it."""
        if isinstance(tensor, FakeTensor):
            if tensor.fake_mode is not self._fake_mode:
                raise RemembersError
            return tensor
        with _disable_current_modes():
            if memory_of(tensor) in self._made_here:
                return tensor.detach().clone()
            if id(tensor) not in (copies := self._shared.copies):
                copies[id(tensor)] = tensor.detach().clone(), tensor
        return copies[id(tensor)][0]


def _of_same_kind(tensor: Tensor, fill: str) -> Tensor:
    """A real tensor that serves `fill` as well, unless that needs a size which is a symbol."""
    shape = tensor.shape if fill.endswith("_like") else ()
    if not all(isinstance(each, int) for each in shape):
        return tensor
    with _disable_current_modes():
        return torch.empty(shape, dtype=tensor.dtype, device=tensor.device)


def memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else 0
