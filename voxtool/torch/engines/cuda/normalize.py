"""A BatchNorm module on CUDA tensors, and a bias's gradient, which shares its kernels."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from voxtool.backends.cuda import runtime
from voxtool.ops.batch_norm import STATISTICS
from voxtool.ops.batch_norm.cuda import batch_norm_plan, spec
from voxtool.ops.conv.tiles import CHUNK
from voxtool.torch.engines.cuda.stream import TYPES, TorchStream
from voxtool.torch.engines.precision import PRECISIONS

_fold = cache(lambda card: runtime.loaded(spec("fold", "float32")))


def normalize(
    stream: TorchStream, y: Tensor, gamma: Tensor, beta: Tensor, norm: nn.BatchNorm1d, relu: bool
) -> tuple[Tensor, Tensor]:
    """A BatchNorm in training, on two rows or more: the result, and statistics for its gradients."""
    rows, channels = y.shape
    buffers: dict[str, Any] = norm._buffers
    z, batches = torch.empty_like(y), buffers.get("num_batches_tracked")
    statistics = torch.empty(STATISTICS * channels, dtype=torch.float32, device=stream.device)
    if batches is not None and (batches.dtype, batches.device) != (torch.int64, stream.device):
        batches.add_(1)
        batches = None
    plan = batch_norm_plan(stream.card, PRECISIONS[y.dtype], channels, True, "relu" if relu else "copy")
    sums, _sums = stream.reused_scratch("sums", plan.sums_bytes)
    plan.forward(
        stream.handle,
        rows,
        sums=sums,
        inputs=stream.address(y),
        outputs=z.data_ptr(),
        statistics=statistics.data_ptr(),
        gamma=stream.address(gamma),
        beta=stream.address(beta),
        running_mean=stream.address(buffers["running_mean"]),
        running_var=stream.address(buffers["running_var"]),
        batches=0 if batches is None else stream.address(batches),
        parameter_type=TYPES[gamma.dtype],
        momentum=norm.momentum,
        epsilon=norm.eps,
    )
    return z, statistics


def normalize_gradients(
    stream: TorchStream, y: Tensor, dz: Tensor, gamma: Tensor, statistics: Tensor, relu: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Of `y`, gamma and beta."""
    (rows, channels), gradient = y.shape, stream.address(dz)
    dy, dgamma, dbeta = torch.empty_like(y), torch.empty_like(gamma), torch.empty_like(gamma)
    aligned, activation = gradient % CHUNK == 0, "relu" if relu else "copy"
    plan = batch_norm_plan(stream.card, PRECISIONS[y.dtype], channels, aligned, activation)
    sums, _sums = stream.reused_scratch("sums", plan.sums_bytes)
    plan.backward(
        stream.handle,
        rows,
        sums=sums,
        inputs=stream.address(y),
        gradient=gradient,
        outputs=dy.data_ptr(),
        statistics=statistics.data_ptr(),
        gamma=dgamma.data_ptr(),
        beta=dbeta.data_ptr(),
        parameter_type=TYPES[gamma.dtype],
    )
    return dy, dgamma, dbeta


def evaluate(stream: TorchStream, x: Tensor, norm: nn.BatchNorm1d) -> Tensor:
    """A BatchNorm in evaluation, on contiguous rows that have values. torch's takes several launches."""
    parameters: dict[str, Any] = norm._parameters
    buffers: dict[str, Any] = norm._buffers
    (rows, channels), inputs, gamma, y = x.shape, stream.address(x), parameters["weight"], torch.empty_like(x)
    batch_norm_plan(stream.card, PRECISIONS[x.dtype], channels, inputs % CHUNK == 0).evaluate(
        stream.handle,
        rows,
        inputs=inputs,
        outputs=y.data_ptr(),
        gamma=stream.address(gamma),
        beta=stream.address(parameters["bias"]),
        running_mean=stream.address(buffers["running_mean"]),
        running_var=stream.address(buffers["running_var"]),
        parameter_type=TYPES[gamma.dtype],
        epsilon=norm.eps,
    )
    return y


def bias_gradient(stream: TorchStream, dy: Tensor) -> Tensor:
    """See `Engine.bias_gradient`. torch's sum is slow on narrow rows."""
    (rows, channels), dtype = dy.shape, torch.promote_types(dy.dtype, torch.float32)
    if not rows:
        return dy.new_zeros(channels, dtype=dtype)
    inputs, totals = stream.address(dy), dy.new_empty(channels, dtype=dtype)
    plan = batch_norm_plan(stream.card, PRECISIONS[dy.dtype], channels, inputs % CHUNK == 0)
    sums, _sums = stream.reused_scratch("sums", plan.sums_bytes)
    plan.totals(
        stream.handle, rows, sums=sums, inputs=inputs, beta=totals.data_ptr(), parameter_type=TYPES[dtype]
    )
    return totals


def fold(stream: TorchStream, norm: nn.BatchNorm1d, bias: tuple[int, int], folded: int) -> None:
    """Write float32 `[2, channels]`: the scale and bias that replace `bias` and a BatchNorm in evaluation."""
    parameters: dict[str, Any] = norm._parameters
    buffers: dict[str, Any] = norm._buffers
    kernel, gamma = _fold(stream.card), parameters["weight"]
    channels = gamma.shape[0]
    arguments = kernel.pack(
        gamma=stream.address(gamma),
        beta=stream.address(parameters["bias"]),
        running_mean=stream.address(buffers["running_mean"]),
        running_var=stream.address(buffers["running_var"]),
        bias=bias[0],
        folded=folded,
        parameter_type=TYPES[gamma.dtype],
        bias_type=bias[1],
        epsilon=norm.eps,
        channels=channels,
    )
    kernel.for_each(channels, stream.handle, arguments)
