"""Watching a model run once, and writing down what it does."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from voxtool.core.errors import DataError, OptionError
from voxtool.core.geometry import Shape
from voxtool.torch.conv import SparseConvolution
from voxtool.torch.core import SparseConvTensor
from voxtool.torch.freezing import rules
from voxtool.torch.freezing.program import (
    Call,
    Convolution,
    Densifying,
    Link,
    Pooling,
    Program,
    Sparse,
    Step,
    Value,
    Values,
    indices_of,
    leaves,
    map_leaves,
)
from voxtool.torch.pool import SparsePool
from voxtool.torch.watching import watched_by

_MIXES = "mixes, selects or reorders rows"
_MAKE_NEW = "Use an operation that makes a new tensor."
_EVAL_OR_STOP = "Call eval() on the model, or freeze the part before it."


class NoRowsError(DataError):
    """A level of the example is empty."""


def refuse(operation: str, reason: str, remedy: str = "Freeze the part of the model before it.") -> NoReturn:
    """Raise the error for an operation that cannot be frozen."""
    raise OptionError(f"{operation} cannot be frozen, because it {reason}.", remedy)


def trace(model: Callable[[SparseConvTensor], Any], x: SparseConvTensor) -> tuple[Program, Values]:
    """What the model does with `x`, and the values of its outputs."""
    tracer = _Tracer(x)
    with watched_by(tracer.watch_layer), _HostReads(tracer), tracer:
        outputs = model(x)
    outputs = map_leaves(tracer.output, outputs)
    extents = tracer.extents.get(0, (x.batch_size, *x.spatial_shape))
    return Program(tracer.features, extents, tracer.links, tracer.steps, outputs), tracer.results


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


class _HostReads(TorchFunctionMode):
    """Refuses the ways to a tensor's numbers that no operator shows."""

    def __init__(self, tracer: "_Tracer") -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        hidden = name in ("tolist", "numpy", "data_ptr", "__array__", "__dlpack__")
        if hidden and not self._tracer.paused and self._tracer.value_of(args[0], name):
            refuse(name, "hands the input's numbers to code outside torch")
        assigns = name == "__set__" and function.__self__.__name__ == "data" and not self._tracer.paused
        if assigns and any(self._tracer.value_of(each, "data") for each in args):
            refuse("An assignment to data", "swaps a tensor's memory", _MAKE_NEW)
        return function(*args, **(kwargs or {}))


class _Tracer(TorchDispatchMode):
    def __init__(self, x: SparseConvTensor) -> None:
        super().__init__()
        self.links: list[Link] = []
        self.steps: list[Step] = []
        self.extents: dict[int, Shape] = {}
        self.row_counts = {0: len(x.features)}
        self.results = Values(x.batch_size, self.row_counts)
        self.paused, self._count, self._dims = False, 0, len(x.spatial_shape)
        # Tensors are kept alive, so that no other gets their id or their memory.
        self._values: dict[int, tuple[Tensor, Value]] = {}
        self._sharers: dict[int, list[Tensor]] = {}
        self._own_constants: dict[int, Tensor] = {}
        self._link_of: dict[Any, int] = {}
        self.features = self._new(x.features, 0)
        self._bind(x.indices, indices_of(0, self._dims))

    def _bind(self, tensor: Tensor, value: Value) -> Value:
        self._values[id(tensor)] = tensor, value
        self._sharers.setdefault(_memory(tensor), []).append(tensor)
        return value

    def _new(self, tensor: Tensor, level: int | None) -> Value:
        self._count += 1
        row_shape = () if level is None else tuple(tensor.shape[1:])
        return self._bind(tensor, Value(self._count, tensor.dtype, level, row_shape))

    def value_of(self, tensor: Tensor, reader: str) -> Value | None:
        """None for a tensor that does not depend on the input."""
        if known := self._values.get(id(tensor)):
            return known[1]
        if tensor.numel() and _memory(tensor) in self._sharers:
            remedy = "Write the earlier operation so that it makes a new tensor."
            refuse(reader, "reads memory that was changed in place through another view", remedy)
        return None

    def _symbol(self, leaf: Any, reader: str) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return self.value_of(leaf, reader) or leaf.detach().clone()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.paused:
            return operator(*args, **(kwargs or {}))
        self.paused = True
        try:
            return self._watch_operator(operator, args, kwargs or {})
        finally:
            self.paused = False

    def _watch_operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, schema = rules.name_of(operator), operator._schema
        given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
        tensors = leaves(given, Tensor)
        values = [self.value_of(each, name) for each in tensors]
        if any(values):
            return self._record(operator, given, tensors, values, lambda: operator(*args, **kwargs))
        if schema.is_mutable and _memory(tensors[0]) not in self._own_constants:
            refuse(name, "changes the model's own state", "Call eval() on the model first.")
        if torch.Tag.nondeterministic_seeded in operator.tags:
            refuse(name, "is random", "Call eval() on the model first.")
        result = operator(*args, **kwargs)
        if name == "lift_fresh" or not any(each.alias_info for each in schema.returns):
            self._own_constants |= {_memory(each): each for each in leaves(result, Tensor)}
        return result

    def _record(
        self, operator: Any, given: dict[str, Any], tensors: list[Tensor], values: list[Any], run: Any
    ) -> Any:
        """Run an operator that depends on the input. One that works in place is noted out of place."""
        name, in_place = rules.name_of(operator), operator._schema.is_mutable
        if in_place and not (values[0] and (operator := rules.out_of_place(operator))):
            refuse(name, "writes into an existing tensor", _MAKE_NEW)
        arguments = {each.name: each.default_value for each in operator._schema.arguments} | given
        if rules.only_copies(operator, arguments):
            self._bind(result := run(), values[0])
            return result
        if arguments.get("device") not in (None, tensors[0].device):
            refuse(name, "moves a tensor to another device")
        level = self._level_kept_by(operator, arguments, tensors, values)
        symbols = map_leaves(lambda leaf: self._symbol(leaf, name), given)
        if in_place and operator(**given).dtype != tensors[0].dtype:
            refuse(name, "rounds in place", _MAKE_NEW)

        result = run()
        step = rules.portable(Call(result, operator, symbols), level)
        shapes = {each.shape[:1] for each in leaves(step.result, Tensor)}
        if level is not None and shapes != {(self.row_counts[level],)}:
            refuse(name, _MIXES)
        for stale in self._sharers[_memory(result)] if in_place else ():
            self._values.pop(id(stale), None)
        self.steps.append(step._replace(result=map_leaves(lambda each: self._new(each, level), step.result)))
        return result

    def _level_kept_by(
        self, operator: Any, arguments: dict[str, Any], tensors: list[Tensor], values: list[Value | None]
    ) -> int | None:
        """The level of an operator's results, or None for dense ones."""
        name = rules.name_of(operator)
        if arguments.get("training") or torch.Tag.nondeterministic_seeded in operator.tags:
            refuse(name, "is random or takes the batch's statistics", _EVAL_OR_STOP)
        if name == "empty_like":  # Dropout's first step on the CPU.
            refuse(name, "makes memory for other code to fill", _EVAL_OR_STOP)
        levels = {value.level for value in values if value}
        if levels == {None}:
            if rules.waits_or_varies(operator):
                refuse(name, "makes the host wait for its result")
            return None
        rows = [tensor for tensor, value in zip(tensors, values, strict=True) if value]
        others = [tensor for tensor, value in zip(tensors, values, strict=True) if not value]
        if len(levels) > 1 or not rules.keeps_rows(operator, arguments, rows, others):
            refuse(name, f"{_MIXES}, or is not known not to")
        return levels.pop()

    def _level_of(self, x: SparseConvTensor, reader: str) -> tuple[Value, int]:
        """The features of a sparse tensor, and the level of its rows."""
        features, indices = self.value_of(x.features, reader), self.value_of(x.indices, reader)
        if indices is None or indices.level is None or indices != indices_of(indices.level, self._dims):
            refuse(reader, "gets indices that the model has made or changed itself")
        if features is None or features.level != indices.level:
            refuse(reader, "gets features that do not come from its own rows")
        return features, indices.level

    def watch_layer(self, layer: Any, x: SparseConvTensor, run: Callable[[], Any]) -> Any:
        """Note one of voxtool's own operations."""
        name = layer[0] if isinstance(layer, tuple) else type(layer).__name__
        if name != "dense" and not isinstance(layer, SparseConvolution | SparsePool):
            refuse(name, _MIXES)
        source, level = self._level_of(x, name)
        extents = (x.batch_size, *x.spatial_shape)
        if self.extents.setdefault(level, extents) != extents:
            refuse(name, "puts rows on a second grid")
        self.paused = True
        try:
            output = run()
            if name == "dense":
                self.steps.append(Densifying(self._new(output, None), source, layer[1]))
            else:
                self._add_layer(layer, source, level, x, output)
        finally:
            self.paused = False
        return output

    def _add_layer(self, layer: Any, source: Value, level: int, x: Any, output: SparseConvTensor) -> None:
        link, book = None, output.indice_dict.get(layer.indice_key)
        if layer.inverse and book:
            link = self._link_of[book]
            level = self.links[link].source
        elif not getattr(layer, "conv1x1", False):
            if (wanted := Link(level, layer.geometry())) not in self.links:
                self.links.append(wanted)
            link = self._link_of[book] = self.links.index(wanted)
            level = level if layer.subm else link + 1
        if not len(output.features):
            remedy = "Give an example that is like the frames to come."
            raise NoRowsError("The example has no voxels after this layer.", remedy, layer.describe())
        self.extents[level] = (output.batch_size, *output.spatial_shape)
        self.row_counts[level] = len(output.features)
        assert output._rows
        for tensor in (output._rows.coords, output.indices):
            self._bind(tensor, indices_of(level, self._dims))
        result = self._new(output.features, level)
        if isinstance(layer, SparsePool):
            assert link is not None
            self.steps.append(Pooling(result, source, link, layer.largest))
            return
        weight, bias = (self._symbol(each, layer.describe()) for each in (layer.weight, layer.bias))
        if isinstance(weight, Value) or isinstance(bias, Value):
            refuse(layer.describe(), "has weights that depend on the input")
        weight = weight.reshape(layer.in_channels, -1).T[:, None] if layer.conv1x1 else weight.flatten(1, -2)
        self.steps.append(
            Convolution(result, source, weight.contiguous(), link, layer.inverse and bool(book), bias)
        )

    def output(self, leaf: Any) -> Any:
        """A part of the model's result, as the program holds it."""
        if isinstance(leaf, SparseConvTensor):
            features, level = self._level_of(leaf, "A sparse output")
            self.results[features] = leaf.features
            return Sparse(features, indices_of(level, self._dims), tuple(leaf.spatial_shape), leaf.batch_size)
        if not isinstance(leaf, Tensor | int | float | str | None):
            remedy = "Return tensors, numbers and strings, in tuples, lists or dicts."
            refuse(f"An output of the type {type(leaf).__name__}", "may hide tensors", remedy)
        if isinstance(symbol := self._symbol(leaf, "An output"), Value):
            self.results[symbol] = leaf
        return symbol
