"""Keeping `torch.compile` out of voxtool's functions, without importing torch."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def _may_trace(torch: Any) -> bool:
    """Whether Dynamo is tracing, or would trace the next call. Hiding a call from it takes microseconds."""
    try:
        return torch.compiler.is_dynamo_compiling() or bool(
            torch._C._dynamo.eval_frame.get_eval_frame_callback()
        )
    except AttributeError:  # An old torch cannot say.
        return True


def untraced(function: Function) -> Function:
    """`function`, which compiled code calls as it is. Tracing would take its NumPy calls for torch's."""
    hidden: list[Any] = []

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if "torch._dynamo" not in sys.modules or not _may_trace(sys.modules["torch"]):
            return function(*arguments, **keywords)
        if not hidden:
            hidden.append(sys.modules["torch"].compiler.disable(function))
        return hidden[0](*arguments, **keywords)

    return cast(Function, call)
