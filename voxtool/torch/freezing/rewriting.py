"""Rewriting a traced graph so that it suits any rows and any strides, and changes nothing in place."""

from collections import defaultdict
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from voxtool.torch.freezing import rules
from voxtool.torch.freezing.rules import refuse

aten = torch.ops.aten
_ZEROED = {
    "empty": aten.zeros.default,
    "empty_like": aten.zeros_like.default,
    "new_empty": aten.new_zeros.default,
}


def portable(traced: fx.Graph, learns: bool = False) -> fx.Graph:
    """A new graph with the same results. `traced` may be unfinished, and if it `learns` may be random."""
    _check_changes_in_place(traced)
    graph, new = fx.Graph(), dict[fx.Node, fx.Node]()
    only_first: set[fx.Node] = set()
    for node in traced.nodes:
        if node.target is getitem and (whole := node.args[0]) in only_first:
            if node.args[1] == 0:
                new[node] = new[whole]
            continue
        copy = new[node] = graph.node_copy(node, new.__getitem__)
        if not isinstance(node.target, torch._ops.OpOverload):
            continue
        name, given = rules.name_of(node.target), rules.named_arguments(node.target, copy.args, copy.kwargs)
        may_draw = learns and name.rstrip("_") in rules.RANDOM and given.get("generator") is None
        if given.get("training") or (rules.is_random(node.target) and not may_draw):
            refuse(name, "is random or takes the batch's statistics", rules.EVAL_OR_STOP)
        if name in rules.BATCH_NORMS or name == "log_sigmoid_forward":  # Their other results are scratch.
            only_first.add(node)
            copy.meta["val"] = node.meta["val"][0]
        if name in rules.BATCH_NORMS:
            tensors = (given[key] for key in ("input", "weight", "bias", "running_mean", "running_var"))
            epsilon = given.get("eps", given.get("epsilon"))
            _replace(copy, aten.batch_norm.default, *tensors, False, 0.0, epsilon, True)
        elif name == "log_sigmoid_forward":
            _replace(copy, aten.log_sigmoid.default, given["self"])
        elif name in ("view", "_unsafe_view") and "size" in given:
            _replace(copy, aten.reshape.default, given["self"], _explicit(given["size"], node.meta["val"]))
        elif learns and name in _ZEROED and all(rules.is_random(each.target) for each in node.users):
            copy.target = _ZEROED[name]
            copy.kwargs = {key: value for key, value in copy.kwargs.items() if key != "memory_format"}
        elif node.target._schema.is_mutable:
            copy.target = rules.out_of_place(node.target)
            if may_draw:  # The other form need not have the same defaults.
                copy.args = tuple(
                    given[each.name] for each in node.target._schema.arguments if not each.kwarg_only
                )
            _check_keeps_type(node, copy.target)
    return graph


def _replace(node: fx.Node, operator: Any, *arguments: Any) -> None:
    node.target, node.args, node.kwargs = operator, arguments, {}


def _explicit(size: list[Any], result: Tensor) -> list[Any]:
    """A size of -1 cannot be worked out beside a size of 0."""
    return [
        known if isinstance(known, int) else given for given, known in zip(size, result.shape, strict=True)
    ]


def _check_keeps_type(node: fx.Node, operator: Any) -> None:
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])

    def on_meta(tensor: Tensor) -> Tensor:
        return torch.empty([1] * tensor.dim(), dtype=tensor.dtype, device="meta")

    if torch.Tag.pointwise in operator.tags:
        args, kwargs = pytree.tree_map(
            lambda each: 1 if isinstance(each, torch.SymInt) else each, (args, kwargs)
        )
        args, kwargs = pytree.tree_map_only(Tensor, on_meta, (args, kwargs))
        if operator(*args, **kwargs).dtype != node.meta["val"].dtype:
            refuse(rules.name_of(node.target), "rounds in place", rules.MAKE_NEW)


def _check_changes_in_place(graph: fx.Graph) -> None:
    """Written out of place, a change would not reach the other views of its memory."""
    base: dict[fx.Node, fx.Node] = {}
    views: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    stale: set[fx.Node] = set()
    for node in graph.nodes:
        schema = getattr(node.target, "_schema", None)
        reads_values = node.op == "output" or (schema and not rules.name_of(node.target).startswith("sym_"))
        if reads_values and stale.intersection(node.all_input_nodes):
            remedy = "Write the earlier operation so that it makes a new tensor."
            name = "An output" if node.op == "output" else rules.name_of(node.target)
            refuse(name, "reads memory that was changed in place through another view", remedy)
        is_view = node.target is getitem and base[node.args[0]] is not node.args[0]
        is_view = is_view or bool(schema and any(each.alias_info for each in schema.returns))
        base[node] = base[node.args[0]] if is_view else node
        if schema and schema.is_mutable:
            if not rules.out_of_place(node.target) or base[node].op == "get_attr":
                refuse(rules.name_of(node.target), "writes into an existing tensor", rules.MAKE_NEW)
            stale.update(views[base[node]])
        views[base[node]].append(node)
