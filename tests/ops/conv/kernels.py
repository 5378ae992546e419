from voxtool.backends.cuda.numbers import C_TYPES
from voxtool.ops.conv import tiles
from voxtool.ops.conv.cuda.plans import FOLDER, SORT, helper_spec, tile_spec

OLDEST = tiles.Card(0, 75, 64 << 10, 40)
KERNELS = [
    *(helper_spec(OLDEST, "bfloat16", name)[:3] for name in ("pack", "pad", "add_shares")),
    *(tile_spec(OLDEST, "float16", tiles.forward_tiles(OLDEST, "float16", n, n)[0])[:3] for n in (4, 64)),
    tile_spec(OLDEST, "float16", tiles.gradient_tile(OLDEST, "float16", 32, 32))[:3],
    SORT[:3],
    *((f"{FOLDER}/tabulate.cu", name, "") for name in ("tabulate", "check_table", "check_opposite")),
    *(("backends/cuda/numbers/numbers.cu", f"convert<{name}>", "") for name in C_TYPES),
]
