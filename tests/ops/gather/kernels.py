from voxtool.backends.cuda.numbers import C_TYPES
from voxtool.ops.gather.cuda import PIECES

KERNELS = [
    ("ops/gather/kernels.cu", f"gather<{piece}, {index}>", "")
    for piece in PIECES.values()
    for index in C_TYPES[1:9]
]
