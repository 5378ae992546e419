FORWARD = ("pool_sum", "pool_mean", "pool_maximum")
BACKWARD = ("count_reads", "mean_gradient", "maximum_gradient", "find_winners", "winners_gradient")
KERNELS = [
    ("ops/pool/kernels.cu", name, "#define Element Half\n#define SPAN 8") for name in FORWARD + BACKWARD
]
