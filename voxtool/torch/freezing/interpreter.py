"""Running a program step by step, on any device and any number of rows."""

import torch
from torch import Tensor

from voxtool.torch.core import SparseConvTensor, check_row_counts, on_rows
from voxtool.torch.engines import engine_for
from voxtool.torch.freezing.program import (
    Call,
    Convolution,
    Pooling,
    Program,
    Values,
    indices_of,
    last_reads,
    map_leaves,
)
from voxtool.torch.pool import pooled
from voxtool.torch.rulebooks.routes import Route
from voxtool.torch.rulebooks.rows import GridRows


def interpret(program: Program, x: SparseConvTensor) -> Values:
    """The values of the program's outputs."""
    with torch.no_grad(), torch.autocast(x.features.device.type, enabled=False):  # The program has its casts.
        return _run(program, x)


def _run(program: Program, x: SparseConvTensor) -> Values:
    values, engine = Values(x.batch_size, {}), engine_for(x.features)
    levels = {0: GridRows.of(x.indices, map_leaves(values.resolve, program.extents), x.features)}
    routes = []
    for level, (source, geometry) in enumerate(program.links, 1):
        if geometry.mode == "submanifold":
            routes.append(levels[source].submanifold(geometry, engine))
        else:
            route, levels[level] = levels[source].strided(geometry, engine)
            routes.append(route)
    levels[0].check(engine)
    check_row_counts(x.features, levels[0])
    values[program.features] = x.features.clone()  # An output may be this, or a view of it.
    for level, rows in levels.items():
        values[indices_of(level, len(rows.shape))], values.row_counts[level] = rows.coords, rows.count

    for step, finished in zip(program.steps, last_reads(program), strict=True):
        if isinstance(step, Call):
            values.call(step)
        elif isinstance(step, Convolution):
            values[step.result] = _convolve(step, values, None if step.link is None else routes[step.link])
        elif isinstance(step, Pooling):
            values[step.result] = pooled(values[step.source], routes[step.link], step.largest)
        else:
            sparse = on_rows(x, values[step.source], levels[step.source.level or 0], {})
            sparse.batch_size = levels[0].extents[0]
            values[step.result] = sparse.dense(step.channels_first)
        for value in finished:
            del values[value]
    return values


def _convolve(step: Convolution, values: Values, route: Route | None) -> Tensor:
    dtype = step.result.dtype
    x = values[step.source].to(dtype).contiguous()
    if route is None:
        y = x @ step.weight[:, 0].T.to(dtype)
    else:
        y = engine_for(x).convolve(x, step.weight, (route.inverse() if step.inverse else route).forward)
    y = y.to(torch.promote_types(dtype, torch.float32))
    if step.scale is not None:
        y *= step.scale
    if step.shift is not None:
        y += step.shift
    if step.residual is not None:
        y += values[step.residual]
    return (y.relu_() if step.relu else y).to(dtype)
