KERNELS = [("ops/triu_indices/kernels.cu", f"list_pairs<{name}>", "") for name in ("int", "i64")]
