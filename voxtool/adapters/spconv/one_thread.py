"""spconv's CPU kernels on one thread. With more, its threads share two pointers and add up the wrong rows."""

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

import torch
from spconv.pytorch import functional, ops

from voxtool.adapters.spconv.patching import Patch


def _on_one_thread(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def wrapper(*args: Any, **keywords: Any) -> Any:
        first = next(each for each in (*args, *keywords.values()) if torch.is_tensor(each))
        if not first.is_cpu or (threads := torch.get_num_threads()) == 1:
            return function(*args, **keywords)
        torch.set_num_threads(1)
        try:
            return function(*args, **keywords)
        finally:
            torch.set_num_threads(threads)

    return wrapper


def _with_one_thread_backward(base: Any) -> Any:
    """An autograd function whose backward pass takes one thread, even after the patches are gone."""
    return type(base.__name__, (base,), {"backward": staticmethod(_on_one_thread(base.backward))})


_FUNCTIONS = {
    "indice_conv": _with_one_thread_backward(functional.SparseConvFunction),
    "indice_inverse_conv": _with_one_thread_backward(functional.SparseInverseConvFunction),
    "indice_subm_conv": _with_one_thread_backward(functional.SubMConvFunction),
    "indice_maxpool": _with_one_thread_backward(functional.SparseMaxPoolFunction),
}


def one_thread_patches() -> Iterator[Patch]:
    """The functions to replace."""
    for name in ("indice_conv", "indice_conv_backward", "indice_maxpool", "indice_maxpool_backward"):
        yield ops, name, _on_one_thread(getattr(ops, name))
    for name, function in _FUNCTIONS.items():
        yield functional, name, function.apply
