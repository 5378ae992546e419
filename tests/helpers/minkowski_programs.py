"""Small programs for MinkowskiEngine's interface. Each gives its cells, its features and their gradients.

tests/torch/minkowski/answers.npz has what the CPU build of MinkowskiEngine 0.5.4 answers, with rows sorted
by cell.
"""

import importlib
import zlib

import numpy as np
import torch
from torch import nn


def noise(name, shape):
    return torch.from_numpy(
        np.random.RandomState(zlib.crc32(name.encode())).standard_normal(tuple(shape)).astype("f4")
    )


def seeded(model, x):
    """Weights that depend only on their names and shapes, as a checkpoint's do."""
    for name, weight in model.named_parameters():
        weight.data = noise(name, weight.shape) / max(weight[..., 0].numel() / 4, 1) ** 0.5
    return model.to(x.device)


def cells(name, rows=150, side=10, dims=3):
    random = np.random.RandomState(zlib.crc32(name.encode()))
    found = np.unique(
        np.c_[random.randint(0, 2, rows), random.randint(-side // 2, side // 2, (rows, dims))], axis=0
    )
    return torch.from_numpy(
        np.concatenate([random.permutation(found[found[:, 0] == b]) for b in (0, 1)])
    ).int()


def answer(ME, name, device):
    coords = cells(name)
    features = noise(name, (len(coords), 4)).requires_grad_()
    y = PROGRAMS[name](ME, ME.SparseTensor(features, coordinates=coords, device=device))
    found = {}
    if not torch.is_tensor(y):
        order = np.lexsort(y.C.cpu().numpy().T[::-1])
        found, y = {"cells": y.C[order], "stride": torch.tensor(y.tensor_stride)}, y.F[order]
    (y.cpu() * noise("gradient", y.shape)).sum().backward()
    return {
        f"{name}/{key}": value.detach().cpu().numpy()
        for key, value in {**found, "features": y, "gradient": features.grad}.items()
    }


def chain(*layers, dimension=3):
    """Layers as (name, channels, options)."""

    def program(ME, x):
        made = [
            getattr(ME, f"Minkowski{name}")(
                *channels, **options, **({"dimension": dimension} if options else {})
            )
            for name, channels, options in layers
        ]
        return seeded(nn.Sequential(*made), x)(x)

    return program


def conv(kernel, stride=1, kind="Convolution", channels=(4, 4), **options):
    return kind, channels, {"kernel_size": kernel, "stride": stride, **options}


def pool(kind, kernel, stride):
    return conv(kernel, stride, kind, ())


def cross(ME, x):
    kernel = ME.KernelGenerator(kernel_size=3, region_type=ME.RegionType.HYPER_CROSS, dimension=3)
    return seeded(ME.MinkowskiConvolution(4, 5, kernel_generator=kernel, dimension=3), x)(x)


def skip_connection(ME, x):
    return ME.cat(chain(conv(2, 2), conv(3), conv(2, 2, "ConvolutionTranspose"))(ME, x), x)


def union_then_pruning(ME, x):
    total = chain(conv(3, 2), conv(2, 2, "GenerativeConvolutionTranspose"))(ME, x) + x
    return ME.MinkowskiPruning()(total, total.C.sum(1) % 3 > 0)


def onto_given_cells(ME, x):
    return seeded(ME.MinkowskiConvolution(4, 3, kernel_size=3, dimension=3), x)(x, cells("targets"))


def interpolation(ME, x):
    places = cells("places").float()
    places[:, 1:] += noise("shift", (len(places), 3)) / 2
    return chain(conv(2, 2))(ME, x).features_at_coordinates(places.to(x.device))


def squeeze_and_excite(ME, x):
    return ME.MinkowskiBroadcastMultiplication()(x, ME.MinkowskiSigmoid()(ME.MinkowskiGlobalAvgPooling()(x)))


def field(ME, x):
    points = ME.TensorField(x.F, coordinates=x.C * torch.tensor([1, 0.4, 0.4, 0.4]).to(x.device))
    return chain(conv(3))(ME, points.sparse()).slice(points).F


def residual_block(ME, x):
    return seeded(
        importlib.import_module(f"{ME.__name__}.modules.resnet_block").BasicBlock(4, 4, dimension=3), x
    )(x)


PROGRAMS = {
    "kernel 3": chain(conv(3, bias=True)),
    "kernel 1": chain(conv(1, channels=(4, 6))),
    "kernel 4": chain(conv(4)),
    "kernel 3 x 1 x 2": chain(conv([3, 1, 2])),
    "kernel 3, stride 2": chain(conv(3, 2)),
    "kernel 1, stride 2": chain(conv(1, 2)),
    "dilated at stride 2": chain(conv(2, 2), conv(3, dilation=2)),
    "every cell reached": chain(conv(3, 2, expand_coordinates=True)),
    "transposed 3": chain(conv(3, 2), conv(3, 2, "ConvolutionTranspose")),
    "generative 3": chain(conv(2, 2), conv(3, 2, "GenerativeConvolutionTranspose")),
    "channelwise": chain(conv(3, kind="ChannelwiseConvolution", channels=(4,))),
    "maximum": chain(pool("MaxPooling", 3, 2)),
    "average and back": chain(pool("AvgPooling", 2, 2), pool("PoolingTranspose", 2, 2)),
    "sum": chain(pool("SumPooling", 3, 1)),
    "global maximum": chain(("GlobalMaxPooling", (), {})),
    "norms": chain(
        ("BatchNorm", (4,), {}), ("ELU", (), {}), ("Linear", (4, 3), {}), ("InstanceNorm", (3,), {})
    ),
    **{
        each.__name__: each
        for each in (
            cross,
            skip_connection,
            union_then_pruning,
            onto_given_cells,
            interpolation,
            squeeze_and_excite,
            field,
            residual_block,
        )
    },
}
