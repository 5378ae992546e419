"""Moving linear layers, BatchNorms, residuals and ReLUs into convolutions."""

from collections import Counter

import torch
from torch import Tensor

from voxtool.torch.conv import FLOATS
from voxtool.torch.freezing.program import Call, Convolution, Program, Step, Value, leaves, reads
from voxtool.torch.freezing.rules import batch_norm

aten = torch.ops.aten


def fold(program: Program) -> Program:
    """The same results from fewer steps."""
    needed, live = set(leaves(program.outputs, Value)), []
    for step in reversed(program.steps):
        if needed.intersection(leaves(step.result, Value)):
            needed.update(reads(step))
            live.append(_as_convolution(step))
    uses = Counter(leaves(program.outputs, Value) + [value for step in live for value in reads(step)])

    steps: list[Step | None] = []
    position: dict[Value, int] = {}  # Of each convolution whose result only one step reads.
    for step in reversed(live):
        for value in sorted(filter(position.__contains__, reads(step)), key=position.__getitem__)[::-1]:
            conv = steps[position[value]]
            if isinstance(conv, Convolution) and isinstance(step, Call) and (both := _join(conv, step)):
                steps[position[value]], step = None, both
                break
        if isinstance(step, Convolution) and uses[step.result] == 1:
            position[step.result] = len(steps)
        steps.append(step)
    return program._replace(steps=[step for step in steps if step is not None])


def _as_convolution(step: Step) -> Step:
    """A linear layer on rows as a convolution, whose work follows the true number of rows."""
    if not isinstance(step, Call) or step.operator not in (aten.mm.default, aten.addmm.default):
        return step
    given, result = step.arguments, step.result
    source, bias = (given["mat1"], given["self"]) if "mat1" in given else (given["self"], None)
    plain = given.get("alpha", 1) == given.get("beta", 1) == 1 and result.dtype in FLOATS
    if result.level is None or not plain or not given["mat2"].numel():
        return step
    shift = None if bias is None else bias.expand(1, *result.row_shape)[0].contiguous()
    return Convolution(result, source, given["mat2"].T[:, None].contiguous(), shift=shift)


def _join(conv: Convolution, call: Call) -> Convolution | None:
    """The convolution that also does `call`, which reads its result, if there is one."""
    result, given = call.result, call.arguments
    if not isinstance(result, Value) or conv.relu or not _alike(result, conv.result):
        return None
    joined = conv._replace(result=result)
    if call.operator is aten.relu.default:
        return joined._replace(relu=True)
    if conv.residual:
        return None
    if call.operator is aten.add.Tensor and given.get("alpha", 1) == 1:
        other = given["other"] if given["self"] == conv.result else given["self"]
        return joined._replace(residual=other) if isinstance(other, Value) and _alike(other, result) else None
    if call.operator is not batch_norm:
        return None

    def exact(tensor: Tensor | None, default: float) -> Tensor | float:
        return default if tensor is None else tensor.double()

    scale = exact(given["weight"], 1) / (given["running_var"].double() + given["eps"]).sqrt()
    shift = (exact(conv.shift, 0) - given["running_mean"].double()) * scale + exact(given["bias"], 0)
    dtype = torch.promote_types(result.dtype, torch.float32)
    return joined._replace(scale=(scale * exact(conv.scale, 1)).to(dtype), shift=shift.to(dtype))


def _alike(one: Value, other: Value) -> bool:
    return (one.dtype, one.level, one.row_shape) == (other.dtype, other.level, other.row_shape)
