"""`python -m benchmarks.spconv_inference SCANS WEIGHTS OUT DEVICE`: a plain script that classifies scans."""

import sys
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch

from tests.helpers import backbones

VOXEL_SIZE, CLASSES, WORKERS, BATCH = 0.02, 20, 16, 8


def segmenter(library: Any) -> Any:
    return torch.nn.Sequential(backbones.spunet(library), library.SubMConv3d(96, CLASSES, 1))


def load(paths: list[Path]) -> tuple[Any, ...]:
    """A batch's indices, mean features and points' voxels, and each scan's name and sizes."""
    indices, features, inverses, scans = [], [], [], []
    for number, path in enumerate(paths):
        points = np.load(path)
        cells = np.floor(points[:, :3] / np.float32(VOXEL_SIZE)).astype(np.int64)
        cells -= cells.min(0)
        shape = cells.max(0) + 1
        keys, inverse, counts = np.unique(
            np.ravel_multi_index(cells.T, shape), return_inverse=True, return_counts=True
        )
        indices.append(np.stack([np.full(len(keys), number), *np.unravel_index(keys, shape)], 1, dtype="i4"))
        features.append(np.stack([np.bincount(inverse, each) / counts for each in points.T], 1, dtype="f2"))
        inverses.append(inverse.astype(np.int32))
        scans.append((path.stem, len(keys), len(points)))
    return *(torch.from_numpy(np.concatenate(each)) for each in (indices, features, inverses)), scans


@torch.no_grad()
def main(folder: str, weights: str, out: str, device: str) -> None:
    on_gpu, paths = device != "cpu", sorted(Path(folder).iterdir())
    loader = iter(
        torch.utils.data.DataLoader(
            paths, BATCH, num_workers=WORKERS * on_gpu, collate_fn=load, pin_memory=on_gpu
        )
    )
    import spconv.pytorch as spconv

    dtype, model = torch.float16 if on_gpu else torch.float32, segmenter(spconv)
    if not on_gpu:
        torch.set_num_threads(1)  # spconv's CPU build gives wrong rows with more.
    model.load_state_dict(torch.load(weights))
    model.to(device, dtype).eval()
    Path(out).mkdir()
    for indices, features, inverses, scans in loader:
        rows, values = indices.to(device, non_blocking=True), features.to(device, dtype, non_blocking=True)
        x = spconv.SparseConvTensor(values, rows, (rows[:, 1:].amax(0) + 96).tolist(), len(scans))
        labels = model(x).features.argmax(1).int().cpu()
        indices[:, 0] = 0
        names, voxels, points = zip(*scans, strict=True)
        for name, *arrays in zip(
            names, indices.split(voxels), labels.split(voxels), inverses.split(points), strict=True
        ):
            with h5py.File(Path(out, f"{name}.infer.h5"), "w") as file:
                file["coords"], file["labels"], file["inverse"] = (each.numpy() for each in arrays)


if __name__ == "__main__":
    main(*sys.argv[1:])
