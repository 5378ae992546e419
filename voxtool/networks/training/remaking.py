"""Keeping less from the forward pass for the backward pass, where that costs no time."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from voxtool.networks.model import Concatenation, Model, reads
from voxtool.networks.training import Normalization, Turn, WeightGradient

_CACHED_BYTES = 8 << 20
"""Rows of up to this size stay in the L2 cache from one launch to the next."""


def with_remade_rows(model: Model, usual_rows: Mapping[int, int]) -> Model:
    """The model, with weight gradients that make a BatchNorm's result again if nothing else needs it kept.

    The BatchNorm's source is kept anyway. While the result fits the cache, reading the source in its place
    moves no more memory.
    """
    operations: list[Any] = list(model.operations)
    turn = next(number for number, each in enumerate(operations) if isinstance(each, Turn))
    keeping = [each for each in operations[turn + 1 :] if not isinstance(each, WeightGradient)]
    keeping += [each for each in operations[:turn] if isinstance(each, Concatenation)]
    kept = {value for each in keeping for value in reads(each)}
    norms = {
        rows: each
        for each in operations
        if isinstance(each, Normalization) and not each.residual and each.source in kept
        if (rows := each.results.rows) not in kept
        if usual_rows[rows.level or 0] * rows.channels * rows.itemsize <= _CACHED_BYTES
    }
    for number, each in enumerate(operations):
        if isinstance(each, WeightGradient) and (norm := norms.get(each.source)):
            operations[number] = each._replace(
                source=norm.source,
                statistics=norm.results.statistics,
                activation=norm.activation,
                constants=norm.constants,
            )
    return replace(model, operations=operations)
