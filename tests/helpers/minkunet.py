"""A MinkUNet for any module with MinkowskiEngine's interface, and the same layers for spconv's."""

from functools import partial
from importlib import import_module

import torch
from torch import nn

MINKUNET_34C = (32, 64, 128, 256, 256, 128, 96, 96), (2, 3, 4, 6, 2, 2, 2, 2)
SMALL = (8, 16, 16, 8), (1, 1, 1, 1)
"""Each stage's width and its number of residual blocks. The first half go down, and the rest up."""


class _UNet(nn.Module):
    def __init__(self, channels, classes, stages):
        super().__init__()
        (widths, depths), half = stages, len(stages[0]) // 2
        self.stem, skips = self.normed(channels, widths[0], 5, "same", 0), [widths[0], *widths[:half]]
        self.resample, self.blocks, width = nn.ModuleList(), nn.ModuleList(), widths[0]
        for stage, (planes, depth) in enumerate(zip(widths, depths, strict=True)):
            if stage < half:
                level = stage + 1
                self.resample.append(self.normed(width, width, 2, "down", level))
            else:
                level = 2 * half - 1 - stage
                self.resample.append(self.normed(width, planes, 2, "up", level + 1))
                width = planes + skips[level]
            self.blocks.append(
                nn.ModuleList(self.block(planes if n else width, planes, level) for n in range(depth))
            )
            width = planes
        self.final = self.head(width, classes)

    def forward(self, x):
        x, skips = self.stem(x), []
        for stage, (resample, blocks) in enumerate(zip(self.resample, self.blocks, strict=True)):
            if 2 * stage < len(self.blocks):
                skips.append(x)
                x = resample(x)
            else:
                x = self.joined(resample(x), skips.pop())
            for block in blocks:
                x = block(x)
        return self.final(x)


def minkunet(ME, channels=4, classes=5, stages=SMALL, dims=3):
    conv = partial(ME.MinkowskiConvolution, dimension=dims)
    basic_block = import_module(f"{ME.__name__}.modules.resnet_block").BasicBlock

    class MinkUNet(_UNet):
        def normed(self, inputs, outputs, kernel, way, level):
            kind = ME.MinkowskiConvolutionTranspose if way == "up" else ME.MinkowskiConvolution
            layer = kind(inputs, outputs, kernel, 1 if way == "same" else 2, dimension=dims)
            return nn.Sequential(layer, ME.MinkowskiBatchNorm(outputs), ME.MinkowskiReLU(inplace=True))

        def block(self, inputs, outputs, level):
            shortcut = nn.Sequential(conv(inputs, outputs, 1), ME.MinkowskiBatchNorm(outputs))
            return basic_block(
                inputs, outputs, downsample=None if inputs == outputs else shortcut, dimension=dims
            )

        def head(self, inputs, outputs):
            return conv(inputs, outputs, 1, bias=True)

        def joined(self, x, skip):
            return ME.cat(x, skip)

    return MinkUNet(channels, classes, stages)


def spconv_twin(sp, model, channels=4, classes=5, stages=SMALL):
    """The same layers with the same weights, as Pointcept writes them. The strides must divide its grid."""

    class Block(nn.Module):
        def __init__(self, inputs, outputs, key):
            super().__init__()
            self.conv1 = sp.SubMConv3d(inputs, outputs, 3, bias=False, indice_key=key)
            self.norm1 = nn.BatchNorm1d(outputs)
            self.conv2 = sp.SubMConv3d(outputs, outputs, 3, bias=False, indice_key=key)
            self.norm2 = nn.BatchNorm1d(outputs)
            self.relu = nn.ReLU(inplace=True)
            shortcut = sp.SparseSequential(
                sp.SubMConv3d(inputs, outputs, 1, bias=False), nn.BatchNorm1d(outputs)
            )
            self.downsample = None if inputs == outputs else shortcut

        def forward(self, x):
            y = self.conv1(x)
            y = self.conv2(y.replace_feature(self.relu(self.norm1(y.features))))
            total = self.norm2(y.features)
            total += (x if self.downsample is None else self.downsample(x)).features
            return y.replace_feature(self.relu(total))

    class Twin(_UNet):
        def normed(self, inputs, outputs, kernel, way, level):
            kinds = {
                "same": sp.SubMConv3d,
                "down": partial(sp.SparseConv3d, stride=2),
                "up": sp.SparseInverseConv3d,
            }
            layer = kinds[way](inputs, outputs, kernel, bias=False, indice_key=f"stride{level}")
            return sp.SparseSequential(layer, nn.BatchNorm1d(outputs), nn.ReLU(inplace=True))

        def block(self, inputs, outputs, level):
            return Block(inputs, outputs, f"level{level}")

        def head(self, inputs, outputs):
            return sp.SubMConv3d(inputs, outputs, 1)

        def joined(self, x, skip):
            return x.replace_feature(torch.cat([x.features, skip.features], 1))

    twin = Twin(channels, classes, stages)
    for ours, theirs in zip(twin.state_dict().values(), model.state_dict().values(), strict=True):
        if theirs.dim() == 3:  # A 1x1 layer of spconv's reads its memory as [Cin, Cout].
            theirs = theirs.view(*ours.shape[1:4], *theirs.shape[1:]).permute(4, 2, 1, 0, 3)
        ours.copy_(theirs.reshape(ours.shape))
    return twin
