"""The layers under `torch.fx`, whose proxies stand for sparse tensors and have no rows to look at."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from torch import Tensor, nn
from torch.fx import Proxy

from voxtool.core.errors import OptionError

Forward = TypeVar("Forward", bound=Callable[..., Any])
_MAY_BE_TRACED = (Proxy, list, tuple)


def fx_leaf(forward: Forward) -> Forward:
    """Makes a module's `forward` one node of a graph, whether or not the tracer takes it for a leaf."""

    @wraps(forward)
    def wrapper(self: nn.Module, input: Any, *args: Any, **keywords: Any) -> Any:
        if not (
            args or keywords or isinstance(input, _MAY_BE_TRACED)
        ):  # The usual call, as quickly as can be.
            return forward(self, input)
        first = input[0] if isinstance(input, (list, tuple)) and input else input
        if not isinstance(first, Proxy):
            return forward(self, input, *args, **keywords)
        tracer: Any = first.tracer
        if tracer.root is self:
            raise OptionError(
                f"torch.fx cannot trace a {type(self).__name__} by itself, since it is one node.",
                "Put it in a SparseSequential.",
            )
        if type(self).forward is wrapper and not (self._forward_hooks or self._forward_pre_hooks):
            return tracer.create_proxy("call_module", tracer.path_of_module(self), (input, *args), keywords)
        # The hooks or the subclass's own `forward` are being traced, and must not run a second time.
        return call_node(first, wrapper, self, input, *args, **keywords)

    return cast(Forward, wrapper)


def call_node(proxy: Proxy, function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """A node that calls `function`, in the graph of `proxy`."""
    return proxy.tracer.create_proxy("call_function", function, args, keywords)


def trace_plain(module: nn.Module, x: Proxy, layer_type: type) -> Any:
    """Trace a module that `SparseSequential` gives only the features.

    A tracer that itself names layers of `layer_type` as leaves was written for spconv, whose graph joins a
    convolution directly to its BatchNorm. Passes that fuse the two need that, though it runs only once fused.
    """
    tracer: Any = x.tracer
    layers = (each for each in tracer.root.named_modules() if isinstance(each[1], layer_type))
    if any(tracer.is_leaf_module(layer, name) for name, layer in layers):
        return module(x)
    return call_node(x, with_features, x, module(call_node(x, features_of, x)))


def features_of(x: Any) -> Any:
    """The features of a sparse tensor, or any other value itself. A proxy may stand for either."""
    return x.features if hasattr(x, "replace_feature") else x


def with_features(x: Any, features: Tensor) -> Any:
    """The reverse of `features_of`."""
    return x.replace_feature(features) if hasattr(x, "replace_feature") else features
