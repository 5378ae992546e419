"""Running the model itself, to find what no trace can show."""

from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from voxtool.torch.core import SparseConvTensor
from voxtool.torch.freezing.branches import first_rows, without_counting
from voxtool.torch.freezing.tracing import RemembersError, Trace
from voxtool.torch.state import ModelState

_MOST_CALLS = 20
"""How long to wait for a queue of frames to fill, or for a counter to come round."""


def own_result(model: Any, example: SparseConvTensor, traced: Trace, state: ModelState) -> Any:
    """The model's result for the example. A model whose result depends on its earlier calls is refused."""

    def run(x: SparseConvTensor) -> Any:
        return model(first_rows(x, len(x.features), x.batch_size))

    other = first_rows(example, max(len(example.features) - 1, 1), example.batch_size)
    other = example if traced.unmet_by(other, other.batch_size) else other
    other = other.replace_feature(other.features.flip(0))
    with without_counting(state):
        expected = run(example)
        if not state.has_moved_on():
            return expected
    with without_counting(state):
        of_other = run(other)
        if not alike(run(example), expected):
            raise RemembersError
        after_two_calls = ModelState(model)
        for _ in range(_MOST_CALLS):
            if not alike(run(other), of_other):
                raise RemembersError
            if not after_two_calls.has_moved_on():
                break
    return expected


def _leaves(result: Any) -> list[Any]:
    """torch does not look inside a subclass of dict."""
    found = pytree.tree_leaves(result)
    return [
        leaf for each in found for leaf in (_leaves([*each.values()]) if isinstance(each, dict) else [each])
    ]


def alike(found: Any, expected: Any) -> bool:
    """Whether two results have the same shapes and plain values, and floats that are not far apart."""
    leaves = _leaves(found), _leaves(expected)
    if len(leaves[0]) != len(leaves[1]):
        return False
    for ours, theirs in zip(*leaves, strict=True):
        if not (isinstance(ours, Tensor) and isinstance(theirs, Tensor)):
            if repr(ours) != repr(theirs):
                return False
        elif ours.shape != theirs.shape:
            return False
        elif theirs.is_floating_point():
            ours, theirs = (each.double().nan_to_num(0, 0, 0) for each in (ours, theirs))
            if (ours - theirs).norm() > 0.1 * theirs.norm():
                return False
    return True
