KERNELS = [("networks/together.cu", name, "") for name in ("join_frames", "find_starts", "cut_frames")]
