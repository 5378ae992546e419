KERNELS = [
    *(("store/cuda/deflate.cu", name, "") for name in ("plan_segments", "write_segments")),
    *(("store/cuda/checksums.cu", name, "") for name in ("sum_spans", "finish_checksums")),
]
