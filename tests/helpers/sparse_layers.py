"""spconv's layers by their definition, in float64 and torch's own autograd, and small models to run."""

import numpy as np
import torch
from torch import nn

import voxtool.torch as sp
from tests.helpers.oracle import brute_force_rulebook, random_voxels

SHAPE = (9, 10, 11)
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def voxels(seed=0, count=200, shape=SHAPE, repeats=0, batch=2):
    """Shuffled int32 rows. `repeats` more rows fall on cells that are taken, some of them several times."""
    rng = np.random.default_rng(seed)
    rows = random_voxels(rng, count, batch, shape)
    extra = rows[rng.integers(0, repeats, repeats)] if repeats else rows[:0]
    return torch.from_numpy(rng.permutation(np.concatenate([rows, extra])))


def sparse(indices, channels, device="cpu", dtype=torch.float32, shape=SHAPE, library=sp, seed=1, batch=2):
    features = torch.randn(len(indices), channels, generator=torch.Generator().manual_seed(seed))
    features = features.to(device, dtype).requires_grad_()
    return library.SparseConvTensor(features, indices.to(device, copy=True), shape, batch)


def assert_close(found, expected, tolerance):
    """The relative error in the 2-norm is within `tolerance`, which may be a type of `TOLERANCE`."""
    found, expected = found.detach().cpu().double(), expected.detach().cpu().double()
    assert found.shape == expected.shape
    assert expected.norm() > 0
    assert (found - expected).norm() <= TOLERANCE.get(tolerance, tolerance) * expected.norm()


def gradients(output, inputs):
    """Of a fixed random projection of `output`."""
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(2)).bfloat16()
    return torch.autograd.grad(output, inputs, weights.to(output))


class Definition:
    """A layer's `(offset, input row, output row)` triples. A cell's first row stands for it."""

    def __init__(self, indices, shape, layer):
        rows = [tuple(row) for row in indices.tolist()]
        first = {cell: row for row, cell in reversed(list(enumerate(rows)))}
        cells = list(first)
        settings = {"kernel": layer.kernel_size, "dilation": layer.dilation, "subm": layer.subm}
        if not layer.subm:
            settings |= {"stride": layer.stride, "padding": layer.padding, "transposed": layer.transposed}
        book = brute_force_rulebook(np.array(cells), shape, **settings)
        offsets = np.repeat(np.arange(len(book.counter)), book.counter)
        pairs = list(zip(offsets.tolist(), *book.rulebook.tolist(), strict=True))
        members = {cell: [row for row, other in enumerate(rows) if other == cell] for cell in cells}
        self.indices, self.shape = torch.from_numpy(book.out_indices), list(book.out_shape)
        if layer.subm:
            self.indices = indices
            self.triples = [
                (k, row if i == o else first[cells[i]], row) for k, i, o in pairs for row in members[cells[o]]
            ]
        else:
            self.triples = [(k, first[cells[i]], o) for k, i, o in pairs]
            self.inverse_triples = [(k, o, row) for k, i, o in pairs for row in members[cells[i]]]


def convolve(triples, rows, features, weight, bias=None):
    offset, source, target = torch.tensor(triples).T
    products = torch.einsum("pi,opi->po", features[source], weight.flatten(1, -2)[:, offset])
    output = products.new_zeros(rows, len(weight)).index_add(0, target, products)
    return output if bias is None else output + bias


def exact(*tensors):
    """float64 leaves on the CPU."""
    return [tensor.detach().cpu().double().requires_grad_() for tensor in tensors]


def unit(conv, activation=nn.ReLU, library=sp):
    return library.SparseSequential(conv, nn.BatchNorm1d(conv.out_channels), activation())


def unet(library=sp, activation=nn.ReLU, width=8):
    """4 channels to 3, with real projects' habits: residual blocks, shared keys, 1x1 layers and a skip."""

    class Residual(library.SparseModule):
        def __init__(self, channels, key):
            super().__init__()
            self.conv = library.SubMConv3d(channels, channels, 3, padding=1, bias=False, indice_key=key)
            self.norm, self.activation = nn.BatchNorm1d(channels), activation()

        def forward(self, x):
            y = self.conv(x)
            return y.replace_feature(self.activation(self.norm(y.features) + x.features))

    class UNet(nn.Module):
        def __init__(self):
            super().__init__()

            def step(layer, *arguments, **options):
                return unit(layer(*arguments, bias=False, **options), activation, library)

            self.stem = step(library.SubMConv3d, 4, width, 3, indice_key="fine")
            down = step(library.SparseConv3d, width, width, 3, 2, 1, indice_key="down")
            self.down = library.SparseSequential(down, Residual(width, "coarse"))
            self.up = step(library.SparseInverseConv3d, width, width, 3, "down")
            self.join = library.SparseSequential(
                step(library.SubMConv3d, 2 * width, width, 1), Residual(width, "fine")
            )
            self.head = library.SubMConv3d(width, 3, 1, padding=1)

        def forward(self, x):
            skip = self.stem(x)
            x = self.up(self.down(skip))
            return self.head(self.join(x.replace_feature(torch.cat([x.features, skip.features], 1))))

    torch.manual_seed(0)
    return UNet()


def step(model, x):
    """The output's features, and the gradients of the input's and of every parameter that wants one."""
    features = model(x).features
    return [features, *gradients(features, [x.features, *(p for p in model.parameters() if p.requires_grad)])]


def assert_all_close(found, expected, tolerance):
    for ours, wanted in zip(found, expected, strict=True):
        assert_close(ours, wanted, tolerance)


def assert_all_equal(found, expected):
    for ours, wanted in zip(found, expected, strict=True):
        assert torch.equal(ours, wanted)
