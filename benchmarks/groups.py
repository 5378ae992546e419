"""Grouped convolutions beside the dense layer of the same width, with the rulebook already built.

On a GPU the figures are the time between two events around a CUDA graph, the packing of the weights included.
On the CPU they are wall times.
"""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import voxtool
from benchmarks.harness import Table, copy_bandwidth, median_ms
from tests.helpers import scenes
from voxtool.backends.arrays import to_host
from voxtool.backends.device import Device

CHANNELS = (16, 32, 64, 128, 256)
TOLERANCES = {"float16": 1e-3, "float32": 1e-5}
MOST_TIMES_THE_COPY = 2.5
"""For a depthwise layer of 128 channels, against the time to move its table and features once."""


def graph_ms(work: Callable[[], Any]) -> float:
    """The least time that `work` takes on the GPU, with no Python between its launches."""
    import cupy

    start, end, times = cupy.cuda.Event(), cupy.cuda.Event(), []
    stream = cupy.cuda.get_current_stream()
    work()  # The capture reuses this call's memory.
    stream.begin_capture()
    work()
    graph = stream.end_capture()
    for _ in range(3):
        graph.launch(stream)  # The GPU is busy with this while the host enqueues the rest.
        start.record(stream)
        graph.launch(stream)
        end.record(stream)
        end.synchronize()
        times.append(cupy.cuda.get_elapsed_time(start, end))
    return min(times)


class Width:
    """The layers of one width and type on one rulebook."""

    def __init__(self, book: Any, table: np.ndarray, channels: int, values: Any, device: Device) -> None:
        size, self.book, self.table, self.channels = book.num_inputs * channels, book, table, channels
        self.features, self.gradient = (
            values[n * size : (n + 1) * size].reshape(-1, channels) for n in (0, 1)
        )
        self.values, self.device = values, device

    def weights(self, groups: int) -> Any:
        return self.values[: 27 * self.channels**2 // groups].reshape(27, -1, self.channels)

    def forward(self, groups: int) -> Any:
        return voxtool.conv(self.features, self.weights(groups), self.book, groups=groups).features

    def training(self, groups: int) -> tuple[Any, ...]:
        operands = self.features, self.weights(groups), self.book, self.gradient
        return self.forward(groups), *voxtool.conv_gradients(*operands, groups=groups)

    def times(self, groups: int) -> list[float]:
        works = lambda: self.forward(groups), lambda: self.training(groups)
        return [
            median_ms(each, self.device, 3, 1) if self.device.gpu is None else graph_ms(each)
            for each in works
        ]

    def is_right(self, groups: int) -> bool:
        """Whether the first rows are those of the definition."""
        x = to_host(self.features[: self.table.max() + 1]).astype(np.float64)[self.table]
        x = (x * (self.table >= 0)[..., None]).reshape(*self.table.shape, groups, -1)
        weights = to_host(self.weights(groups)).astype(np.float64).reshape(27, x.shape[3], groups, -1)
        expected = np.einsum("krgi,kigo->rgo", x, weights).reshape(-1, self.channels)
        found = to_host(self.forward(groups)[: len(expected)])
        return bool(
            np.linalg.norm(found - expected) < TOLERANCES[found.dtype.name] * np.linalg.norm(expected)
        )

    def rows(self) -> Iterator[dict[str, Any]]:
        dense = self.times(1)
        yield {"channels": self.channels, "groups": 1, "forward ms": dense[0], "training ms": dense[1]}
        for groups in splits(self.channels):
            ours = self.times(groups)
            yield {
                "channels": self.channels,
                "groups": groups,
                "forward ms": ours[0],
                "training ms": ours[1],
                "x dense, forward": dense[0] / ours[0],
                "x dense, training": dense[1] / ours[1],
                "met": ours[0] <= dense[0] and ours[1] <= dense[1],
                "right": self.is_right(groups),
            }

    def against_a_copy(self) -> dict[str, Any]:
        ms = self.times(self.channels)[0]
        least = 1e3 * (self.book.pair_fwd.nbytes + 2 * self.features.nbytes) / copy_bandwidth(self.device)
        row = {"type": self.features.dtype.name, "ms": ms, "to move it once, ms": least, "ratio": ms / least}
        return row | {"at most": MOST_TIMES_THE_COPY, "met": ms <= MOST_TIMES_THE_COPY * least}


def splits(channels: int) -> list[int]:
    """From two groups to depthwise."""
    return [2**power for power in range(1, channels.bit_length())]


def random_values(count: int, dtype: str, device: Device) -> Any:
    """Normal numbers. They repeat after about a million, since drawing more would take seconds."""
    piece = device.put(np.random.default_rng(0).standard_normal(1_000_003).astype(dtype) / 8)
    if device.gpu is None:
        return np.resize(piece, count)
    import cupy

    return cupy.tile(piece, -(-count // len(piece)))


def compile_side_by_side(widths: tuple[int, ...], device: Device) -> None:
    from voxtool.backends.cuda import runtime
    from voxtool.ops.conv.cuda.layers import layer_specs
    from voxtool.ops.conv.cuda.plans import card_of

    layers = [
        (dtype, 27, n, n, groups, True) for dtype in TOLERANCES for n in widths for groups in (1, *splits(n))
    ]
    runtime.kernels([spec for layer in layers for spec in layer_specs(card_of(device.gpu or 0), *layer)])


def tables(device: Device, quick: bool) -> Iterator[Table]:
    on_gpu, widths = device.gpu is not None, CHANNELS[::3] if quick else CHANNELS
    side = 16 if quick else 512 if on_gpu else 96
    coords, _, shape = scenes.shell(side)
    book = voxtool.rulebook(device.put(coords), shape, kernel=3, subm=True, layout="table")
    first_rows, copies = to_host(book.pair_fwd)[:, :8], []
    if on_gpu:
        compile_side_by_side(widths, device)
    for dtype in TOLERANCES if on_gpu else ["float32"]:
        values = random_values(max(2 * len(coords), 27 * widths[-1]) * widths[-1], dtype, device)
        layers = {channels: Width(book, first_rows, channels, values, device) for channels in widths}
        title = (
            f"Submanifold 3x3x3 in {dtype} on shell({side}); training is the forward pass and both gradients"
        )
        yield Table(title, [row for layer in layers.values() for row in layer.rows()])
        if on_gpu:
            copies.append(layers[128].against_a_copy())
    if copies:
        yield Table("The depthwise layer of 128 channels, beside a copy of its table and features", copies)


def run(args: argparse.Namespace) -> Iterator[Table]:
    if args.device.gpu is None:
        yield from tables(args.device, args.quick)
        return
    import cupy

    with cupy.cuda.Stream():  # The default stream cannot be captured.
        yield from tables(args.device, args.quick)
