from voxtool.backends.cuda.numbers import C_TYPES

NAMES = ["column_maxima", *(f"narrow<{name}>" for name in C_TYPES[1:9])]
KERNELS = [("backends/cuda/rows/rows.cu", name, "") for name in NAMES]
KERNELS += [("backends/cuda/occupancy/occupancy.cu", "open_call", "")]
KERNELS += [
    ("backends/cuda/joining/joining.cu", f"{name}<{kind}>", "")
    for name in ("add_to_rows", "copy_runs")
    for kind in ("int", "i64")
]
