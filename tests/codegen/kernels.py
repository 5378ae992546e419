KERNELS = [("codegen/intake.cu", "take_points", "")]
