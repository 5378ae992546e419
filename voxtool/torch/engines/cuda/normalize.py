"""Launches normalize.cu."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.compiler import KernelSpec
from voxtool.backends.cuda.runtime import blocks_for
from voxtool.ops.conv.tiles import CHUNK, ELEMENTS, Card
from voxtool.torch.engines.cuda.stream import TYPES, TorchStream
from voxtool.torch.engines.precision import PRECISIONS

SOURCE = "torch/engines/cuda/normalize.cu"
FOLD = KernelSpec(SOURCE, "fold", "#define Element float\n#define SPAN 1")
_THREADS, _AHEAD, _BLOCKS_PER_MULTIPROCESSOR = 256, 4, 4
_STATISTICS = 6


def specs(dtype: torch.dtype, width: int) -> list[KernelSpec]:
    """The forward pass's three kernels, then the backward pass's."""
    defines = f"#define Element {ELEMENTS[PRECISIONS[dtype]]}\n#define SPAN {width}"
    steps = ("sum_rows", "finish_sums", "write_rows")
    return [KernelSpec(SOURCE, f"{step}<{back}>", defines) for back in ("false", "true") for step in steps]


class _Plan:
    def __init__(self, card: Card, dtype: torch.dtype, channels: int, aligned: bool) -> None:
        width = CHUNK // dtype.itemsize
        width = width if aligned and channels % width == 0 else 1
        kernels, columns = runtime.kernels(specs(dtype, width)), channels // width
        self.forward, self.backward = kernels[:3], kernels[3:]
        self._channels, self._sections = channels, blocks_for(columns, _THREADS)
        self._rows_per_block = _AHEAD * max(_THREADS // columns, 1)
        self._most_parts = blocks_for(_BLOCKS_PER_MULTIPROCESSOR * card.multiprocessors, self._sections)
        unused = dict.fromkeys(
            ("gradient", "running_mean", "running_var", "batches", "momentum", "epsilon"), 0
        )
        self._pack = kernels[0].arguments.given(channels=channels, **unused)

    def run(self, stream: TorchStream, kernels: list[runtime.Kernel], rows: int, **fields: object) -> None:
        parts, on = min(blocks_for(rows, self._rows_per_block), self._most_parts), stream.handle
        sums, _held = stream.reused_scratch("sums", 16 * self._channels * self._most_parts)
        arguments = self._pack(rows=rows, parts=parts, sums=sums, **fields)
        kernels[0].launch(parts * self._sections, _THREADS, on, arguments)
        kernels[1].launch(blocks_for(32 * self._channels, _THREADS), _THREADS, on, arguments)
        kernels[2].launch(parts * self._sections, _THREADS, on, arguments)


_plan = cache(_Plan)
_fold = cache(lambda card: runtime.kernels([FOLD])[0])


def normalize(
    stream: TorchStream, y: Tensor, gamma: Tensor, beta: Tensor, norm: nn.BatchNorm1d, relu: bool
) -> tuple[Tensor, Tensor]:
    """A BatchNorm in training, on two rows or more: the result, and statistics for its gradients."""
    rows, channels = y.shape
    buffers: dict[str, Any] = norm._buffers
    z, batches = torch.empty_like(y), buffers.get("num_batches_tracked")
    statistics = torch.empty(_STATISTICS * channels, dtype=torch.float32, device=stream.device)
    if batches is not None and (batches.dtype, batches.device) != (torch.int64, stream.device):
        batches.add_(1)
        batches = None
    plan = _plan(stream.card, y.dtype, channels, True)
    plan.run(
        stream,
        plan.forward,
        rows,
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
        relu=relu,
    )
    return z, statistics


def normalize_gradients(
    stream: TorchStream, y: Tensor, dz: Tensor, gamma: Tensor, statistics: Tensor, relu: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Of `y`, gamma and beta."""
    (rows, channels), gradient = y.shape, stream.address(dz)
    dy, dgamma, dbeta = torch.empty_like(y), torch.empty_like(gamma), torch.empty_like(gamma)
    plan = _plan(stream.card, y.dtype, channels, gradient % CHUNK == 0)
    plan.run(
        stream,
        plan.backward,
        rows,
        inputs=stream.address(y),
        gradient=gradient,
        outputs=dy.data_ptr(),
        statistics=statistics.data_ptr(),
        gamma=dgamma.data_ptr(),
        beta=dbeta.data_ptr(),
        parameter_type=TYPES[gamma.dtype],
        relu=relu,
    )
    return dy, dgamma, dbeta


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
    kernel.launch(blocks_for(channels, _THREADS), _THREADS, stream.handle, arguments)
