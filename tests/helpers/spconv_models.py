"""Two ordinary spconv models, which know nothing of voxtool, and spconv's rulebooks along a chain."""

from collections.abc import Iterator, Sequence
from typing import Any

import spconv.pytorch as spconv
import torch
from spconv.core import ConvAlgo
from spconv.pytorch import ops
from torch import nn

from voxtool.networks.chain import Step


def _block(layer: Any, inputs: int, outputs: int, kernel: Any, key: str, **options: Any) -> Any:
    convolution = layer(inputs, outputs, kernel, bias=False, indice_key=key, **options)
    return spconv.SparseSequential(convolution, nn.BatchNorm1d(outputs), nn.ReLU())


def second(widths: Sequence[int] = (4, 16, 32, 64, 64, 128), algo: Any = None) -> Any:
    """SECOND's backbone: the layers of the `second-kitti` preset."""
    blocks = [_block(spconv.SubMConv3d, inputs, widths[1], 3, "subm1", algo=algo) for inputs in widths[:2]]
    for stage, padding in ((2, 1), (3, 1), (4, (0, 1, 1))):
        inputs, width = widths[stage - 1 : stage + 1]
        options = {"stride": 2, "padding": padding, "algo": algo}
        blocks.append(_block(spconv.SparseConv3d, inputs, width, 3, f"spconv{stage}", **options))
        blocks += [_block(spconv.SubMConv3d, width, width, 3, f"subm{stage}", algo=algo) for _ in range(2)]
    last = _block(spconv.SparseConv3d, *widths[4:], (3, 1, 1), "spconv_down2", stride=(2, 1, 1), algo=algo)
    return spconv.SparseSequential(*blocks, last)


class UNet(nn.Module):
    """SpUNet's shape: a 5x5x5 stem, 2x2x2 steps down, their inverses up, and skip connections."""

    def __init__(self, widths: Sequence[int] = (4, 32, 32, 64, 128, 256), algo: Any = None) -> None:
        super().__init__()
        self.stem = _block(spconv.SubMConv3d, *widths[:2], 5, "stem", padding=1)
        self.down, self.up, self.join = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for stage in range(1, len(widths) - 1):
            fine, coarse = widths[stage : stage + 2]
            step = _block(spconv.SparseConv3d, fine, coarse, 2, f"spconv{stage}", stride=2, algo=algo)
            work = _block(spconv.SubMConv3d, coarse, coarse, 3, f"subm{stage}", algo=algo)
            self.down.append(spconv.SparseSequential(step, work))
            self.up.append(_block(spconv.SparseInverseConv3d, coarse, fine, 2, f"spconv{stage}", algo=algo))
            self.join.append(_block(spconv.SubMConv3d, 2 * fine, fine, 3, f"subm{stage - 1}", algo=algo))

    def forward(self, x: Any) -> Any:
        x, skips = self.stem(x), []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for up, join in zip(self.up[::-1], self.join[::-1], strict=True):
            x = up(x)
            x = join(x.replace_feature(torch.cat([x.features, skips.pop().features], 1)))
        return x


def by_coordinate(tensor: Any) -> tuple[Any, Any]:
    """A sparse tensor's coordinates and features, in sorted order."""
    keys = tensor.indices[:, 0].long()
    for axis, size in enumerate(tensor.spatial_shape, 1):
        keys = keys * size + tensor.indices[:, axis]
    order = keys.argsort()
    return tensor.indices[order], tensor.features[order]


def native_chain(steps: Sequence[Step], indices: Any, batch: int, shape: Sequence[int]) -> Iterator[Any]:
    """spconv's `(out_indices, pair, pair_num)` for each step of a chain without branches or inverses."""
    shape = list(shape)
    for step in steps:
        geometry, subm = step.geometry, step.mode == "submanifold"
        settings = [
            list(part) for part in (geometry.kernel, geometry.stride, geometry.padding, geometry.dilation)
        ]
        result = ops.get_indice_pairs(
            indices, batch, shape, ConvAlgo.Native, *settings, [0] * len(shape), subm
        )
        yield result
        indices, shape = result[0], shape if subm else ops.get_conv_output_size(shape, *settings)
