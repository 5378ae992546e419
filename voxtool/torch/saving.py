"""Saving a model as a file that runs without torch."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from math import ceil
from typing import Any

import numpy as np
import sympy
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from voxtool.core.errors import OptionError, VoxtoolError
from voxtool.core.geometry import Shape, per_axis
from voxtool.core.limits import format_shape
from voxtool.networks.chain import level_extents
from voxtool.networks.config import load_config, parse_config
from voxtool.networks.model import (
    FLOATS,
    Call,
    Densifying,
    Elementwise,
    Model,
    Operation,
    Value,
    coords_of,
    cpu,
    reads,
    writes,
)
from voxtool.networks.model.encoding import encode
from voxtool.networks.model.folding import fold
from voxtool.networks.model.saved import SavedModel, is_output_name
from voxtool.networks.toml import shown, suggestion
from voxtool.ops.rulebook.level import Level
from voxtool.ops.voxelize.options import VoxelOptions
from voxtool.store.results import save
from voxtool.torch.core import SparseConvTensor
from voxtool.torch.freezing import check_freezable, checked_traces
from voxtool.torch.freezing.branches import first_rows, same_constant, without_counting
from voxtool.torch.freezing.rules import TAKE_ROW_COUNT, name_of
from voxtool.torch.freezing.tracing import Shared, Trace, trace
from voxtool.torch.freezing.translating import operator_of, translate
from voxtool.torch.interfaces import Interface, interface_of
from voxtool.torch.state import ModelState

_VOXEL_OPTIONS = (
    *("voxel_size", "range", "reduce", "max_points", "max_voxels", "axes", "precision", "clamp"),
    *("cylindrical", "xyz"),
)
_SAVE_LESS = "Save the part of the model before it."


def save_model(
    model: Callable[[SparseConvTensor], Any],
    example: SparseConvTensor,
    path: str | os.PathLike[str],
    *,
    force: bool = False,
    **voxel_options: Any,
) -> None:
    """Write a model as one HDF5 file, for `voxtool.load_model` and `voxtool infer`, which need no torch.

    Args:
        model: As for `freeze`: in evaluation mode, from a `SparseConvTensor` to sparse or dense tensors.
        example: A typical input. It fixes the channels and the type. It fixes the grid too, unless there is a
            `voxel_size` with no `range` and the model is sparse throughout.
        path: An existing file is replaced only by the same model, or with `force`.
        voxel_options: How points become voxels: `voxel_size`, `range`, `reduce` and the others of
            `voxtool.voxelize`, or a `preset` or `config`. Without them, the saved model takes only voxels.
    """
    period = None
    if interface := interface_of(example):
        model, example, voxel_options, period = _on_grid(interface, model, example, voxel_options)
    check_freezable(model, example)
    if example.features.dim() != 2 or not example.features.is_floating_point():
        raise OptionError("The example's features are not floats [N, C].", "Convert them first.")
    grid = _grid_table(example, **voxel_options)
    try:
        with torch.inference_mode(False), torch.no_grad():
            traces, row_counts, result = checked_traces(model, example)
            for each in traces:
                _check_one_way(each)
            outputs = _named_outputs(result, traces[0].lowering.outputs, len(example.spatial_shape))
            described = _described(traces[0], example.batch_size, list(outputs.values()))
    except OptionError as error:  # Tracing words its refusals for `freeze`.
        cause = error.cause.replace("cannot be frozen", "cannot be saved")
        raise OptionError(cause, error.remedy.replace("Freeze", "Save").replace("freeze", "save")) from None
    is_dense = any(isinstance(each, Densifying) for each in described.operations)
    if period:
        grid["extra_cells"] = 0
    elif is_dense or "extra_cells" not in grid:
        grid = {key: value for key, value in grid.items() if key != "extra_cells"}
        grid["shape"] = described.extents[1:]
    else:
        _check_any_grid(model, example)
    rows = {level: ceil(count / example.batch_size) for level, count in row_counts.items()}
    stored = replace(encode(described, grid, list(outputs), rows), period=period)
    try:
        parse_config("\n".join(stored.network), "")
    except VoxtoolError as error:
        raise OptionError(
            f"The example's grid does not suit the voxel options: {error.cause}",
            "Make the example with voxtool.voxelize and the same options.",
        ) from None
    SavedModel(stored, "")  # What could not be read is not written.
    if traces[0].conditions:
        _check_empty_frame(model, example, described)
    save(stored, path, force=force)


def _on_grid(
    interface: Interface, model: Any, example: Any, options: dict[str, Any]
) -> tuple[Any, SparseConvTensor, dict[str, Any], Shape | None]:
    """A model of signed cells and its example on a grid, the voxel options, and an open grid's period."""
    if options.get("preset") is not None or options.get("config") is not None:
        raise OptionError(
            "A preset or config describes spconv's grids, and this model's cells have none.",
            "Give voxel_size, and any range, by themselves.",
        )
    given = {name: value for name, value in options.items() if value is not None}
    options = {"axes": "xyz"} | given if "voxel_size" in given else given
    shape, corner = options.get("shape"), None
    if "range" in options and "voxel_size" in options:
        ranged = VoxelOptions.create(**{name: options[name] for name in options.keys() & set(_VOXEL_OPTIONS)})
        assert ranged.range
        assert ranged.xyz_shape
        shape = shape or ranged.in_axes(ranged.xyz_shape)
        corner = np.array(ranged.in_axes(np.divide(ranged.range[:3], ranged.voxel_size).tolist()))
    model, example, period = interface.for_saving(model, example, shape)
    if corner is not None and not np.allclose(corner, np.rint(corner / period) * period, 0, 1e-3):
        raise OptionError(
            f"The range starts at the cell {corner.round(3).tolist()}, but the model's strides count from "
            f"the cell 0 and repeat every {list(period)} cells.",
            "Start the range at a multiple of that many voxels, or leave it out.",
        )
    return model, example, options, period if shape is None else None


def _grid_table(
    example: SparseConvTensor, preset: Any = None, config: Any = None, shape: Any = None, **given: Any
) -> dict[str, Any]:
    """A network file's `[grid]`, without `shape`. It has `extra_cells` if the grid may follow the points."""
    for name in given.keys() - _VOXEL_OPTIONS:
        known = [*_VOXEL_OPTIONS, "shape", "preset", "config"]
        raise OptionError(f"save_model has no option {shown(name)}.", suggestion(name, known))
    given, extra_cells = {name: value for name, value in given.items() if value is not None}, None
    if preset is not None or config is not None:
        network = load_config(preset, config).override(shape, **given)
        given = {name: value for name, value in network.voxels.items() if name in _VOXEL_OPTIONS}
        shape, extra_cells = network.given_shape, network.extra_cells
    dims, grid = len(example.spatial_shape), tuple(example.spatial_shape)
    if shape is not None and per_axis("shape", shape, dims, 1) != grid:
        raise OptionError(
            f"shape is {shape}, but the example's grid is {format_shape(grid)}.", "Leave it out, or match it."
        )
    if "voxel_size" not in given:
        if given.keys() - {"axes"}:
            raise OptionError(f"{min(given.keys() - {'axes'})} needs a voxel_size.", "Add one.")
        return {"dims": dims, **given}
    options = VoxelOptions.create(**given)
    table = {name: value for name, value in options.describe().items() if name in (*given, "axes")}
    follows_points = options.range is None and shape is None
    return {"dims": dims, **table} | ({"extra_cells": extra_cells or 0} if follows_points else {})


def _refusal(what: str, reason: str, remedy: str = _SAVE_LESS) -> OptionError:
    return OptionError(f"{what} cannot be saved, because it {reason}.", remedy)


def _check_one_way(trace: Trace) -> None:
    """A file holds one list of steps, for frames of any size. A model may only skip work on no rows."""
    for expression, value, line in trace.conditions:
        positive = {each: sympy.Dummy(integer=True, positive=True) for each in expression.free_symbols}
        if expression.xreplace(positive) != value:
            raise _refusal(
                f"The code at {line}", "branches on a size", "Save a model that has no such branch."
            )
    for call in trace.lowering.calls:
        operator = operator_of(call)
        sizes = (
            isinstance(each, torch.SymInt | torch.SymFloat) for each in pytree.tree_leaves(operator.arguments)
        )
        if any(sizes) and name_of(operator.target) not in TAKE_ROW_COUNT:
            raise _refusal(name_of(operator.target), "depends on the batch size")


def _check_any_grid(model: Callable[[SparseConvTensor], Any], example: SparseConvTensor) -> None:
    """The saved grid will follow the points, so nothing that the model computes may depend on its size."""

    def same(one: Any, other: Any) -> bool:
        if isinstance(one, Tensor) and isinstance(other, Tensor):
            return same_constant(one, other)
        return type(one) is type(other) and (one == other or (one != one and other != other))

    def outline_on(x: SparseConvTensor) -> list[Any]:
        with torch.inference_mode(False), torch.no_grad(), without_counting(ModelState(model)):
            lowering = trace(model, x, Shared()).lowering
        operators = [(each.target, each.arguments) for each in map(operator_of, lowering.calls)]
        return [*lowering.steps, *pytree.tree_leaves(operators)]

    larger = first_rows(example, len(example.features), example.batch_size)
    larger.spatial_shape = [2 * size + 1 for size in example.spatial_shape]
    ours, theirs = outline_on(example), outline_on(larger)
    if len(ours) != len(theirs) or not all(map(same, ours, theirs)):
        reason = "computes with the grid's size, which would follow the points"
        raise _refusal("The model", reason, "Fix the grid with range or shape.")


def _check_empty_frame(
    model: Callable[[SparseConvTensor], Any], example: SparseConvTensor, described: Model
) -> None:
    """The file has the steps for frames with voxels, so they must also give the model's result for none."""
    empty = first_rows(example, 0, example.batch_size)
    first = Level.of(empty.indices.cpu().numpy(), described.extents[1:], described.extents[0])
    found = cpu.run(described, first, np.zeros((0, described.features.channels)))[0]
    try:
        with torch.no_grad(), without_counting(ModelState(model)):
            leaves = [leaf for _, leaf in _leaves(model(empty), ())]
    except Exception:  # The model has no answer of its own.
        return
    expected = [each.double().cpu().numpy() for each in leaves if isinstance(each, Tensor) and each.numel()]
    found = [each.astype(np.float64) for each in found if each.size]
    if len(found) != len(expected) or not all(
        ours.shape == theirs.shape and np.allclose(ours, theirs, 1e-2, equal_nan=True)
        for ours, theirs in zip(found, expected, strict=True)
    ):
        raise _refusal(
            "The model", "treats an empty frame differently", "Save a model that has no such branch."
        )


def _named_outputs(result: Any, flat: Sequence[Any], dims: int) -> dict[str, Value]:
    """The values of a model's `result`, from its trace's `flat` outputs. Numbers and indices are left out."""
    waiting, found = iter(flat), dict[str, Value]()
    for path, leaf in _leaves(result, ()):
        name = ".".join(path) or "output"
        if isinstance(leaf, SparseConvTensor):
            value, coords, _ = next(waiting), next(waiting), next(waiting)
            if isinstance(value, Value) and (value.level is None or coords != coords_of(value.level, dims)):
                raise _refusal(
                    f"The output {name!r}", "has indices that the model has made or changed itself"
                )
        else:
            value = next(waiting)
        if isinstance(value, Tensor):
            raise _refusal(f"The output {name!r}", "does not depend on the input", "Leave it out.")
        if isinstance(value, Value) and value.number >= 0:
            if name in found or not is_output_name(name):
                raise _refusal(
                    f"The output {name!r}", "has no usable name of its own", "Give it another key."
                )
            found[name] = value
    if not found:
        raise _refusal("The model", "gives no features", "Return sparse or dense tensors.")
    return found


def _leaves(result: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """The tensors and symbolic sizes of a trace's result, in order, each with its keys."""
    if isinstance(result, Mapping | tuple | list):
        keys = (
            result.keys() if isinstance(result, Mapping) else getattr(result, "_fields", range(len(result)))
        )
        parts = result.values() if isinstance(result, Mapping) else result
        for key, part in zip(keys, parts, strict=True):
            yield from _leaves(part, (*path, str(key)))
    elif isinstance(result, SparseConvTensor | Tensor):
        yield path, result


def _described(trace: Trace, batch_size: int, outputs: list[Value]) -> Model:
    """The model, from features of at least 32 bits, as voxelizing gives them."""
    lowering, operations = trace.lowering, list[Operation]()
    extents, steps, features = lowering.extents(batch_size), lowering.steps.finished(), lowering.features
    if features.itemsize < 4:
        features = replace(features, number=0, dtype="float32", itemsize=4)
        operations.append(Elementwise(lowering.features, "copy", (features,)))
    grids = level_extents(steps, extents)
    operations = fold([*operations, *translate(lowering.calls, grids)], outputs)
    for operation in operations:
        _check_savable(operation, extents)
    return Model(features, extents, steps, operations, outputs)


def _check_savable(operation: Operation, extents: Shape) -> None:
    if isinstance(operation, Call):
        reason = "is not among the steps that a model file has, on tensors such as these"
        raise _refusal(name_of(operator_of(operation).target), reason)
    if any(each.dtype not in FLOATS for each in reads(operation)):
        raise _refusal(type(operation).__name__, "works on integers")
    (result,) = writes(operation)
    if result.level is None and (result.shape[:1] != extents[:1] or getattr(operation, "axes", (0,))[0]):
        raise _refusal("A dense tensor", "does not have the frames as its first axis")
