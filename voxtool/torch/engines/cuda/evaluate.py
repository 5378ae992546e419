"""Launches evaluate.cu. torch's BatchNorm takes several launches, and eager models are bound by the host."""

from functools import cache

import torch
from torch import Tensor

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.numbers import piece_spec, span_of
from voxtool.torch.engines.cuda.stream import TYPES, TorchStream
from voxtool.torch.engines.precision import PRECISIONS

SOURCE = "torch/engines/cuda/evaluate.cu"
_THREADS, _PIECES_PER_BLOCK, _MOST_BLOCKS = 256, 2048, 1024


@cache
def _kernel(gpu: int, dtype: torch.dtype, channels: int, misalignment: int) -> tuple[runtime.Kernel, int]:
    """The kernel, and the pieces of a row."""
    span = span_of(PRECISIONS[dtype], channels, misalignment)
    return runtime.loaded(piece_spec(SOURCE, "evaluate", PRECISIONS[dtype], span)), channels // span


def evaluate(
    stream: TorchStream,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    mean: Tensor,
    variance: Tensor,
    epsilon: float,
) -> Tensor:
    """For contiguous rows that have values, and contiguous vectors of one type. None of them is float64."""
    (rows, channels), address, y = x.shape, stream.address, torch.empty_like(x)
    kernel, pieces = _kernel(stream.gpu, x.dtype, channels, (inputs := address(x)) % 16)
    blocks = min(rows * pieces // _PIECES_PER_BLOCK, _MOST_BLOCKS) + pieces // _THREADS + 1
    job = kernel.pack(
        inputs=inputs,
        outputs=y.data_ptr(),
        gamma=address(gamma),
        beta=address(beta),
        running_mean=address(mean),
        running_var=address(variance),
        total=rows * pieces,
        stride=blocks * _THREADS // pieces * pieces,
        epsilon=epsilon,
        pieces=pieces,
        parameter_type=TYPES[gamma.dtype],
    )
    kernel.launch(blocks, _THREADS, stream.handle, job)
    return y
