"""From a traced graph to a network's steps, and torch's operators on values that know their level."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import getitem
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from voxtool.core.geometry import Geometry, Shape
from voxtool.networks.chain import Step, StepList, walk
from voxtool.networks.model import Call, Value, coords_of
from voxtool.torch.core import SparseConvTensor
from voxtool.torch.engines import engine_for
from voxtool.torch.freezing import rules
from voxtool.torch.freezing.rules import refuse
from voxtool.torch.sparse import operators
from voxtool.torch.sparse.cells import Cells

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class RowCount:
    """Stands for the length of a level's values."""

    level: int


@dataclass(frozen=True)
class Operator:
    """The function of a `Call`: a torch operator, whose arguments may be values and row counts."""

    target: Any
    arguments: dict[str, Any]

    def values(self) -> tuple[Value, ...]:
        """The distinct values among the arguments."""
        return tuple(
            dict.fromkeys(each for each in pytree.tree_leaves(self.arguments) if isinstance(each, Value))
        )

    def __call__(
        self, rows: Mapping[int, int], arrays: Sequence[Tensor], out: Sequence[Any]
    ) -> Sequence[Tensor]:
        known = dict(zip(self.values(), arrays, strict=True))
        given = pytree.tree_map_only(Value, known.__getitem__, self.arguments)
        given = pytree.tree_map_only(RowCount, lambda count: rows[count.level], given)
        if out[0] is not None and (writing := rules.writing_into(self.target)):
            return [writing(**given, out=out[0])]
        return pytree.tree_leaves(self.target(**given))


@dataclass(frozen=True)
class _Table:
    """Any of the tensors of a step's kernel map."""

    step: int


class Lowering:
    """Making it follows a graph, even an unfinished one, and refuses what cannot run on fixed buffers.

    For a model that `learns`, the graph's own tensors are values too, and `detach` is an operator.
    """

    def __init__(
        self, root: torch.nn.Module, graph: fx.Graph, example: SparseConvTensor, learns: bool = False
    ) -> None:
        self.weights: dict[Value, Tensor] = {}
        self._learns, self._weight_values = learns, dict[int, Value]()
        self._static: set[Value] = set()
        """The weights, and what is computed from them alone."""
        self.steps, self._dims = StepList(), len(example.spatial_shape)
        self.calls: list[Call] = []
        self.outputs: list[Any] = []
        """Values, constant tensors and sizes."""
        self._count = 0
        self._extents: dict[int, tuple[Any, ...]] = {}
        self._row_sizes: list[tuple[Any, int]] = []
        self._level_of_rows: dict[Any, int] = {}

        features, indices, frames = graph.find_nodes(op="placeholder")
        given = [*map(_expression, frames.meta["val"].shape[:-1])]
        self._own_extents = *given, *example.spatial_shape[len(given) - 1 :]
        self._extent_symbols = {each: axis for axis, each in enumerate(given) if each.is_Symbol}
        self.features = self._new(features.meta["val"], 0)
        self._note_rows(features.meta["val"], 0)
        known: dict[fx.Node, Any] = {features: self.features, indices: coords_of(0, self._dims), frames: None}
        for node in graph.nodes:
            args, kwargs = pytree.tree_map_only(fx.Node, known.__getitem__, (node.args, dict(node.kwargs)))
            if node.op == "get_attr":
                tensor = getattr(root, str(node.target))
                known[node] = self._weight(tensor) if learns else tensor
            elif node.op == "output":
                self._finish(args[0])
            elif node.op == "call_function":
                known[node] = self._follow(node, args, kwargs)

    def sizes(self, row_counts: Mapping[int, int], *extents: int) -> dict[Any, Any]:
        """The value of each symbol, for a frame with this batch size and, if the trace takes any, grid."""
        sizes = {symbol: sympy.Integer(row_counts[level]) for symbol, level in self._level_of_rows.items()}
        return sizes | self._extent_sizes(extents)

    def _extent_sizes(self, extents: Shape) -> dict[Any, Any]:
        return {symbol: sympy.Integer(extents[axis]) for symbol, axis in self._extent_symbols.items()}

    def extents(self, *extents: int) -> Shape:
        """The batch size and grid on which the model puts the rows of such a frame."""
        sizes = self._extent_sizes(extents)
        return tuple(
            int(sympy.sympify(each).xreplace(sizes)) for each in self._extents.get(0, self._own_extents)
        )

    def row_counts(self, x: SparseConvTensor) -> dict[int, int]:
        """A frame's rows on each level."""
        engine = engine_for(x.features)

        def follow(step: Step, cells: Cells) -> tuple[None, Cells]:
            return None, cells if step.mode == "submanifold" else cells.strided(step.geometry, engine)[1]

        first = Cells.copy_of(x.indices, self.extents(x.batch_size, *x.spatial_shape), x.features.device)
        return {number: len(cells.coords) for number, cells in walk(self.steps, first, follow)[1].items()}

    def _new(self, tensor: Tensor, level: int | None) -> Value:
        self._count += 1
        shape = tuple(each if isinstance(each, int) else -1 for each in tensor.shape[level is not None :])
        return Value(
            self._count, str(tensor.dtype).removeprefix("torch."), tensor.dtype.itemsize, level, shape
        )

    def _weight(self, tensor: Tensor) -> Value:
        if id(tensor) not in self._weight_values:
            self.weights[value := self._new(tensor, None)] = tensor
            self._static.add(value)
            if not tensor.is_contiguous():  # A kernel that reads a call's result gets a contiguous copy.
                self._static.add(
                    value := self._add(torch.ops.aten.alias.default, {"self": value}, tensor, None)
                )
            self._weight_values[id(tensor)] = value
        return self._weight_values[id(tensor)]

    def _varies(self, argument: Any) -> bool:
        """Whether it depends on the input."""
        return isinstance(argument, Value) and argument not in self._static

    def _note_rows(self, tensor: Tensor, level: int) -> None:
        size: Any = tensor.shape[0]
        self._row_sizes.append((size, level))
        self._level_of_rows[size.node._expr] = level

    def _rows_in(self, size: Any) -> set[Any]:
        """The symbols in a size, but for the batch size and the grid."""
        return _expression(size).free_symbols - self._extent_symbols.keys()

    def _finish(self, outputs: list[Any]) -> None:
        self.outputs = list(outputs)
        if any(isinstance(each, _SYMBOLIC) and self._rows_in(each) for each in outputs):
            refuse("An output", "depends on the number of rows")
        if any(self._level_of_rows.get(_expression(size)) != level for size, level in self._row_sizes):
            refuse("The model", "needs a level to have one particular number of rows")

    def _follow(self, node: fx.Node, args: Any, kwargs: dict[str, Any]) -> Any:
        """What stands for a node's result."""
        target, result = node.target, node.meta.get("val")
        if target is getitem:
            return args[0][args[1]]
        name = rules.name_of(target)
        if name == "_local_scalar_dense":
            refuse(name, "makes the host wait for its result")
        if result is None or isinstance(result, (*_SYMBOLIC, int, float)):  # A check, or arithmetic on sizes.
            return result
        given = rules.named_arguments(target, args, kwargs)
        if getattr(target, "namespace", "") == "voxtool":
            return self._follow_layer(name, target, given, result)
        stops_gradient = self._learns and name == "detach" and result.is_floating_point()
        if rules.only_copies(target, given) and not stops_gradient:
            return args[0]
        level = self._level_kept_by(node, given)
        given = pytree.tree_map_only(_SYMBOLIC, lambda size: self._as_row_count(name, size, level), given)
        values = self._add(target, given, result, level)
        if self._learns and level is None and not any(map(self._varies, self.calls[-1].sources)):
            self._static.update(self.calls[-1].results)
        return values

    def _add(self, target: Any, arguments: dict[str, Any], result: Any, level: int | None) -> Any:
        values, operator = (
            pytree.tree_map(lambda each: self._new(each, level), result),
            Operator(target, arguments),
        )
        self.calls.append(Call(tuple(pytree.tree_leaves(values)), operator.values(), operator))
        return values

    def _as_row_count(self, name: str, size: Any, level: int | None) -> Any:
        if not self._rows_in(size):
            return int(size) if _expression(size).is_Integer else size
        if level is None or self._level_of_rows.get(_expression(size)) != level:
            refuse(name, "depends on the number of rows")
        return RowCount(level)

    def _level_kept_by(self, node: fx.Node, given: dict[str, Any]) -> int | None:
        """The level of an operator's results, or None for dense ones."""
        target, name, leaves = node.target, rules.name_of(node.target), pytree.tree_leaves(given)
        results = pytree.tree_leaves(node.meta["val"])
        examples = rules.named_arguments(
            target, *fx.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
        )
        pairs = [
            pair
            for pair in zip(leaves, pytree.tree_leaves(examples), strict=True)
            if isinstance(pair[1], Tensor)
        ]
        if name.startswith(("empty", "new_empty")):  # Such as dropout's first step on the CPU.
            refuse(name, "makes memory for other code to fill", rules.EVAL_OR_STOP)
        if pairs and given.get("device") not in (None, pairs[0][1].device):
            refuse(name, "moves a tensor to another device")
        if name not in rules.TAKE_ROW_COUNT and any(
            isinstance(each, _SYMBOLIC) and self._rows_in(each) for each in leaves
        ):
            refuse(name, "depends on the number of rows")

        rows = [example for leaf, example in pairs if self._varies(leaf)]
        levels = {leaf.level for leaf, _ in pairs if self._varies(leaf)}
        if name in rules.FILLS or (name == "expand" and not rows):  # Every row is the same.
            levels = {self._level_of_rows.get(_expression(results[0].shape[0])) if results[0].dim() else None}
        elif levels - {None}:
            others = [example for leaf, example in pairs if not self._varies(leaf)]
            if len(levels) > 1 or not rules.keeps_rows(target, examples, rows, others):
                refuse(name, f"{rules.MIXES}, or is not known not to")
        if rules.waits(target) and levels <= {None} and not _indexes_by_number(name, examples):
            refuse(name, "makes the host wait for its result")
        level = next(iter(levels), None)
        for each in results:
            kept = level is None or (
                each.dim() and self._level_of_rows.get(_expression(each.shape[0])) == level
            )
            if not kept or any(self._rows_in(size) for size in each.shape[level is not None :]):
                refuse(name, rules.MIXES)
        return level

    def _follow_layer(self, name: str, target: Any, given: dict[str, Any], result: Any) -> Any:
        """One of voxtool's own operators."""
        match name:
            case "cells":
                rows = given["indices"]
                own = (
                    isinstance(rows, Value)
                    and rows.level is not None
                    and rows == coords_of(rows.level, self._dims)
                )
                return rows if own else None
            case "on_same_rows":
                if not isinstance(given["indices"], Value) or given["indices"] != given["coords"]:
                    refuse("A sum or a shared indice_key", "joins rows that may differ in other frames")
                return given["features"]
            case "submanifold_map":
                geometry = operators.submanifold_geometry(given["kernel"], given["dilation"])
                return [_Table(self._step(given, geometry))] * 3
            case "strided_map":
                geometry = operators.strided_geometry(*list(given.values())[2:])
                step = self.steps[number := self._step(given, geometry)]
                frames, *grid = given["extents"]
                sizes = frames, *(geometry.output_size(*each) for each in enumerate(grid))
                self._extents[step.target] = tuple(map(_expression, sizes))
                self._note_rows(result[0], step.target)
                return [coords_of(step.target, self._dims), *[_Table(number)] * 4]
            case "onto_map":
                geometry = operators.strided_geometry(*list(given.values())[4:])
                onto = self._level_of(
                    "A sparse layer", {"coords": given["onto"], "extents": given["onto_extents"]}
                )
                return [_Table(self._step(given, geometry, onto))] * 4
            case "convolve" | "pool":
                number = given["table"].step
                number = self.steps.inverse(f"step {number}", number) if given["inverse"] else number
                self._check_features(name, given["x"], self.steps[number].source)
                if any(self._varies(given.get(each)) for each in ("weight", "bias")):
                    refuse("A convolution", "has weights that depend on the input")
                kept = {key: given[key] for key in ("x", "weight", "bias", "reduction") if key in given}
                return self._add(target, kept | {"step": number}, result, self.steps[number].target)
            case "dense":
                self._check_features(name, given["features"], self._level_of(name, given))
                return self._add(
                    target, {key: given[key] for key in ("features", "channels_first")}, result, None
                )
            case "normalize_batch":
                rows, *others = pytree.tree_leaves(given)
                if any(isinstance(each, Value) and each.level is not None for each in others):
                    refuse(name, rules.MIXES)
                if rows.level is not None and len(rows.shape) > 1 and given["mean"] is None:
                    refuse(name, "takes the batch's statistics of rows with more than one axis")
                values = self._new(result[0], rows.level), *(self._new(each, None) for each in result[1:])
                self.calls.append(Call(values, (operator := Operator(target, given)).values(), operator))
                return values
            case "pool_frames":
                name = "SparseGlobalAvgPool" if given["mean"] else "SparseGlobalMaxPool"
        refuse(name, rules.MIXES)

    def _step(self, given: dict[str, Any], geometry: Geometry, onto: int | None = None) -> int:
        return self.steps.forward(
            f"step {len(self.steps)}", self._level_of("A sparse layer", given), geometry, onto
        )

    def _level_of(self, name: str, given: dict[str, Any]) -> int:
        if given["coords"] is None:
            refuse(name, "gets indices that the model has made or changed itself")
        level, extents = given["coords"].level, tuple(map(_expression, given["extents"]))
        if any(map(self._rows_in, given["extents"])):
            refuse(name, "has a grid that depends on the number of rows")
        if self._extents.setdefault(level, extents) != extents:
            refuse(name, "puts rows on a second grid")
        return level

    def _check_features(self, name: str, features: Any, level: int) -> None:
        if not isinstance(features, Value) or features.level != level:
            refuse(name, "gets features that do not come from its own rows")


def _indexes_by_number(name: str, arguments: dict[str, Any]) -> bool:
    """Only a mask makes the size of an indexing's result depend on the data."""
    return name == "index" and all(each is None or each.itemsize >= 4 for each in arguments["indices"])


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, _SYMBOLIC) else sympy.sympify(size)
