from voxtool.backends.cuda.numbers import C_TYPES
from voxtool.ops.conv import tiles
from voxtool.ops.conv.cuda.plans import FOLDER, SORT, helper_spec, tile_spec

OLDEST, HOPPER = tiles.Card(0, 75, 64 << 10, 40), tiles.Card(0, 90, 227 << 10, 132)
KERNELS = [
    *(helper_spec(OLDEST, "bfloat16", name)[:3] for name in ("pack", "pad", "add_shares")),
    *(tile_spec(OLDEST, "float16", tiles.forward_tiles(OLDEST, "float16", n, n)[0])[:3] for n in (4, 64)),
    tile_spec(OLDEST, "float16", tiles.gradient_tile(OLDEST, "float16", 32, 32))[:3],
    # These name their own target.
    *(
        tile_spec(HOPPER, each, [*tiles.forward_tiles(HOPPER, each, 96, 96).values()][-1])
        for each in ("float16", "float32")
    ),
    tile_spec(HOPPER, "bfloat16", tiles.forward_tiles(HOPPER, "bfloat16", 32, 64)[0]),
    tile_spec(HOPPER, "float32", tiles.gradient_tile(HOPPER, "float32", 64, 64)),
    SORT[:3],
    *((f"{FOLDER}/tabulate.cu", name, "") for name in ("tabulate", "check_table", "check_opposite")),
    *(("backends/cuda/numbers/numbers.cu", f"convert<{name}>", "") for name in C_TYPES),
]
