from voxtool.backends.cuda.numbers import C_TYPES

KERNELS = [
    ("backends/cuda/groups/groups.cu", "group_rows", ""),
    ("backends/cuda/groups/cells.cu", "list_cells", ""),
    *(("backends/cuda/groups/reduce.cu", f"reduce_groups<{name}>", "") for name in C_TYPES),
    *(("ops/coalesce/kernels.cu", f"row_keys<{name}>", "") for name in C_TYPES[1:9]),
]
