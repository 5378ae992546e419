KERNELS = [("store/planes.cu", name, "") for name in ("split_and_sum", "finish_checksums")]
