from voxtool.ops.conv.cuda.grouped import Split, layer_specs
from voxtool.ops.conv.cuda.grouped.rules import FOLDER
from voxtool.ops.conv.tiles import Card

OLDEST = Card(0, 75, 64 << 10, 40)
LAYERS = [("bfloat16", 27, Split(128, 1, 1), True), ("float16", 27, Split(16, 3, 3), False)]
KERNELS = [*{spec[:3]: 0 for layer in LAYERS for spec in layer_specs(OLDEST, *layer) if FOLDER in spec.path}]
