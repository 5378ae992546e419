"""Pooling over a neighbour table, which the torch layers and frozen models share."""

from typing import Literal, TypeAlias

Reduction: TypeAlias = Literal["sum", "mean", "maximum", "first_maximum", "maximum_from_zero"]
"""A row that reads nothing gets 0. `maximum_from_zero` never goes below 0, as in spconv.

Every row that ties for a maximum gets its gradient, but for `first_maximum` only that of the first offset.
"""
