NAMES = [
    *(f"pack<{size}>" for size in (1, 2, 4, 8, 16)),
    "scan_counts",
    *(f"expand<{rank}>" for rank in range(1, 10)),
]
KERNELS = [("ops/nonzero/kernels.cu", name, "") for name in NAMES]
