"""Layers on CUDA tensors.

Whole models are bound by the host, so this passes raw addresses. It waits for the GPU only to learn the size
of a strided layer's output, and whether a model's own rows are sound.
"""

import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from voxtool.backends.cuda import runtime
from voxtool.core.errors import OptionError
from voxtool.core.geometry import Geometry, Shape
from voxtool.ops.cells import cuda as lookup
from voxtool.ops.conv.blocks import groups_of
from voxtool.ops.conv.cuda import plans
from voxtool.ops.conv.cuda.layers import Plans, layer_plans, layer_specs
from voxtool.ops.frames import cuda as per_frame
from voxtool.ops.points import cuda as points
from voxtool.ops.pool import Reduction, cuda as pooling
from voxtool.ops.rulebook import Level
from voxtool.ops.rulebook.cuda import build_tables
from voxtool.ops.rulebook.cuda.plan import load_kernels
from voxtool.torch.engines import LiveLayer
from voxtool.torch.engines.cuda import bounds, frames, normalize
from voxtool.torch.engines.cuda.rows import corners, typed
from voxtool.torch.engines.cuda.stream import TYPES, TorchStream
from voxtool.torch.engines.precision import PRECISIONS, precision_of
from voxtool.torch.engines.table import Built, Table

_new = tuple.__new__
"""It makes a named tuple in a third of the time."""
_FLOAT32 = TYPES[torch.float32]
_compiled: set[tuple[int, Geometry]] = set()
_layer_plans: dict[tuple[Any, ...], Plans] = {}


class CudaEngine(TorchStream):
    """An `Engine` with kernels for BatchNorm and for whole frames, for one thread on one stream."""

    normalizes = has_frame_kernels = True
    evaluate, bias_gradient = normalize.evaluate, normalize.bias_gradient
    normalize, normalize_gradients = normalize.normalize, normalize.normalize_gradients
    bound_rows, all_inside, first_rows = bounds.bound_rows, frames.all_inside, frames.first_rows
    dense, dense_rows = frames.dense, frames.dense_rows
    pool_frames, pool_frames_gradient = frames.pool_frames, frames.pool_frames_gradient
    union, first_seen_voxels = frames.union, frames.first_seen_voxels
    find_rows, corners = lookup.find_rows, corners
    gather_rows, scatter_rows = typed(points.gather_rows), typed(points.scatter_rows)
    frame_rows, reduce_frames = per_frame.frame_rows, typed(per_frame.pool)
    broadcast, normalize_frames = typed(per_frame.broadcast), typed(per_frame.normalize)
    normalize_frames_gradients = typed(per_frame.normalize_gradients)

    def __init__(self, device: torch.device, handle: int, layers: Iterable[LiveLayer] = ()) -> None:
        super().__init__(device, handle)
        self._layers = layers

    def level(self, coords: Tensor, extents: Shape) -> Level:
        return Level(coords, extents, coords)

    def build(self, level: Level, geometry: Geometry, onto: Level | None = None) -> Built | None:
        if self.is_capturing():
            raise OptionError(
                "Building a rulebook waits for the GPU, so a CUDA graph cannot capture it.",
                "Use voxtool.torch.freeze, or capture only layers whose indice_key already has its rulebook.",
            )
        if (self.gpu, geometry) not in _compiled:
            known = (each.geometry() for each in self._layers_here() if not each.inverse)
            geometries = {geometry, *filter(None, known)}
            load_kernels([(each, True) for each in geometries], "table", False)
            _compiled.update((self.gpu, each) for each in geometries)
        if (built := build_tables(level, geometry, self, True, onto)) is None:
            return None
        arrays, output = built
        forward = Table(arrays["pair_fwd"], arrays["counter"], self)
        if geometry.mirrored:
            return Built(forward)
        return Built(forward, Table(arrays["pair_bwd"], forward.counter, self), output.coords, output)

    def _layers_here(self) -> list[LiveLayer]:
        here = (each for each in self._layers if any(tensor.is_cuda for tensor in each.parameters()))
        return [each for each in here if not each.conv1x1]

    def plans_for(
        self,
        dtype: torch.dtype,
        offsets: int,
        inputs: int,
        outputs: int,
        groups: int = 1,
        transposed: bool = False,
    ) -> Plans:
        """A layer's plans. A new one has the kernels of every layer on this GPU compiled side by side."""
        key = self.gpu, precision_of(dtype), offsets, inputs, outputs, groups, transposed
        if (found := _layer_plans.get(key)) is None:
            layers = {
                (each.count_offsets(), each.in_channels, each.out_channels, each.groups, each.training)
                for each in self._layers_here()
            }
            runtime.kernels([spec for each in layers for spec in layer_specs(self.card, key[1], *each)])
            found = _layer_plans[key] = layer_plans(self.card, *key[1:])
        return found

    def _view(self, table: Table, inputs: int) -> plans.TableView:
        """The table as the kernels take it, once any other stream has finished writing it."""
        if table.engine is not self and not self.is_capturing():
            self.adopt(table.engine, table.sources, table.counter, *(table.derived or ())[1:])
            table.engine, table.view = self, None
        if (view := table.view) is None or view.inputs != inputs:
            outputs = table.sources.shape[1]
            view = table.view = plans.TableView(self.address(table.sources), outputs, inputs, outputs)
        return view

    def _rows(self, x: Tensor, width: int) -> plans.RowsView:
        return _new(plans.RowsView, (self.address(x), TYPES[x.dtype], width, 1))

    def _weights(self, weight: Tensor) -> plans.WeightsView:
        shape, address = weight.shape, self.address(weight)
        if weight.is_contiguous():
            strides = shape[-1], 1, weight.numel() // shape[0]
        else:
            strides = weight.stride(1), weight.stride(2), weight.stride(0)
        return _new(plans.WeightsView, (address, TYPES[weight.dtype], *strides, 0))

    def _forward(
        self,
        x: Tensor,
        weights: plans.WeightsView,
        channels: int,
        table: Table,
        groups: int,
        transposed: bool,
        bias: Tensor | None = None,
        norm: nn.BatchNorm1d | None = None,
        relu: bool = False,
    ) -> Tensor:
        (inputs, width), (offsets, outputs) = x.shape, table.sources.shape
        if not inputs or not outputs:
            y = x.new_zeros(outputs, channels)
            return y if bias is None else y.add_(bias)
        layer = self.plans_for(x.dtype, offsets, width, channels, groups, transposed)
        view = self._view(table, inputs)
        if outputs >= layer.sorting.least_rows:
            view = self._sorted(table, view, layer.sorting.in_regions)

        shift = scale = plans.NO_VECTOR
        if bias is not None:
            shift = self.address(bias := bias.contiguous()), TYPES[bias.dtype]
        if norm is not None:
            folded, _folded = self.reused_scratch("folded", 8 * channels)
            normalize.fold(self, norm, shift, folded)
            scale, shift = (folded, _FLOAT32), (folded + 4 * channels, _FLOAT32)
        y = x.new_empty(outputs, channels)
        # The weights are packed on every call, because torch does not notice a change through `.data`.
        layer.convolve(
            self, view, self._rows(x, width), weights, (y.data_ptr(), channels), shift, scale, (0, 0), relu
        )
        return y

    def _sorted(self, table: Table, view: plans.TableView, in_regions: bool) -> plans.TableView:
        if table.derived is None:
            if self.is_capturing():  # A captured sort has not run, so other layers could not use its result.
                return view
            offsets = table.sources.shape[0]
            (result, owner), (scratch, _held) = map(self.scratch, plans.sort_bytes(offsets, view.outputs))
            table.derived = plans.sort_table(self, view, offsets, in_regions, result, scratch), owner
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
        shape = weight.shape
        groups = groups_of(x.shape[1], shape[-1])
        return self._forward(x, self._weights(weight), shape[0], table, groups, False, bias, norm, relu)

    def input_gradient(
        self, dy: Tensor, weight: Tensor, table: Table, mirrored: bool, groups: int = 1
    ) -> Tensor:
        address, kind, step, in_stride, out_stride, _ = self._weights(weight)
        if mirrored:
            address += (table.sources.shape[0] - 1) * step * weight.element_size()
        weights = _new(
            plans.WeightsView, (address, kind, -step if mirrored else step, out_stride, in_stride, 0)
        )
        return self._forward(dy, weights, weight.shape[-1] * groups, table, groups, True)

    def weight_gradient(self, x: Tensor, dy: Tensor, weight: Tensor, table: Table) -> Tensor:
        (inputs, width), (outputs, channels), offsets = x.shape, dy.shape, table.sources.shape[0]
        if not inputs or not outputs:
            return torch.zeros_like(weight)
        layer = self.plans_for(x.dtype, offsets, width, channels, groups_of(width, weight.shape[-1]))
        view = self._view(table, inputs)
        rows, result = (self._rows(x, width), self._rows(dy, channels)), torch.empty_like(weight)
        layer.weight_gradient(self, view, self.address(table.counter), *rows, self._weights(result))
        return result

    def pool(self, x: Tensor, table: Table, reduction: Reduction) -> Tensor:
        (inputs, channels), (offsets, outputs) = x.shape, table.sources.shape
        y, view, sizes = x.new_empty(outputs, channels), self._view(table, inputs), (offsets, channels)
        pooling.pool(self.handle, reduction, PRECISIONS[x.dtype], view, sizes, self.address(x), y.data_ptr())
        return y

    def mean_gradient(self, dy: Tensor, forward: Table, backward: Table) -> Tensor:
        (outputs, channels), (offsets, inputs) = dy.shape, backward.sources.shape
        dx, (reads, _owner) = dy.new_empty(inputs, channels), self.scratch(4 * outputs)
        views = self._view(forward, inputs), self._view(backward, outputs)
        addresses = self.address(dy), dx.data_ptr(), reads
        pooling.mean_gradient(self.handle, PRECISIONS[dy.dtype], views, (offsets, channels), *addresses)
        return dx

    def first_maximum_gradient(self, x: Tensor, dy: Tensor, forward: Table, backward: Table) -> Tensor:
        dx, (winners, _owner) = torch.empty_like(x), self.scratch(4 * dy.numel())
        views, sizes = (
            (self._view(forward, len(x)), self._view(backward, len(dy))),
            (len(forward.sources), x.shape[1]),
        )
        addresses = self.address(x), self.address(dy), dx.data_ptr(), winners
        pooling.first_maximum_gradient(self.handle, PRECISIONS[x.dtype], views, sizes, *addresses)
        return dx

    def maximum_gradient(self, x: Tensor, y: Tensor, dy: Tensor, table: Table) -> Tensor:
        dx, view, sizes = torch.empty_like(x), self._view(table, len(dy)), (len(table.sources), x.shape[1])
        addresses = map(self.address, (x, y, dy, dx))
        pooling.maximum_gradient(self.handle, PRECISIONS[x.dtype], view, sizes, *addresses)
        return dx


class _Elsewhere:
    """The engine of a GPU that is not the current one, which it becomes for each call."""

    normalizes = has_frame_kernels = True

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


def current_engine(gpu: int, layers: Iterable[LiveLayer]) -> Any:
    """This thread's engine for torch's current stream on a GPU."""
    key = gpu, torch._C._cuda_getCurrentRawStream(gpu)  # The public call takes twenty times as long.
    if (found := _thread.engines.get(key)) is None:
        with torch.cuda.device(gpu):
            engine = CudaEngine(torch.device("cuda", gpu), key[1], layers)
        found = _thread.engines[key] = engine, _Elsewhere(engine)
    return found[gpu != torch._C._cuda_getDevice()]
