"""One convolution, with its rulebook already built, beside spconv and spconv-triton.

On a GPU the figures are the GPU's busy time from torch's profiler, the packing of voxtool's weights included.
On the CPU they are wall times on one thread.
"""

import argparse
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from statistics import geometric_mean
from typing import Any
from unittest import mock

import numpy as np
import torch

import voxtool
from benchmarks.harness import Table, copy_bandwidth, median_ms, medians_in_turn
from benchmarks.peers import gpu_ms, retune_spconv
from tests.helpers import scenes
from voxtool.backends.device import Device

PEERS = {"spconv": "spconv", "triton": "spconv_triton"}
TRITON_TILES = {
    "_gather_gemm_kernel": [
        (128, 16, 16, 4),
        (128, 32, 32, 4),
        (128, 64, 64, 3),
        (64, 64, 64, 4),
        (128, 128, 32, 3),
        (128, 128, 64, 4),
        (128, 256, 64, 3),
    ],
    "_dweight_masked_kernel": [
        (128, 16, 16, 4),
        (64, 32, 32, 5),
        (128, 32, 32, 4),
        (64, 64, 64, 3),
        (64, 128, 128, 3),
    ],
}
"""Three sizes and the stages: a spread of spconv-triton's own tiles, for each width of layer."""
SUBMANIFOLD = {"kernel": 3, "subm": True}
DOWN = {"kernel": 3, "stride": 2, "padding": 1}
HALVE = {"kernel": 2, "stride": 2}


@dataclass(frozen=True)
class Layer:
    scene: str
    """`lidar-8/2` is eight frames at CenterPoint's second resolution."""
    channels: tuple[int, int]
    targets: tuple[float, float] = (1, 1)
    """In times spconv: forward, and with both gradients."""
    name: str = ""
    geometry: dict[str, Any] = field(default_factory=lambda: SUBMANIFOLD)
    precision: str = "float16"
    inverse: bool = False
    shuffled: bool = False


MAIN = [
    Layer(scene, (channels, channels), targets)
    for scene, channels, targets in [
        ("lidar-1/1", 16, (2, 4)),
        ("lidar-1/2", 32, (1.7, 3)),
        ("lidar-1/3", 64, (1.2, 1.6)),
        ("lidar-1/4", 128, (1.3, 1.3)),
        ("lidar-8/1", 16, (2, 6)),
        ("lidar-8/2", 32, (1.7, 3.2)),
        ("lidar-8/3", 64, (1.3, 2.2)),
        ("lidar-8/4", 128, (1.6, 1.9)),
        ("shell-512", 32, (1.9, 4)),
        ("shell-512", 64, (1.4, 3.7)),
        ("shell-512", 96, (1.3, 2)),
        ("shell-512", 128, (1.9, 3.2)),
        ("shell-128", 256, (1.4, 1.8)),
    ]
]
OTHERS = [
    Layer("lidar-8/2", (32, 64), name="3x3x3, stride 2", geometry=DOWN),
    Layer("shell-512", (32, 32), name="2x2x2, stride 2", geometry=HALVE),
    Layer("shell-512", (96, 96), name="its inverse", geometry=HALVE, inverse=True),
    Layer("shell-256", (6, 32), name="5x5x5", geometry={"kernel": 5, "subm": True}),
    Layer("lidar-8/1", (5, 16), name="first layer"),
    Layer("lidar-8/4", (128, 3), name="head"),
    Layer("shell-256", (192, 128), name="unequal"),
    Layer("lidar-8/2", (32, 32), name="shuffled", shuffled=True),
    Layer("shell-512", (96, 96), name="shuffled", shuffled=True),
    Layer("lidar-8/3", (64, 64), name="bfloat16", precision="bfloat16"),
    Layer("lidar-8/3", (64, 64), name="TF32", precision="tf32"),
    Layer("lidar-8/3", (64, 64), name="float32", precision="float32"),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--channels", type=int, nargs="+", help="conv: only layers with these input channels")


@cache
def scene_named(name: str) -> scenes.Scene:
    kind, _, level = name.partition("/")
    if int(level or 1) == 1:
        family, size = kind.split("-")
        return getattr(scenes, family)(int(size))
    coords, batch, shape = scene_named(f"{kind}/{int(level) - 1}")
    padding = (0, 1, 1) if level == "4" else 1
    book = voxtool.rulebook(coords, shape, batch_size=batch, **DOWN | {"padding": padding})
    return book.out_indices, batch, book.out_shape


def warm_ms(work: Callable[[], Any]) -> float:
    """The mean time for which `work` keeps the GPU busy, once it has compiled and tuned."""
    for _ in range(2):
        work()
    torch.cuda.synchronize()
    return gpu_ms(work, 10)


@cache
def matrix_rate(precision: str) -> float:
    """The operations per second of a large dense product."""
    square = torch.randn(4096, 4096, device="cuda").to(_dtype(precision))
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    return 2 * 4096**3 / warm_ms(lambda: square @ square) * 1e3


def _dtype(precision: str) -> torch.dtype:
    return getattr(torch, "float32" if precision == "tf32" else precision)


@contextmanager
def building_once(package: str, tf32: bool) -> Iterator[None]:
    """The peer builds its first rulebook, and gets that one again ever after."""
    ops, built = import_module(f"{package}.pytorch.ops"), []

    def once(build: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            if not built:
                built.append(build(*arguments, **options))
            return built[0]

        return call

    with ExitStack() as stack:
        for name in ("get_indice_pairs", "get_indice_pairs_implicit_gemm"):
            stack.enter_context(mock.patch.object(ops, name, once(getattr(ops, name))))
        stack.enter_context(mock.patch(f"{package}.constants.SPCONV_ALLOW_TF32", tf32))
        yield


def retune_triton() -> None:
    """As `retune_spconv`. spconv-triton tries only `TRITON_TILES`, as all of them compile for too long."""
    import triton.testing
    from spconv_triton.pytorch._impl import gemm

    for name, tiles in TRITON_TILES.items():
        kernel = getattr(gemm, name)
        kernel.configs = [
            each
            for each in kernel.configs
            if (*list(each.kwargs.values())[:3], each.num_stages) in tiles
            and each.kwargs.get("GROUP_SIZE_M", 8) == 8
        ]
        kernel.cache.clear()
        kernel.cache_results = False
        kernel.do_bench = lambda call, quantiles: triton.testing.do_bench(call, 0, 3, quantiles=quantiles)


def _sorted_rows(coords: torch.Tensor) -> torch.Tensor:
    return (coords.long() << torch.tensor([48, 32, 16, 0], device=coords.device)).sum(1).argsort()


class Case:
    """A layer's operands, with voxtool's rulebook."""

    def __init__(self, layer: Layer, device: Device, quick: bool) -> None:
        coords, self.batch, self.shape = scene_named("shell-32" if quick else layer.scene)
        if layer.shuffled:
            coords = np.random.default_rng(0).permutation(coords)
        self.layer, self.coords = layer, torch.tensor(coords, device=device.name)
        book = voxtool.rulebook(
            self.coords, self.shape, batch_size=self.batch, layout="table", **layer.geometry
        )
        self.book = book = book.inverse() if layer.inverse else book
        narrow, wide = layer.channels
        shapes = (book.num_inputs, narrow), (wide, *book.kernel, narrow), (book.num_outputs, wide)
        torch.manual_seed(0)
        tensors = (
            (torch.randn(shape, device=device.name) / 8).to(_dtype(layer.precision)) for shape in shapes
        )
        self.features, self.weight, self.gradient = tensors

    def forward(self) -> Any:
        weights = self.weight.flatten(1, 3).permute(1, 2, 0)
        return voxtool.conv(self.features, weights, self.book, tf32=self.layer.precision == "tf32").features

    def training(self) -> tuple[Any, ...]:
        weights, tf32 = self.weight.flatten(1, 3).permute(1, 2, 0), self.layer.precision == "tf32"
        return self.forward(), *voxtool.conv_gradients(
            self.features, weights, self.book, self.gradient, tf32=tf32
        )


class Peer:
    """The same layer in a library with spconv's interface. Use it inside `building_once`."""

    def __init__(self, package: str, case: Case) -> None:
        library, layer, geometry = import_module(f"{package}.pytorch"), case.layer, dict(case.layer.geometry)
        dtype = (
            torch.float16 if layer.precision == "bfloat16" else case.features.dtype
        )  # They have no bfloat16.
        kind = library.SubMConv3d if geometry.pop("subm", False) else library.SparseConv3d
        size, device, common = (
            geometry.pop("kernel"),
            case.coords.device,
            {"bias": False, "indice_key": "layer"},
        )
        self.module = kind(*layer.channels, size, **geometry, **common).to(device, dtype)
        first = torch.zeros(len(case.coords), layer.channels[0], device=device, dtype=dtype)
        self.input = library.SparseConvTensor(first, case.coords, case.shape, case.batch)
        coarse = self.module(self.input)
        # A strided layer's rows come in an order of the peer's own. These are their places among ours.
        places = slice(None) if kind is library.SubMConv3d else _sorted_rows(coarse.indices).argsort()
        self.inputs, self.outputs = (places, slice(None)) if layer.inverse else (slice(None), places)
        if layer.inverse:
            self.input = coarse
            self.module = library.SparseInverseConv3d(*layer.channels, size, **common).to(device, dtype)
        self.module.weight.data.copy_(case.weight)
        self.features = case.features[self.inputs].to(dtype, copy=True).requires_grad_()
        self.gradient = case.gradient[self.outputs].to(dtype)

    @torch.no_grad()
    def forward(self) -> torch.Tensor:
        return self.module.eval()(self.input.replace_feature(self.features)).features

    def training(self) -> tuple[torch.Tensor, ...]:
        output = self.module.train()(self.input.replace_feature(self.features)).features
        return output, *torch.autograd.grad(output, (self.features, self.module.weight), self.gradient)

    def agrees(self, ours: tuple[Any, ...]) -> bool:
        output, of_features, of_weights = map(torch.from_dlpack, ours)
        arranged = output[self.outputs], of_features[self.inputs], of_weights.permute(2, 0, 1)
        return all(map(close, arranged, self.training()))


def close(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """spconv sums float16 in float16, so the tolerance is wide."""
    ours, theirs = ours.double(), theirs.detach().double().reshape(ours.shape)
    return bool((ours - theirs).norm() < 2e-2 * theirs.norm())


def _heading(case: Case) -> dict[str, Any]:
    layer = case.layer
    return {
        **({"layer": layer.name} if layer.name else {}),
        "scene": layer.scene,
        "rows": case.book.num_outputs,
        "channels": " to ".join(map(str, dict.fromkeys(layer.channels))),
    }


def on_gpu(layer: Layer, device: Device, quick: bool) -> dict[str, Any]:
    case = Case(layer, device, quick)
    ours = warm_ms(case.forward), warm_ms(case.training)
    row = _heading(case) | {"forward ms": ours[0], "training ms": ours[1]}
    for name, package in PEERS.items():
        if not find_spec(package) or (name == "triton" and layer not in MAIN):
            continue
        (retune_triton if name == "triton" else retune_spconv)()
        try:
            with building_once(package, layer.precision == "tf32"):
                peer = Peer(package, case)
                ratios = warm_ms(peer.forward) / ours[0], warm_ms(peer.training) / ours[1]
                row |= {f"x {name}, forward": ratios[0], f"x {name}, training": ratios[1]}
                row[f"agrees with {name}"] = peer.agrees(case.training())
        except Exception as error:  # A peer may have no kernel for a layer. The other rows still count.
            traceback.print_exc()
            row[f"agrees with {name}"] = type(error).__name__
            continue
        if name == "spconv":
            row["target"] = " / ".join(map(str, layer.targets))
            row["met"] = all(ratio >= target for ratio, target in zip(ratios, layer.targets, strict=True))
    operations = 2 * case.book.num_pairs * layer.channels[0] * layer.channels[1]
    least_bytes = sum(each.nbytes for each in (case.features, case.weight, case.gradient, case.book.pair_fwd))
    row["% of matrix rate"] = round(1e5 * operations / ours[0] / matrix_rate(layer.precision))
    row["% of bandwidth"] = round(1e5 * least_bytes / ours[0] / copy_bandwidth(device))
    return row


def on_cpu(layer: Layer, device: Device, quick: bool) -> dict[str, Any]:
    from threadpoolctl import threadpool_limits

    case = Case(Layer(layer.scene, layer.channels, precision="float32"), device, quick)
    torch.set_num_threads(1)
    with threadpool_limits(1), building_once("spconv", False):
        peer = Peer("spconv", case)
        ours, theirs = medians_in_turn([case.forward, peer.forward], device, 7)
        return _heading(case) | {
            "forward ms": ours,
            "training ms": median_ms(case.training, device, 3, 1),
            "x spconv, forward": theirs / ours,
            "agrees with spconv": close(torch.from_numpy(case.forward()), peer.forward()),
            "met": theirs >= ours,
        }


def run(args: argparse.Namespace) -> Iterator[Table]:
    def rows(measure: Callable[..., dict[str, Any]], layers: list[Layer]) -> list[dict[str, Any]]:
        chosen = [layer for layer in layers if not args.channels or layer.channels[0] in args.channels]
        return [measure(layer, args.device, args.quick) for layer in chosen]

    if args.device.gpu is None:
        yield Table("Submanifold 3x3x3 in float32, on one thread", rows(on_cpu, MAIN[:4]))
        return
    main = rows(on_gpu, MAIN)
    ratios = [key for key in (main[0] if main else ()) if key.startswith("x ")]
    ratios = [key for key in ratios if all(key in row for row in main)]
    mean = {"scene": "geometric mean"} | {key: geometric_mean(row[key] for row in main) for key in ratios}
    yield Table(
        "Submanifold 3x3x3 in float16; training is the forward pass and both gradients", [*main, mean]
    )
    yield Table("Other layers", rows(on_gpu, OTHERS))
