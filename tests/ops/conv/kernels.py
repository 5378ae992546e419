from voxtool.backends.cuda.numbers import C_TYPES

KERNELS = [
    *(("ops/conv/kernels.cu", f"conv<{name}>", "") for name in ("float", "double")),
    *(("backends/cuda/numbers.cu", f"convert<{name}>", "") for name in C_TYPES),
]
