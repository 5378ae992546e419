"""Running the model itself, to find what no trace can show."""

from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from voxtool.torch.core import SparseConvTensor
from voxtool.torch.freezing.branches import first_rows, without_counting
from voxtool.torch.freezing.tracing import Remembers
from voxtool.torch.state import ModelState

_MOST_CALLS = 20
"""How long to wait for a queue of frames to fill, or for a counter to come round."""


def own_result(model: Any, example: SparseConvTensor, state: ModelState) -> Any:
    """The model's result for the example. A model whose result depends on its earlier calls is refused."""

    def run(flipped: bool) -> Any:
        x = first_rows(example, len(example.features), example.batch_size)
        return model(x.replace_feature(x.features.flip(0)) if flipped else x)

    with without_counting(state):
        expected = run(flipped=False)
        after_one_call = ModelState(model)
        other = run(flipped=True)
        if after_one_call.has_moved_on():
            repeats = all(alike(run(flipped=True), other) for _ in range(_MOST_CALLS))
            if not (repeats and alike(run(flipped=False), expected)):
                raise Remembers
    return expected


def alike(found: Any, expected: Any) -> bool:
    """Whether two results have the same shapes, and floats that do not differ far beyond rounding."""
    leaves = [pytree.tree_leaves(each) for each in (found, expected)]
    if len(leaves[0]) != len(leaves[1]):
        return False
    for ours, theirs in zip(*leaves, strict=True):
        if isinstance(theirs, Tensor) and (not isinstance(ours, Tensor) or ours.shape != theirs.shape):
            return False
        if isinstance(theirs, Tensor) and theirs.is_floating_point():
            ours, theirs = (each.double().nan_to_num(0, 0, 0) for each in (ours, theirs))
            if (ours - theirs).norm() > 0.1 * theirs.norm():
                return False
    return True
