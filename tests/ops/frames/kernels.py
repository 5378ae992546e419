SUMS = ("TOTAL", "MEAN", "MAXIMUM", "PRODUCTS", "TIES", "MOMENTS", "SLOPES")
SPREADS = ("ADD", "SUM_GRADIENT", "MEAN_GRADIENT", "MAX_GRADIENT", "NORMALIZE", "NORMALIZE_GRADIENT")
HALF, DOUBLE = "#define Element Half\n#define SPAN 8", "#define Element double\n#define SPAN 1"
KERNELS = [
    ("ops/frames/sort.cu", "sort_by_frame", ""),
    *(("ops/frames/sums.cu", f"sum_parts<{name}>", HALF) for name in SUMS),
    *(("ops/frames/sums.cu", f"join_parts<{name}>", DOUBLE) for name in ("MAXIMUM", "MOMENTS")),
    *(("ops/frames/spread.cu", f"spread<{name}>", HALF) for name in SPREADS),
]
