"""The layers of `voxtool.torch` beside spconv's. Every call gets new rows, so any rulebook is included."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

import torch

import voxtool.torch
from benchmarks.peers import retune_spconv, run_natively
from benchmarks.sweep.cases import WAYMO, Case, Work, points, same, surface, tensor
from tests.helpers.scenes import Scene
from voxtool.backends.device import Device

Make = Callable[[Any], Callable[[Any], Any]]
"""From either library to a function of one of its sparse tensors."""
_TOLERANCE = 5e-3


def _agrees(ours: Any, theirs: Any) -> bool:
    from tests.helpers.spconv_models import by_coordinate

    if torch.is_tensor(ours):
        return same(ours, theirs, _TOLERANCE)
    (rows, features), (their_rows, their_features) = by_coordinate(ours), by_coordinate(theirs)
    return same(rows, their_rows) and same(features, their_features, _TOLERANCE)


def layer(
    make: Make,
    scene: Callable[[], Scene],
    channels: int,
    dtype: str,
    gradients: bool,
    device: Device,
    cpu_peer: bool = True,
    agrees: Callable[[Any, Any], bool] = _agrees,
) -> Work:
    """spconv's CPU build has no backward pass and no float16. Without `cpu_peer`, it lacks the layer too."""
    cells, batch, shape = scene()
    kind, gradients = (
        getattr(torch, dtype if device.gpu is not None else "float32"),
        gradients and device.gpu is not None,
    )
    coords = tensor(cells, device)
    features = torch.randn(len(cells), channels, dtype=kind, device=device.name, requires_grad=gradients)

    def side(library: Any) -> Callable[[], Any]:
        torch.manual_seed(0)  # One seed gives both libraries the same weights.
        model, leaves = make(library), [features]
        if isinstance(model, torch.nn.Module):
            leaves += model.to(device.name, kind).train(gradients).requires_grad_(gradients).parameters()
            if device.gpu is None:
                run_natively(library, model)

        def call() -> Any:
            output = model(library.SparseConvTensor(features, coords, shape, batch))
            if gradients:
                values = getattr(output, "features", output)
                torch.autograd.grad(values, leaves, values.detach())
            return output

        return call

    peers = {"spconv": side(import_module("spconv.pytorch"))} if cpu_peer or device.gpu is not None else {}
    return Work(side(voxtool.torch), peers, agrees)


def sparse_add(scene: Callable[[], Scene], channels: int, device: Device) -> Work:
    """Two tensors, each with three quarters of the scene's cells."""
    cells, batch, shape = scene()
    parts = [tensor(part, device) for part in (cells[: 3 * len(cells) // 4], cells[len(cells) // 4 :])]
    parts = [(torch.randn(len(part), channels, device=device.name), part, shape, batch) for part in parts]

    def side(library: Any, name: str) -> Callable[[], Any]:
        add = getattr(library.functional, name)
        return lambda: add(*(library.SparseConvTensor(*part) for part in parts))

    spconv = import_module("spconv.pytorch")
    peers = {"spconv": side(spconv, "sparse_add")}
    if device.gpu is not None:
        peers["spconv's hash"] = side(spconv, "sparse_add_hash_based")
    return Work(side(voxtool.torch, "sparse_add"), peers, _agrees)


def point_to_voxel(scan: Callable[[], Any], grid: Any, max_voxels: int, device: Device) -> Work:
    """spconv's GPU keeps other points on every run, so the answer is compared with its CPU's."""
    from spconv.pytorch.utils import PointToVoxel

    settings, cloud = (*map(list, grid), 4, max_voxels, 5), tensor(scan(), device)
    ours, peer = (kind(*settings, cloud.device) for kind in (voxtool.torch.PointToVoxel, PointToVoxel))

    def agrees(found: Any, _: Any) -> bool:
        return all(map(same, found, PointToVoxel(*settings)(cloud.cpu())))

    return Work(lambda: ours(cloud), {"spconv": lambda: peer(cloud)}, agrees)


def _there_and_back(sp: Any) -> Any:
    down = sp.SparseConv3d(32, 32, 2, 2, bias=False, indice_key="down")
    return sp.SparseSequential(down, sp.SparseInverseConv3d(32, 32, 2, "down", bias=False))


def _block(sp: Any) -> Any:
    return sp.SparseSequential(
        sp.SubMConv3d(32, 32, 3, bias=False), torch.nn.BatchNorm1d(32), torch.nn.ReLU()
    )


def _tuned(*arguments: Any) -> Work:
    retune_spconv()
    return layer(*arguments)


def _frozen(rows: int, device: Device) -> Work:
    cells, batch, shape = surface(rows)
    dtype = torch.float32 if device.gpu is None else torch.float16
    features = torch.randn(len(cells), 32, dtype=dtype, device=device.name)
    x = voxtool.torch.SparseConvTensor(features, tensor(cells, device), shape, batch)
    frozen = voxtool.torch.freeze(_block(voxtool.torch).to(device.name, dtype).eval(), x)
    return Work(lambda: frozen(x))


def _graphed(rows: int, device: Device) -> Work:
    cells, batch, shape = surface(rows)
    features = torch.randn(len(cells), 32, device=device.name)
    x = voxtool.torch.SparseConvTensor(features, tensor(cells, device), shape, batch)
    with torch.autocast(features.device.type, enabled=device.gpu is not None):
        fast = voxtool.torch.graphed(_block(voxtool.torch).to(device.name), x)
    parameters = list(fast.parameters())
    return Work(lambda: torch.autograd.grad(y := fast(x).features, parameters, y.detach()))


def _first_channels_agree(ours: Any, theirs: Any) -> bool:
    """spconv's global average is of channel 0 alone."""
    return bool(torch.allclose(ours[:, 0], theirs, atol=1e-3))


_CONVOLUTIONS: dict[str, Make] = {
    "SubMConv3d": lambda sp: sp.SubMConv3d(32, 32, 3, bias=False),
    "SubMConv3d, BatchNorm, ReLU": _block,
    "SparseConv3d": lambda sp: sp.SparseConv3d(32, 32, 3, 2, 1, bias=False),
    "SparseConvTranspose3d": lambda sp: sp.SparseConvTranspose3d(32, 32, 2, 2, bias=False),
    "SparseConv3d and its inverse": _there_and_back,
}
_OTHERS: dict[str, Make] = {
    "a 1x1 layer": lambda sp: sp.SubMConv3d(32, 32, 1),
    "SparseMaxPool3d": lambda sp: sp.SparseMaxPool3d(3, 2, 1),
    "AddTable": lambda sp: lambda x: sp.AddTable()([x, x]),
    "JoinTable": lambda sp: lambda x: sp.JoinTable()([x, x]),
}


def _pillars(rows: int) -> Scene:
    """A tenth of the cells of two flat grids, as before a detector's dense layers."""
    side = round((2.5 * rows) ** 0.5) + 1
    keys = torch.randperm(4 * side * side, generator=torch.Generator().manual_seed(0))[:rows]
    return torch.stack(torch.unravel_index(keys, (2, 2, side, side)), 1).int().numpy(), 2, (2, side, side)


def cases(rows: int) -> Iterator[Case]:
    """On a GPU, in float16 and with gradients. On the CPU, the forward pass in float32."""
    scene = partial(surface, rows)
    given = scene, 32, "float16", True
    works = {
        **{name: partial(_tuned, make, *given) for name, make in _CONVOLUTIONS.items()},
        **{name: partial(layer, make, *given) for name, make in _OTHERS.items()},
        "SparseAvgPool3d": partial(layer, lambda sp: sp.SparseAvgPool3d(2, 2), *given, cpu_peer=False),
        "SparseGlobalMaxPool": partial(layer, lambda sp: sp.SparseGlobalMaxPool(), *given, cpu_peer=False),
        "SparseGlobalAvgPool": partial(
            layer, lambda sp: sp.SparseGlobalAvgPool(), *given, cpu_peer=False, agrees=_first_channels_agree
        ),
        "dense()": partial(layer, lambda sp: sp.ToDense(), partial(_pillars, rows), *given[1:]),
        "sparse_add": partial(sparse_add, scene, 32),
        "PointToVoxel": partial(point_to_voxel, partial(points, rows), WAYMO, rows),
        "freeze": partial(_frozen, rows),
        "graphed, with gradients": partial(_graphed, rows),
    }
    return (Case(name, f"{rows:,}", work) for name, work in works.items())
