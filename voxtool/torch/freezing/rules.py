"""What freezing knows of torch's operators: chiefly which treat each row by itself.

Only those can run on a buffer that has unused rows.
"""

from contextvars import ContextVar
from typing import Any, NoReturn

import torch
from torch import Tensor

from voxtool.core.errors import OptionError

MIXES = "mixes, selects or reorders rows"
MAKE_NEW = "Use an operation that makes a new tensor."
EVAL_OR_STOP = "Call eval() on the model, or {verb} the part before it."
WORDS = ContextVar("voxtool_refusals", default=("freeze", "frozen"))
"""What is being done to the model. A remedy may have the first as `{verb}` or `{Verb}`."""
RANDOM = {"bernoulli", "rand", "rand_like", "randn", "randn_like", "uniform"}
"""Operators that draw each number by itself, and have no gradient. Only a model in training may use them."""

_UNTAGGED_POINTWISE = {
    *("_prelu_kernel", "_to_copy", "celu", "elu", "floor_divide", "full_like", "gelu", "hardsigmoid"),
    *("hardswish", "hardtanh", "leaky_relu", "log_sigmoid", "mish", "ones_like", "rsub", "softplus"),
    *("threshold", "zeros_like", "detach", *RANDOM),
}
_ALONG_AXES = {
    *("_log_softmax", "_softmax", "all", "amax", "amin", "any", "argmax", "argmin", "cat", "cumsum", "flip"),
    *(
        "glu",
        "index_select",
        "linalg_vector_norm",
        "logsumexp",
        "max",
        "mean",
        "min",
        "prod",
        "select",
        "slice",
    ),
    *("sort", "split", "split_with_sizes", "squeeze", "stack", "std", "sum", "topk", "transpose", "unbind"),
    *("unsqueeze", "var"),
}
BATCH_NORMS = {
    *("_batch_norm_no_update", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training"),
    *("cudnn_batch_norm", "native_batch_norm"),
}
FILLS = {"full", "new_full", "new_ones", "new_zeros", "ones", "zeros", "rand", "randn"}
"""Operators that make a tensor of any size, whose rows are all alike."""
FILLS_LIKE = {"full_like", "new_full", "new_ones", "new_zeros", "ones_like", "zeros_like"}
"""Operators that use only their tensor's size, type and device."""
TAKE_ROW_COUNT = {"expand", "native_group_norm", "reshape", *FILLS}
"""Operators that use the number of rows only as their result's first size."""
_MODELS_NAMES = {"reshape": "view", "union": "sparse_add", "normalize_batch": "BatchNorm"}


class RefusalError(OptionError):
    """The model can run, but not as a graph."""


def name_of(operator: Any) -> str:
    """Such as `add_`."""
    return getattr(operator, "overloadpacket", operator).__name__


def refusal(
    operation: str, reason: str, remedy: str = "{Verb} the part of the model before it."
) -> RefusalError:
    """The error for an operation that cannot be frozen."""
    name = _MODELS_NAMES.get(operation, operation)
    verb, participle = WORDS.get()
    remedy = remedy.replace("{verb}", verb).replace("{Verb}", verb.title())
    return RefusalError(f"{name} cannot be {participle}, because it {reason}.", remedy)


def refuse(*arguments: str) -> NoReturn:
    """Raise a `refusal`."""
    raise refusal(*arguments)


def named_arguments(operator: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """A call's arguments by name, with the defaults of those that it leaves out."""
    schema = operator._schema.arguments
    given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
    return {each.name: given.get(each.name, each.default_value) for each in schema}


def out_of_place(operator: Any) -> Any:
    """Such as `add` for `add_`, if there is one."""
    name = name_of(operator)
    packet = getattr(torch.ops.aten, name[:-1], None) if name.endswith("_") and name != "copy_" else None
    return packet and _overload(packet, _signature(operator))


def writing_into(operator: Any) -> Any:
    """The form of a pointwise operator that has the same arguments and an `out`, if there is one."""
    if torch.Tag.pointwise not in operator.tags:
        return None
    return _overload(operator.overloadpacket, [*_signature(operator), ("out", torch._C.TensorType.get())])


def _signature(operator: Any) -> list[tuple[str, Any]]:
    return [(each.name, each.type) for each in operator._schema.arguments]


def _overload(packet: Any, signature: list[tuple[str, Any]]) -> Any:
    """Overloads that do the same may have other names, as `pow_.Scalar` and `pow.Tensor_Scalar` have."""
    overloads = (getattr(packet, name) for name in packet.overloads())
    return next((each for each in overloads if _signature(each) == signature), None)


def only_copies(operator: Any, arguments: dict[str, Any]) -> bool:
    """Whether the result equals the first argument."""
    if (name := name_of(operator)) == "slice":  # A bare `:` has the largest int64 as its end.
        start, end, step = (arguments[key] for key in ("start", "end", "step"))
        return start in (None, 0) and isinstance(end, int) and end > 2**62 and step == 1
    return name in ("alias", "clone", "detach", "lift_fresh_copy")


def is_random(operator: Any) -> bool:
    """Whether an operator draws from a generator."""
    return torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())


def waits(operator: Any) -> bool:
    """Whether the host needs an operator's result, or that result's size."""
    return torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags


def keeps_rows(operator: Any, arguments: dict[str, Any], rows: list[Tensor], others: list[Tensor]) -> bool:
    """Whether row i of each result depends only on row i of `rows`, and on `others` as a whole."""
    name, first = name_of(operator), rows[0]
    axes = first.dim()
    if any(each.dim() != axes for each in rows):
        return False
    if torch.Tag.pointwise in operator.tags or name in _UNTAGGED_POINTWISE:
        return all(each.dim() < axes or (each.dim() == axes and len(each) == 1) for each in others)
    if name == "cat" or name == "stack":
        return not others and arguments["dim"] % (axes + (name == "stack")) != 0
    if len(rows) > 1 or first is not arguments.get("mat1", next(iter(arguments.values()))):
        return False
    if name in _ALONG_AXES:
        given = [arguments[key] for key in ("dim", "dims", "dim0", "dim1") if arguments.get(key) is not None]
        along = [axis for each in given for axis in (each if isinstance(each, list | tuple) else [each])]
        return bool(along) and all(axis % (axes + (name == "unsqueeze")) for axis in along)
    match name:
        case "mm" | "native_group_norm":
            return True
        case "addmm":
            return arguments["self"].dim() < 2 or len(arguments["self"]) == 1
        case "permute":
            return arguments["dims"][0] % axes == 0
        case "index":  # Such as `features[:, [0, 2]]`.
            return len(arguments["indices"]) == 2 and arguments["indices"][0] is None
        case "constant_pad_nd":
            return len(arguments["pad"]) < 2 * axes
        case "native_layer_norm":
            return len(arguments["normalized_shape"]) < axes
        case "expand":
            return len(arguments["size"]) == axes
    # A reshape keeps the rows if it keeps their number, which the caller checks.
    return name in ("reshape", "view", "batch_norm")
