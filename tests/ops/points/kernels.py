from voxtool.ops.rulebook.cuda.walk import lookup_defines

HALF, DOUBLE = "#define Element Half\n#define SPAN 8", "#define Element double\n#define SPAN 1"
KERNELS = [
    ("ops/points/corners.cu", "find_corners<float>", lookup_defines(3)),
    ("ops/points/corners.cu", "find_corners<double>", lookup_defines(1)),
    *(
        ("ops/points/gather.cu", name, HALF)
        for name in ("gather_rows<1>", "gather_rows<4>", "share_gradient<true>", "share_gradient<false>")
    ),
    *(("ops/points/scatter.cu", name, HALF) for name in ("link_keys", "scatter_rows<MEAN>")),
    ("ops/points/scatter.cu", "scatter_rows<MAXIMUM>", DOUBLE),
]
