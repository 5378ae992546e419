"""What freezing knows of torch's operators: chiefly which treat each row by itself.

Only those can run on a buffer that has unused rows.
"""

from typing import Any

import torch
from torch import Tensor

from voxtool.torch.freezing.program import Call, RowCount

_UNTAGGED_POINTWISE = {
    *("_prelu_kernel", "_to_copy", "celu", "elu", "floor_divide", "full_like", "gelu", "hardsigmoid"),
    *("hardswish", "hardtanh", "leaky_relu", "log_sigmoid_forward", "mish", "ones_like", "rsub", "softplus"),
    *("threshold", "zeros_like"),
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
_BATCH_NORMS = {"_native_batch_norm_legit_no_training", "cudnn_batch_norm", "native_batch_norm"}
_RESHAPES = {"_unsafe_view", "expand", "view"}


def name_of(operator: Any) -> str:
    """Such as `add_`."""
    return operator.overloadpacket.__name__


def out_of_place(operator: Any) -> Any:
    """Such as `add` for `add_`, if there is one."""
    name = name_of(operator)
    packet = getattr(torch.ops.aten, name[:-1], None) if name.endswith("_") and name != "copy_" else None
    return getattr(packet, operator._overloadname, None)


def only_copies(operator: Any, arguments: dict[str, Any]) -> bool:
    """Whether the result equals the first argument."""
    if (name := name_of(operator)) == "slice":  # A bare `:` has the largest int64 as its end.
        return not arguments["start"] and (arguments["end"] or 0) > 2**62 and arguments["step"] == 1
    return name in ("alias", "clone", "detach")


def batch_norm(input: Tensor, **parameters: Any) -> Tensor:
    """The one operator that stands for every BatchNorm in evaluation."""
    return torch.nn.functional.batch_norm(input, **parameters)


def portable(call: Call, level: int | None) -> Call:
    """A call as it ran, with tensors for its result, in a form that suits any number of rows and strides."""
    (result, operator, given), name = call, name_of(call.operator)
    if name in _BATCH_NORMS:  # Their other results are scratch.
        kept = {key: given[key] for key in ("input", "weight", "bias", "running_mean", "running_var")}
        return Call(result[0], batch_norm, kept | {"eps": given.get("eps", given.get("epsilon"))})
    if name == "log_sigmoid_forward":
        return Call(result[0], torch.ops.aten.log_sigmoid.default, given)
    if name == "native_group_norm" and level is not None:
        return Call(result, operator, given | {"N": RowCount(level)})
    if name not in _RESHAPES or "size" not in given:
        return call
    size = given["size"] if level is None else [RowCount(level), *result.shape[1:]]
    if name == "expand":
        return Call(result, operator, given | {"size": size})
    return Call(result, torch.ops.aten.reshape.default, {"self": given["self"], "shape": size})


def waits_or_varies(operator: Any) -> bool:
    """Whether an operator is random, or the host needs its result or that result's size."""
    tags = (
        torch.Tag.data_dependent_output,
        torch.Tag.dynamic_output_shape,
        torch.Tag.nondeterministic_seeded,
    )
    return any(tag in operator.tags for tag in tags)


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
    return name in _RESHAPES or (name in _BATCH_NORMS and not arguments.get("training"))
