from voxtool.backends.cuda.numbers import C_TYPES

NAMES = [
    "arrival_keys",
    "early_keys",
    *(f"finite_bounds<{name}>" for name in C_TYPES[1:]),
    *(f"point_keys<{name}, {real}>" for name in C_TYPES[1:] for real in ("float", "double")),
]
KERNELS = [("ops/voxelize/kernels.cu", name, "") for name in NAMES]
KERNELS += [("ops/voxelize/cylinder.cu", f"cylindrical<{name}>", "") for name in ("float", "double", "Half")]
KERNELS += [("backends/cuda/groups/majority.cu", f"majority<{name}>", "") for name in C_TYPES]
KERNELS += [("backends/cuda/groups/padding.cu", f"pad_groups<{name}>", "") for name in ("u8", "uint4")]
KERNELS += [("ops/voxelize/first_seen/kernels.cu", "list_first_seen", "")]
