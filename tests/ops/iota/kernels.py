KERNELS = [("ops/iota/kernels.cu", f"iota<u{bits}>", "") for bits in (8, 16, 32, 64)]
