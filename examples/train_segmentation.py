"""Trains a small U-Net to label floors, walls and balls in generated scenes.

    python examples/train_segmentation.py                     # on a GPU if there is one
    python examples/train_segmentation.py --graphed           # the same run, with each pass as a CUDA graph
    python examples/train_segmentation.py --library spconv    # the same run on spconv's GPU build

The last line is a digest of the trained weights. With voxtool, every run on one machine gives the same.

`--save DIR` goes on to write the model, a new scan, and the classes that torch gives that scan's points.
These commands then give the same classes with no torch, and the last two with no Python:

    voxtool infer DIR/scan.bin --width 3 --model DIR/model.h5
    voxtool compile DIR/model.h5 -o DIR/c --arch 90 --points 10000 --capacity 10000
    cmake -S DIR/c -B DIR/build && cmake --build DIR/build
    DIR/build/model_example DIR/scan.bin DIR/output

That writes each voxel's class to `output0.bin`, as int64, and each point's voxel to `output2.bin`, as int32.
"""

import argparse
import hashlib
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
from torch import nn

import voxtool

SIDE, FRAMES, CLASSES = 48, 2, 3


def distinct(rows):
    """The sorted distinct rows of numbers below `SIDE`, and each row's place among them."""
    powers = SIDE ** torch.arange(rows.shape[1]).flip(0)
    keys, place_of = (rows * powers).sum(1).unique(return_inverse=True)
    return (keys[:, None] // powers % SIDE).int(), place_of


def scene(generator):
    """The cells `[N, 3]` and labels `[N]` of a floor, two walls and three balls."""

    def uniform(low, high, *shape):
        return low + (high - low) * torch.rand(shape, generator=generator)

    floor, walls = uniform(0, SIDE, 2500, 3), uniform(0, SIDE, 2, 1200, 3)
    floor[:, 0] = uniform(0, 20)
    walls[0, :, 1], walls[1, :, 2] = uniform(0, SIDE, 2)
    directions = nn.functional.normalize(torch.randn(3, 500, 3, generator=generator), dim=2)
    balls = uniform(8, SIDE - 8, 3, 1, 3) + uniform(3, 7, 3, 1, 1) * directions
    parts = [distinct(part.reshape(-1, 3).int().clamp(0, SIDE - 1))[0] for part in (floor, walls, balls)]
    return torch.cat(parts), torch.cat([torch.full((len(part),), label) for label, part in enumerate(parts)])


def batch(generator):
    """Indices `[N, 4]` and labels `[N]` of some scenes. Where shapes meet, the later one has the cell."""
    cells, labels = zip(*(scene(generator) for _ in range(FRAMES)), strict=True)
    rows = torch.cat([nn.functional.pad(each, (1, 0), value=frame) for frame, each in enumerate(cells)])
    indices, cell_of = distinct(rows)
    return indices, torch.zeros(len(indices), dtype=torch.long).scatter_reduce(
        0, cell_of, torch.cat(labels), "amax"
    )


class UNet(nn.Module):
    def __init__(self, spconv):
        super().__init__()

        def unit(layer, inputs, outputs, *settings, key):
            conv = layer(inputs, outputs, *settings, bias=False, indice_key=key)
            return spconv.SparseSequential(conv, nn.BatchNorm1d(outputs), nn.ReLU())

        self.stem = unit(spconv.SubMConv3d, 1, 16, 3, key="fine")
        self.coarse = spconv.SparseSequential(
            unit(spconv.SparseConv3d, 16, 32, 2, 2, key="down"),
            unit(spconv.SubMConv3d, 32, 32, 3, key="coarse"),
            unit(spconv.SubMConv3d, 32, 32, 3, key="coarse"),
            unit(spconv.SparseInverseConv3d, 32, 16, 2, key="down"),
        )
        self.join = unit(spconv.SubMConv3d, 32, 16, 3, key="fine")
        self.head = nn.Linear(16, CLASSES)

    def forward(self, x):
        x = self.stem(x)
        x = x.replace_feature(torch.cat([x.features, self.coarse(x).features], 1))
        return self.head(self.join(x).features)


def train(model, spconv, scenes, device, steps, graphed=False):
    """Gives each step's loss and accuracy."""
    optimizer, run = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), model
    for step in range(steps):
        indices, labels = (tensor.to(device) for tensor in batch(scenes))
        features = torch.ones(len(indices), 1, device=device)  # So only the shapes tell the classes apart.
        x = spconv.SparseConvTensor(features, indices, [SIDE] * 3, FRAMES)
        if graphed and step == 0:
            run = spconv.graphed(model, x)
        logits = run(x)
        loss = nn.functional.cross_entropy(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.detach(), (logits.argmax(1) == labels).float().mean()


def save(model, folder, cells, device):
    """Points are x, y, z, and cells z, y, x. Whatever `classify` does is saved, its argmax included."""
    options = {"voxel_size": 1, "range": (0, 0, 0, SIDE, SIDE, SIDE)}
    points = (cells.flip(1) + 0.5).numpy()
    voxels = voxtool.voxelize(points, **options)
    example = voxtool.torch.tensor(voxels, device=device)

    def classify(x):
        return model(x.replace_feature(torch.ones_like(x.features[:, :1]))).argmax(1)

    folder.mkdir(parents=True, exist_ok=True)
    voxtool.torch.save_model(classify, example, folder / "model.h5", **options)
    points.tofile(folder / "scan.bin")
    np.save(folder / "classes.npy", voxels.to_points(classify(example).cpu().numpy()))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--library", choices=["voxtool", "spconv"], default="voxtool")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--graphed", action="store_true", help="train through voxtool.torch.graphed")
    parser.add_argument("--save", type=Path, metavar="DIR", help="where to save the trained model")
    args = parser.parse_args()
    if (args.save or args.graphed) and args.library != "voxtool":
        parser.error("--save and --graphed need --library voxtool")
    spconv = import_module("voxtool.torch" if args.library == "voxtool" else "spconv.pytorch")

    torch.manual_seed(0)
    model, scenes = UNet(spconv).to(args.device), torch.Generator().manual_seed(0)
    for step, (loss, accuracy) in enumerate(
        train(model, spconv, scenes, args.device, args.steps, args.graphed), 1
    ):
        if step == 1 or step % 10 == 0:
            print(f"step {step:3}  loss {loss.item():.4f}  accuracy {accuracy.item():.1%}")
    if args.save:
        save(model.eval(), args.save, scene(scenes)[0], args.device)
    weights = b"".join(tensor.cpu().numpy().tobytes() for tensor in model.state_dict().values())
    print("weights", hashlib.sha256(weights).hexdigest()[:16])


if __name__ == "__main__":
    main()
