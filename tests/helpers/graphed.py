"""A graphed model beside a copy that runs eagerly."""

from copy import deepcopy
from math import prod

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

import voxtool.torch as sp
from tests.helpers import sparse_layers as layers
from voxtool.torch.engines import engine_for
from voxtool.torch.engines.cpu import CpuEngine


def frame(device, seed=0, count=200, channels=4, dtype=torch.float32, shape=layers.SHAPE, batch=2, repeats=0):
    """Shuffled rows on exactly `count` cells. Some cells get several of the further `repeats` rows."""
    rng = np.random.default_rng(seed)
    keys = rng.choice(batch * prod(shape), count, replace=False)
    keys = rng.permutation([*keys, *keys[rng.integers(0, repeats or 1, repeats)]]).astype(int)
    indices = torch.from_numpy(np.stack(np.unravel_index(keys, (batch, *shape)), 1)).int()
    return layers.sparse(indices, channels, device, dtype, shape, seed=seed, batch=batch)


class Around(nn.Module):
    """`function(self, x)`, with some modules as attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def loss_of(result):
    """A fixed random projection of every output that has a gradient."""
    outputs = [each for each in pytree.tree_leaves(result) if getattr(each, "requires_grad", False)]
    generator = torch.Generator().manual_seed(2)
    return sum((each * torch.randn(each.shape, generator=generator).to(each)).sum() for each in outputs)


def assert_near(found, expected, tolerance):
    """Tensors agree to `tolerance` of their largest number, and anything else exactly."""
    (found, structure), (expected, wanted_structure) = map(pytree.tree_flatten, (found, expected))
    assert structure == wanted_structure
    for ours, wanted in zip(found, expected, strict=True):
        if not isinstance(wanted, torch.Tensor):
            assert ours == wanted
            continue
        scale = wanted.abs().max().item() if wanted.is_floating_point() and wanted.numel() else 0
        torch.testing.assert_close(ours, wanted, rtol=0, atol=tolerance * scale)
        assert ours.requires_grad == wanted.requires_grad


class Twins:
    def __init__(self, model, example, tolerance=1e-4, **options):
        torch.manual_seed(1)
        for module in model.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                for tensor in (module.weight, module.bias, module.running_mean, module.running_var):
                    if tensor is not None:
                        tensor.data.uniform_(0.2, 1)
        self.model = model.to(example.features.device)
        self.eager, self.tolerance = deepcopy(self.model), tolerance
        self.fast = sp.graphed(self.model, example, **options)
        self.has_graphs = not isinstance(engine_for(example.features), CpuEngine)

    def __iter__(self):
        return iter((self.fast, self.eager))

    def check(self, *frames, ungraphed=0, work=None):
        """Both give the same results, gradients and buffers after `work(model, *frames)`."""
        before, found = self.fast.ungraphed_calls, []
        for model in self:
            model.zero_grad()
            for x in frames:
                x.features.grad = None
            result = (work or step)(model, *frames)
            gradients = [each.grad for each in (*model.parameters(), *(x.features for x in frames))]
            found.append((result, gradients, list(model.buffers())))
        assert_near(*found, self.tolerance)
        if self.has_graphs:
            assert self.fast.ungraphed_calls - before == ungraphed

    def poison(self):
        """Fill every buffer of rows with NaN."""
        for variant in self.fast._variants.values():
            for block in variant._passes._plan._memory if self.has_graphs else ():
                block.fill_(0xFF)


def step(model, x):
    result = model(x)
    if torch.is_grad_enabled():
        loss_of(result).backward()
    return result
