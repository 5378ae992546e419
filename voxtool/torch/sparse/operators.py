"""The layers as torch operators, each with its shape rule and its gradient.

A set of cells is passed as its `coords` and `extents`, and a kernel map as its four tensors. Every `coords`
is the result of an operator here, so no model can edit it.
"""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from voxtool.core.errors import DataError
from voxtool.core.geometry import Geometry, Shape
from voxtool.ops.pool import Reduction
from voxtool.torch.engines import engine_for
from voxtool.torch.engines.table import Table
from voxtool.torch.sparse import frames
from voxtool.torch.sparse.cells import Cells, check_row_counts
from voxtool.torch.sparse.maps import KernelMap

_MAP = "Tensor table, Tensor? opposite, Tensor counter, Tensor? first_rows, bool inverse"
_AXES = "int[] kernel, int[] stride, int[] padding, int[] dilation, int[] output_padding, bool cross"

_known: Any = WeakIdKeyDictionary()
"""The `Cells` or `KernelMap` behind a tensor, so that operators share an index or a sorted table.

It only saves time. A value holds other views of its key's memory, and never the key, which would never die.
"""
_graph_numbers: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
_next_graph = count(1)


def define(schema: str) -> Callable[[Callable[..., Any]], Any]:
    """The operators reuse scratch memory or wait for the GPU, so the compiler may not capture them."""

    def define(function: Callable[..., Any]) -> Any:
        name, tags = f"voxtool::{function.__name__}", [torch.Tag.cudagraph_unsafe]
        return torch.library.custom_op(name, function, mutates_args=(), schema=schema, tags=tags)

    return define


def _standing_for(owner: Cells | KernelMap, tensor: Tensor) -> Tensor:
    _known[key := tensor.detach()] = owner
    return key


def arguments_for(cells: Cells) -> tuple[Tensor, Shape]:
    """How eager code passes cells to an operator, which then finds their index."""
    return _standing_for(cells, saveable(cells.readable())), cells.extents


def saveable(coords: Tensor) -> Tensor:
    """Autograd refuses to save a tensor that was made in inference mode."""
    return coords.clone() if coords.is_inference() else coords


def cells_behind(coords: Tensor, extents: Sequence[int]) -> Cells:
    """The cells that an operator's arguments stand for."""
    found = _known.get(coords)
    if not isinstance(found, Cells) or found.extents != tuple(extents):
        found = _known[coords] = Cells.copy_of(coords, tuple(extents), coords.device)
    return found


def _map(
    table: Tensor, opposite: Tensor | None, counter: Tensor, first_rows: Any, inverse: bool
) -> KernelMap:
    if not isinstance(found := _known.get(table), KernelMap):
        other = None if opposite is None else Table(opposite.contiguous(), counter)
        found = _known[table] = KernelMap(Table(table.detach().contiguous(), counter), other, first_rows)
    return found.inverted() if inverse else found


def _tensors_of(found: KernelMap) -> tuple[Tensor, Tensor, Tensor]:
    """The table, the counter and the first rows. An operator's results may share no memory with others'."""
    table = found.table
    first_rows = (
        table.counter.new_empty(0, dtype=torch.int64) if found.first_rows is None else found.first_rows
    )
    return _standing_for(found, table.sources.contiguous()), table.counter.clone(), first_rows.clone()


def _rows_of_map(table: Tensor, opposite: Tensor | None, inverse: bool) -> tuple[int, int]:
    """The number of inputs, then of outputs."""
    inputs, outputs = (table if opposite is None else opposite).shape[1], table.shape[1]
    return (outputs, inputs) if inverse else (inputs, outputs)


def new_size() -> Any:
    """For a shape rule: a size that depends on the data."""
    return torch.library.get_ctx().new_dynamic_size()


# Cells and kernel maps.


@define("(Tensor indices, SymInt[] extents) -> Tensor")
def cells(indices: Tensor, extents: Sequence[int]) -> Tensor:
    """The `coords` that a model's `indices` hold now."""
    found = Cells.copy_of(indices, tuple(extents), indices.device)
    return _standing_for(found, found.coords)


cells.register_fake(lambda indices, extents: indices.new_empty(indices.shape))


@define("(Tensor coords, SymInt[] extents, int[] kernel, int[] dilation) -> (Tensor, Tensor, Tensor)")
def submanifold_map(coords: Tensor, extents: Sequence[int], kernel: Any, dilation: Any) -> tuple[Tensor, ...]:
    """The table, the counter and the first rows."""
    geometry, source = submanifold_geometry(kernel, dilation), cells_behind(coords, extents)
    found = source.submanifold(geometry, engine_for(coords))
    source.submanifolds.clear()  # The compiler may reuse the table's memory once its graph has no use for it.
    return _tensors_of(found)


def submanifold_geometry(kernel: Sequence[int], dilation: Sequence[int]) -> Geometry:
    """From the arguments of `submanifold_map`."""
    return Geometry.create(len(kernel), kernel, dilation=dilation, subm=True)


@submanifold_map.register_fake
def _(coords: Tensor, extents: Any, kernel: Any, dilation: Any) -> tuple[Tensor, ...]:
    offsets = submanifold_geometry(kernel, dilation).volume
    first_rows = coords.new_empty(new_size(), dtype=torch.int64)
    return coords.new_empty(offsets, coords.shape[0]), coords.new_empty(offsets), first_rows


@define(f"(Tensor coords, SymInt[] extents, str mode, {_AXES}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)")
def strided_map(coords: Tensor, extents: Sequence[int], *settings: Any) -> tuple[Tensor, ...]:
    """The output's `coords`, the opposite table, the table, the counter and the first rows."""
    found, target = cells_behind(coords, extents).strided(strided_geometry(*settings), engine_for(coords))
    assert found.opposite
    opposite = found.opposite.sources.contiguous()
    if not len(coords):  # All of an empty map's tensors are shared.
        return coords.clone(), opposite.clone(), *_tensors_of(found)
    return _standing_for(target, target.coords), opposite.detach(), *_tensors_of(found)


def settings_of(geometry: Geometry) -> tuple[Any, ...]:
    """The last arguments of `strided_map` and `onto_map`."""
    axes = geometry.kernel, geometry.stride, geometry.padding, geometry.dilation, geometry.output_padding
    return geometry.mode, *axes, geometry.cross


def strided_geometry(*settings: Any) -> Geometry:
    """From what `settings_of` gives."""
    mode, kernel, stride, padding, dilation, output_padding, cross = settings
    return Geometry(
        mode, tuple(kernel), tuple(stride), tuple(padding), tuple(dilation), tuple(output_padding), cross
    )


@strided_map.register_fake
def _(coords: Tensor, extents: Any, *settings: Any) -> tuple[Tensor, ...]:
    offsets, outputs, (inputs, columns) = strided_geometry(*settings).volume, new_size(), coords.shape
    shapes = (outputs, columns), (offsets, inputs), (offsets, outputs), (offsets,)
    return *map(coords.new_empty, shapes), coords.new_empty(new_size(), dtype=torch.int64)


@define(
    f"(Tensor coords, SymInt[] extents, Tensor onto, SymInt[] onto_extents, str mode, {_AXES})"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)
def onto_map(
    coords: Tensor, extents: Any, onto: Tensor, onto_extents: Any, *settings: Any
) -> tuple[Tensor, ...]:
    """The opposite table, the table, the counter and the first rows."""
    target, geometry = cells_behind(onto, onto_extents), strided_geometry(*settings)
    found = cells_behind(coords, extents).onto(target, geometry, engine_for(coords))
    assert found.opposite
    return found.opposite.sources.contiguous().detach(), *_tensors_of(found)


@onto_map.register_fake
def _(coords: Tensor, extents: Any, onto: Tensor, onto_extents: Any, *settings: Any) -> tuple[Tensor, ...]:
    offsets = strided_geometry(*settings).volume
    shapes = (offsets, coords.shape[0]), (offsets, onto.shape[0]), (offsets,)
    return *map(coords.new_empty, shapes), coords.new_empty(0, dtype=torch.int64)


@define("(Tensor features, Tensor indices, Tensor coords, str cause, str remedy) -> Tensor")
def on_same_rows(features: Tensor, indices: Tensor, coords: Tensor, cause: str, remedy: str) -> Tensor:
    """A copy of the features of `indices`, which must be `coords`. A bare check would be optimised away."""
    if not torch.equal(indices.to(coords.device), coords):
        raise DataError(cause, remedy)
    check_row_counts(features, len(coords))
    return features.clone(memory_format=torch.contiguous_format)


@on_same_rows.register_fake
def _(features: Tensor, indices: Tensor, coords: Tensor, *_: str) -> Tensor:
    torch._check(
        features.shape[0] == coords.shape[0], lambda: "The tensors have different numbers of voxels."
    )
    return features.new_empty(features.shape)


on_same_rows.register_autograd(lambda ctx, dy: (dy, None, None, None, None))


@define("(Tensor tensor) -> Tensor")
def version(tensor: Tensor) -> Tensor:
    """An empty tensor. While Dynamo traces, its first size changes whenever `tensor` does.

    Dynamo can read that no other way. Nothing is known of changes between its graphs, so their sizes differ.
    """
    return tensor.new_empty(0, 0)


@version.register_fake
def _(tensor: Any) -> Tensor:
    if tensor.fake_mode not in _graph_numbers:
        _graph_numbers[tensor.fake_mode] = next(_next_graph)
    changes = 0 if tensor.is_inference() else tensor._version
    return tensor.new_empty((_graph_numbers[tensor.fake_mode] << 32) + changes, 0)


# Convolution. `key` only names the layer.


@define(f"(Tensor x, Tensor weight, Tensor? bias, str? key, {_MAP}) -> Tensor")
def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, key: str | None, *tables: Any) -> Tensor:
    """`[outputs, Cout]`, from `[inputs, Cin]` and a weight `[Cout, *kernel, Cin / groups]`."""
    check_row_counts(x, _rows_of_map(tables[0], tables[1], tables[4])[0])
    return engine_for(x).convolve(x.contiguous(), weight.contiguous(), _map(*tables).forward(), bias)


@convolve.register_fake
def _(x: Tensor, weight: Tensor, bias: Any, key: Any, *tables: Any) -> Tensor:
    return x.new_empty(_rows_of_map(tables[0], tables[1], tables[4])[1], weight.shape[0])


@define(f"(Tensor dy, Tensor weight, SymInt rows, SymInt channels, {_MAP}) -> Tensor")
def input_gradient(dy: Tensor, weight: Tensor, rows: int, channels: int, *tables: Any) -> Tensor:
    """Of `convolve`, for so many input rows and channels."""
    return _map(*tables).input_gradient(engine_for(dy), dy.contiguous(), weight.contiguous(), channels)


input_gradient.register_fake(lambda dy, weight, rows, channels, *_: dy.new_empty(rows, channels))


@define(f"(Tensor x, Tensor dy, Tensor weight, {_MAP}) -> Tensor")
def weight_gradient(x: Tensor, dy: Tensor, weight: Tensor, *tables: Any) -> Tensor:
    """Of `convolve`."""
    check_row_counts(dy, _rows_of_map(tables[0], tables[1], tables[4])[1])
    operands = x.contiguous(), dy.contiguous(), weight.contiguous()
    return engine_for(x).weight_gradient(*operands, _map(*tables).forward())


weight_gradient.register_fake(lambda x, dy, weight, *_: weight.new_empty(weight.shape))


@define("(Tensor dy) -> Tensor")
def bias_gradient(dy: Tensor) -> Tensor:
    """Of `convolve`."""
    return engine_for(dy).bias_gradient(dy.contiguous())


bias_gradient.register_fake(
    lambda dy: dy.new_empty(dy.shape[1], dtype=torch.promote_types(dy.dtype, torch.float32))
)


def _keep_convolution(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, _, *tables, ctx.inverse = inputs
    ctx.save_for_backward(x, weight, *tables)


def _convolution_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight, *tables), wanted = ctx.saved_tensors, ctx.needs_input_grad
    return (
        input_gradient(dy, weight, *x.shape, *tables, ctx.inverse) if wanted[0] else None,
        weight_gradient(x, dy, weight, *tables, ctx.inverse) if wanted[1] else None,
        bias_gradient(dy) if wanted[2] else None,
        *[None] * 6,
    )


convolve.register_autograd(_convolution_gradients, setup_context=_keep_convolution)


# Pooling.


@define(f"(Tensor x, str reduction, str? key, {_MAP}) -> Tensor")
def pool(x: Tensor, reduction: Reduction, key: str | None, *tables: Any) -> Tensor:
    """`[outputs, C]`: a reduction of the rows that each output reads."""
    check_row_counts(x, _rows_of_map(tables[0], tables[1], tables[4])[0])
    return _map(*tables).pool(engine_for(x), x.contiguous(), reduction)


@pool.register_fake
def _(x: Tensor, reduction: str, key: Any, *tables: Any) -> Tensor:
    return x.new_empty(_rows_of_map(tables[0], tables[1], tables[4])[1], x.shape[1])


@define(f"(Tensor x, Tensor dy, str reduction, {_MAP}) -> Tensor")
def pool_gradient(x: Tensor, dy: Tensor, reduction: Reduction, *tables: Any) -> Tensor:
    """Of `pool`."""
    return _map(*tables).pool_gradient(engine_for(x), x.contiguous(), dy.contiguous(), reduction)


pool_gradient.register_fake(lambda x, *_: x.new_empty(x.shape))


def _keep_pool(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.reduction, _, *tables, ctx.inverse = inputs
    ctx.save_for_backward(x, *tables)


def _pool_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, *tables = ctx.saved_tensors
    return pool_gradient(x, dy, ctx.reduction, *tables, ctx.inverse), *[None] * 7


pool.register_autograd(_pool_gradients, setup_context=_keep_pool)


# Whole frames.


@define("(Tensor features, Tensor coords, SymInt[] extents, bool channels_first) -> Tensor")
def dense(features: Tensor, coords: Tensor, extents: Sequence[int], channels_first: bool) -> Tensor:
    """See `frames.dense`."""
    return frames.dense(features, cells_behind(coords, extents), channels_first)


@dense.register_fake
def _(features: Tensor, coords: Tensor, extents: Sequence[int], channels_first: bool) -> Tensor:
    channels = features.shape[1:]
    return features.new_empty(
        (extents[0], *channels, *extents[1:]) if channels_first else (*extents, *channels)
    )


@define("(Tensor dy, Tensor coords, SymInt[] extents, bool channels_first) -> Tensor")
def dense_gradient(dy: Tensor, coords: Tensor, extents: Sequence[int], channels_first: bool) -> Tensor:
    """Of `dense`."""
    return frames.dense_gradient(dy, cells_behind(coords, extents), channels_first)


@dense_gradient.register_fake
def _(dy: Tensor, coords: Tensor, extents: Sequence[int], channels_first: bool) -> Tensor:
    channels = dy.shape[1 : dy.dim() + 1 - len(extents)] if channels_first else dy.shape[len(extents) :]
    return dy.new_empty(coords.shape[0], *channels)


def _keep_dense(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.settings = inputs[2:]


dense.register_autograd(
    lambda ctx, dy: (dense_gradient(dy, *ctx.saved_tensors, *ctx.settings), None, None, None),
    setup_context=_keep_dense,
)


@define("(Tensor features, Tensor coords, SymInt[] extents, bool mean) -> Tensor")
def pool_frames(features: Tensor, coords: Tensor, extents: Sequence[int], mean: bool) -> Tensor:
    """See `frames.pool_frames`."""
    return frames.pool_frames(features, cells_behind(coords, extents), mean)


pool_frames.register_fake(
    lambda features, coords, extents, mean: features.new_empty(extents[0], *features.shape[1:])
)


def _keep_frames(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    features, coords, _, ctx.mean = inputs
    ctx.save_for_backward(features, coords, output.clone())


def _frame_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    features, coords, pooled = ctx.saved_tensors
    return frames.pool_frames_gradient(features, coords, None if ctx.mean else pooled, dy), None, None, None


pool_frames.register_autograd(_frame_gradients, setup_context=_keep_frames)


@define("(Tensor[] features, Tensor[] coords, SymInt[] extents) -> (Tensor, Tensor, Tensor)")
def union(features: list[Tensor], coords: list[Tensor], extents: Sequence[int]) -> tuple[Tensor, ...]:
    """See `frames.union`."""
    return frames.union(features, [cells_behind(each, extents) for each in coords])


@union.register_fake
def _(features: list[Tensor], coords: list[Tensor], extents: Any) -> tuple[Tensor, ...]:
    rows, joined = new_size(), torch.cat(features)
    sums = joined.new_empty(rows, *joined.shape[1:])
    return sums, coords[0].new_empty(rows, coords[0].shape[1]), coords[0].new_empty(joined.shape[0])


def _keep_union(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(output[2])
    ctx.sizes = [each.shape[0] for each in inputs[0]]


def _union_gradients(ctx: Any, dy: Tensor, *_: Any) -> tuple[Any, ...]:
    return list(dy[ctx.saved_tensors[0]].split(ctx.sizes)), [None] * len(ctx.sizes), None


union.register_autograd(_union_gradients, setup_context=_keep_union)
