KERNELS = [("networks/together.cu", name, "") for name in ("join_frames", "find_starts", "cut_frames")]
KERNELS += [
    ("networks/training/ordering.cu", name, "#define Element Half")
    for name in ("write_keys", "arrange_rows", "extend_table", "read_sums", "sum_repeats", "estimate_pairs")
]
