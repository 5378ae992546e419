"""Which of torch's operators treat each row by itself, and so can run on a buffer with unused rows."""

from typing import Any

import torch
from torch import Tensor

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
BATCH_NORMS = {"_native_batch_norm_legit_no_training", "cudnn_batch_norm", "native_batch_norm"}
RESHAPES = {"_unsafe_view", "expand", "view"}
COPIES = {"alias", "clone", "detach"}


def name_of(operator: Any) -> str:
    """Such as `add_`."""
    return operator.overloadpacket.__name__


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
    return name in RESHAPES or (name in BATCH_NORMS and not arguments.get("training"))
