"""Layers on CUDA tensors. Whole models are bound by the host, so this passes raw addresses and never waits,
except to learn the size of a strided layer's output and whether a model's own rows are sound.
"""

import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from voxtool.backends.cuda import runtime
from voxtool.core.geometry import Geometry, Shape
from voxtool.ops.conv.cuda import plans
from voxtool.ops.conv.tiles import ELEMENTS
from voxtool.ops.rulebook import Level
from voxtool.ops.rulebook.cuda import build_tables
from voxtool.ops.rulebook.cuda.plan import load_kernels
from voxtool.torch.engines.cuda import normalize
from voxtool.torch.engines.cuda.stream import FOLDER, PRECISIONS, TYPES, TorchStream, precision_of
from voxtool.torch.engines.table import Built, Table

_NONE = (0, 0)
_FLOAT32 = TYPES[torch.float32]
_compiled: set[tuple[int, Geometry]] = set()
_layer_plans: dict[tuple[Any, ...], plans.LayerPlans] = {}


class CudaEngine(TorchStream):
    """`CpuEngine`'s methods and BatchNorm's, for one thread on one stream."""

    normalizes = True
    normalize, normalize_gradients = normalize.normalize, normalize.normalize_gradients

    def __init__(self, device: torch.device, handle: int, layers: Iterable[Any] = ()) -> None:
        super().__init__(device, handle)
        self._layers = layers

    def level(self, coords: Tensor, extents: Shape) -> Level:
        return Level(coords, extents, coords)

    def build(self, level: Level, geometry: Geometry) -> Built | None:
        if (self.gpu, geometry) not in _compiled:
            geometries = {geometry, *(each.geometry() for each in self._layers_here() if not each.inverse)}
            load_kernels([(each, True) for each in geometries], "table", False)
            _compiled.update((self.gpu, each) for each in geometries)
        if (built := build_tables(level, geometry, self)) is None:
            return None
        arrays, output = built
        forward = Table(arrays["pair_fwd"], arrays["counter"], self)
        if output is level:
            return Built(forward)
        return Built(forward, Table(arrays["pair_bwd"], forward.counter, self), output.coords, output)

    def _layers_here(self) -> list[Any]:
        here = (each for each in self._layers if any(tensor.is_cuda for tensor in each.parameters()))
        return [each for each in here if not each.conv1x1]

    def plans_for(self, dtype: torch.dtype, offsets: int, inputs: int, outputs: int) -> plans.LayerPlans:
        """A layer's plans. A new one has the kernels of every layer on this GPU compiled side by side."""
        key = (self.card, precision_of(dtype), offsets, inputs, outputs)
        if (found := _layer_plans.get(key)) is None:
            widths = {(each.in_channels, each.out_channels, each.training) for each in self._layers_here()}
            runtime.kernels([spec for each in widths for spec in plans.layer_specs(*key[:2], *each)])
            found = _layer_plans[key] = plans.LayerPlans(*key)
        return found

    def _take(self, table: Table) -> None:
        if table.engine is not None and table.engine.handle != self.handle:
            self.adopt(table.engine, table.sources, table.counter, *(table.derived or ())[1:])
        table.engine = self

    def _padded(self, padding: plans.PaddingPlan, x: Tensor) -> tuple[int, int, Any]:
        rows, channels = x.shape
        return padding.usable(self, plans.RowsView(x.data_ptr(), TYPES[x.dtype], channels), rows)

    def _forward(
        self,
        x: Tensor,
        weights: plans.WeightsView,
        channels: int,
        table: Table,
        bias: Tensor | None = None,
        norm: nn.BatchNorm1d | None = None,
        relu: bool = False,
    ) -> Tensor:
        (inputs, width), (offsets, outputs) = x.shape, table.sources.shape
        if not inputs or not outputs:
            y = x.new_zeros(outputs, channels)
            return y if bias is None else y.add_(bias)
        if table.engine is not self:
            self._take(table)
        layer = self.plans_for(x.dtype, offsets, width, channels)
        plan, on = layer.forward(outputs), self.handle
        view = plans.TableView(table.sources.data_ptr(), outputs, inputs, outputs)
        if outputs >= layer.sort_from:
            view = self._sorted(table, view)

        packed, scale = self.brief(plan.packed_bytes + 8 * channels), _NONE
        shift = _NONE if bias is None else ((bias := bias.contiguous()).data_ptr(), TYPES[bias.dtype])
        if norm is not None:
            folded = packed + plan.packed_bytes
            normalize.fold(self, norm, shift, folded)
            scale, shift = (folded, _FLOAT32), (folded + 4 * channels, _FLOAT32)
        # Packed on every call, because torch does not notice a change to a weight through `.data`.
        plan.pack(on, weights, packed, shift, scale)
        features, pitch, _held = self._padded(layer.padding, x)
        y = x.new_empty(outputs, channels)
        plan.enqueue(on, view, features, pitch, packed, y.data_ptr(), channels, 0, 0, relu)
        return y

    def _sorted(self, table: Table, view: plans.TableView) -> plans.TableView:
        if table.derived is None:
            offsets = table.sources.shape[0]
            (result, owner), (scratch, _held) = map(self.scratch, plans.sort_bytes(offsets, view.outputs))
            table.derived = plans.sort_table(self, view, offsets, result, scratch), owner
        return table.derived[0]

    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        table: Table,
        bias: Tensor | None = None,
        norm: nn.BatchNorm1d | None = None,
        relu: bool = False,
    ) -> Tensor:
        """With `norm`, that BatchNorm in evaluation follows, and then maybe a ReLU."""
        return self._forward(x, weights_of(weight), weight.shape[0], table, bias, norm, relu)

    def input_gradient(self, dy: Tensor, weight: Tensor, table: Table, mirrored: bool) -> Tensor:
        address, kind, width, _, line = weights_of(weight)
        if mirrored:
            weights = plans.WeightsView(
                address + (line - width) * weight.element_size(), kind, -width, line, 1
            )
        else:
            weights = plans.WeightsView(address, kind, width, line, 1)
        return self._forward(dy, weights, width, table)

    def weight_gradient(self, x: Tensor, dy: Tensor, weight: Tensor, table: Table) -> Tensor:
        (inputs, width), (outputs, channels), offsets = x.shape, dy.shape, table.sources.shape[0]
        if not inputs or not outputs:
            return torch.zeros_like(weight)
        if table.engine is not self:
            self._take(table)
        layer = self.plans_for(x.dtype, offsets, width, channels)
        features, feature_pitch, _features = self._padded(layer.padding, x)
        gradient, pitch, _gradient = self._padded(
            self.plans_for(x.dtype, offsets, channels, width).padding, dy
        )
        plan, result = layer.weight_gradient, torch.empty_like(weight)
        scratch, _scratch = self.scratch(plan.scratch_bytes(outputs))
        view, counter = (
            plans.TableView(table.sources.data_ptr(), outputs, inputs, outputs),
            table.counter.data_ptr(),
        )
        plan.enqueue(
            self.handle, view, counter, features, feature_pitch, gradient, pitch, scratch, weights_of(result)
        )
        return result

    def pool(self, x: Tensor, table: Table, largest: bool) -> Tensor:
        if largest:
            return self._pool("pool_maximum", table, x, x.dtype)
        return self._pool("pool_sum", table, x, torch.promote_types(x.dtype, torch.float32))

    def maximum_gradient(self, x: Tensor, y: Tensor, dy: Tensor, table: Table) -> Tensor:
        return self._pool("maximum_gradient", table, dy, x.dtype, x.data_ptr(), y.data_ptr())

    def _pool(
        self, name: str, table: Table, values: Tensor, dtype: torch.dtype, inputs: int = 0, maxima: int = 0
    ) -> Tensor:
        offsets, rows = table.sources.shape
        outputs = values.new_empty(rows, values.shape[1], dtype=dtype)
        self._take(table)
        launch_pooling(
            self.handle, name, table.sources.data_ptr(), offsets, values, outputs, 0, inputs, maxima
        )
        return outputs


def launch_pooling(
    on: int,
    name: str,
    table: int,
    offsets: int,
    values: Tensor,
    outputs: Tensor,
    row_count: int = 0,
    inputs: int = 0,
    maxima: int = 0,
) -> None:
    """Launch a kernel of pool.cu, whose `Pooling` explains the arguments."""
    if outputs.numel():
        kernel = runtime.kernel(
            f"{FOLDER}/pool.cu", name, f"#define Element {ELEMENTS[PRECISIONS[values.dtype]]}"
        )
        arguments = kernel.pack(
            table=table,
            row_count=row_count,
            values=values.data_ptr(),
            inputs=inputs,
            maxima=maxima,
            outputs=outputs.data_ptr(),
            offsets=offsets,
            rows=outputs.shape[0],
            channels=outputs.shape[1],
        )
        kernel.launch(runtime.blocks_for(outputs.numel(), 256), 256, on, arguments)


def weights_of(weight: Tensor) -> plans.WeightsView:
    """A contiguous `[Cout, *kernel, Cin]` as the kernels take it."""
    shape = weight.shape
    return plans.WeightsView(weight.data_ptr(), TYPES[weight.dtype], shape[-1], 1, weight.numel() // shape[0])


class _Elsewhere:
    """The engine of a GPU that is not the current one, which it becomes for each call."""

    normalizes = True

    def __init__(self, engine: CudaEngine) -> None:
        self.handle, self._torch_stream, self._engine = engine.handle, engine._torch_stream, engine

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            with torch.cuda.device(self._engine.gpu):
                return getattr(self._engine, name)(*arguments)

        return call


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.engines: dict[tuple[int, int], tuple[CudaEngine, _Elsewhere]] = {}


_thread = _PerThread()


def current_engine(gpu: int, layers: Iterable[Any]) -> Any:
    """This thread's engine for torch's current stream on a GPU."""
    key = gpu, torch._C._cuda_getCurrentRawStream(gpu)  # The public call takes twenty times as long.
    if (found := _thread.engines.get(key)) is None:
        with torch.cuda.device(gpu):
            engine = CudaEngine(torch.device("cuda", gpu), key[1], layers)
        found = _thread.engines[key] = engine, _Elsewhere(engine)
    return found[gpu != torch._C._cuda_getDevice()]
