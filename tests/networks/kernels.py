from voxtool.core.geometry import Geometry
from voxtool.ops.rulebook.cuda.fixed import layer_specs

KERNELS = [("networks/together.cu", name, "") for name in ("join_frames", "find_starts", "cut_frames")]
KERNELS += [
    ("networks/training/ordering.cu", name, "#define Element Half")
    for name in ("write_keys", "arrange_rows", "extend_table", "read_sums", "sum_repeats", "estimate_pairs")
]
KERNELS += [each[:3] for each in layer_specs(Geometry.create(3, 3, stride=2), True, changing_grid=True)]
