"""Pooling over a neighbour table, which the torch layers and frozen models share."""

from typing import Literal, TypeAlias

Reduction: TypeAlias = Literal["mean", "maximum", "maximum_from_zero"]
"""`maximum_from_zero` never goes below 0, as in spconv."""
