from voxtool.ops.batch_norm.cuda import spec

PASSES = [f"{step}<{back}>" for step in ("sum_rows", "write_rows") for back in ("false", "true")]
SPECS = [
    *(spec(name, "float16", 8, "relu", True) for name in PASSES),
    *(spec(name, "float32") for name in ("finish_sums<false>", "finish_sums<true>", "store_totals", "fold")),
    *(spec(name, "float16", 8) for name in ("total_rows", "evaluate_rows")),
    spec("write_rows<true>", "bfloat16", 1, "gelu"),
    spec("sum_rows<true>", "float64", 2, "mish"),
]
KERNELS = [each[:3] for each in SPECS]
