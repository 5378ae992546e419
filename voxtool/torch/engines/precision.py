"""torch's float types, as the kernels name them. This needs no GPU."""

import torch

PRECISIONS = {getattr(torch, name): name for name in ("float16", "bfloat16", "float32", "float64")}


def precision_of(dtype: torch.dtype) -> str:
    """The key of `plans.TYPES` to multiply in. TF32 follows torch's switch for matrix products."""
    if dtype is not torch.float32:
        return PRECISIONS[dtype]
    # This is `torch.backends.cuda.matmul.fp32_precision`, which takes several times as long to read.
    return "tf32" if torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32" else "float32"
