"""`MinkowskiFunctional`: torch's functions, on the features of a `SparseTensor` or a `TensorField`."""

from collections.abc import Callable
from typing import Any

from torch import nn

from voxtool.minkowski.rows import Rows, check_tensor

_ON_ROWS = """
    alpha_dropout batch_norm celu dropout elu gelu glu gumbel_softmax hardshrink hardsigmoid hardswish
    hardtanh leaky_relu linear log_softmax logsigmoid mish normalize prelu relu relu6 rrelu selu sigmoid
    silu softmax softmin softplus softshrink softsign tanh tanhshrink threshold
"""
_LOSSES = """
    binary_cross_entropy binary_cross_entropy_with_logits cross_entropy hinge_embedding_loss kl_div l1_loss
    mse_loss multi_margin_loss multilabel_margin_loss multilabel_soft_margin_loss nll_loss poisson_nll_loss
    smooth_l1_loss soft_margin_loss
"""


def _on_features(name: str, is_loss: bool) -> Callable[..., Any]:
    function = getattr(nn.functional, name)

    def call(input: Rows, *args: Any, **kwargs: Any) -> Any:
        check_tensor(input, Rows, name)
        result = function(input.F, *args, **kwargs)
        return result if is_loss else input.with_features(result)

    call.__name__ = call.__qualname__ = name
    call.__doc__ = f"`torch.nn.functional.{name}` of the features."
    return call


_FUNCTIONS = {
    name: _on_features(name, names is _LOSSES) for names in (_ON_ROWS, _LOSSES) for name in names.split()
}
globals().update(_FUNCTIONS)
__all__ = list(_FUNCTIONS)
