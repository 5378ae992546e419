NAMES = ["scan_counts", *(f"{step}<{size}>" for step in ("pack", "expand") for size in (1, 2, 4, 8, 16))]
KERNELS = [("ops/nonzero/kernels.cu", name, "") for name in NAMES]
