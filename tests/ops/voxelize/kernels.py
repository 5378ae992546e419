from voxtool.backends.cuda.numbers import C_TYPES

NAMES = [
    "arrival_keys",
    "early_keys",
    *(f"finite_bounds<{name}>" for name in C_TYPES[1:]),
    *(f"point_keys<{name}, {real}>" for name in C_TYPES[1:] for real in ("float", "double")),
]
KERNELS = [("ops/voxelize/kernels.cu", name, "") for name in NAMES]
