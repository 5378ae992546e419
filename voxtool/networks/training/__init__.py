"""A model whose weights change, with its backward pass. It needs no torch.

The weights are values with no level, which lie in the caller's memory and are read on every run. The forward
pass has the first two operations here, beside some of a `Model`'s own. `gradients.differentiate` adds the
others, and `cuda.TrainingPlan` turns them all into launches.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from voxtool.core.geometry import Shape
from voxtool.networks.model import Densifying, Model, Pooling, Value
from voxtool.ops.pool import Reduction


def count_of(level: int) -> Value:
    """The number of a level's rows."""
    return Value(-1 - level, "int32", 4, None, ())


class Weights(NamedTuple):
    """All of a contiguous value, seen as `[K, Cin / groups, Cout]` with these strides."""

    value: Value
    shape: Shape
    strides: Shape
    order: Shape = ()
    """Each offset's place along the first axis, unless they are in order."""


class LearnedConvolution(NamedTuple):
    """`sum + bias + residual`. With no `step`, each row reads only itself.

    With `backward`, it is the input gradient of the convolution that has these weights and this step.
    """

    result: Value
    source: Value
    weights: Weights
    precision: str
    step: int | None
    bias: Value | None = None
    residual: Value | None = None
    backward: bool = False

    @property
    def groups(self) -> int:
        """Of the layer."""
        return (self.result if self.backward else self.source).channels // self.weights.shape[1]


class Normalized(NamedTuple):
    """What a `Normalization` makes."""

    rows: Value
    mean: Value
    variance: Value
    """Unbiased. It and the mean are the batch's, and are written only in training."""
    statistics: Value
    """For the backward pass."""


class Normalization(NamedTuple):
    """A BatchNorm, plus `residual`, and then one of `ACTIVATIONS` with its `constants`.

    Without a `mean` and a `variance` it is in training, and uses the batch's.
    """

    results: Normalized
    source: Value
    scale: Value | None
    shift: Value | None
    mean: Value | None
    variance: Value | None
    epsilon: float
    residual: Value | None = None
    activation: str = "copy"
    constants: tuple[float, ...] = ()


class Turn(NamedTuple):
    """Where the forward pass ends. The caller takes its `outputs`, and gives the gradients of some."""

    gradients: tuple[Value, ...]
    outputs: tuple[Value, ...]


class WeightGradient(NamedTuple):
    """It lies in `result` as the convolution's weights lie in their value.

    With `statistics`, `source` is that of a BatchNorm, whose result was the convolution's source.
    """

    result: Value
    source: Value
    gradient: Value
    shape: Shape
    strides: Shape
    order: Shape
    precision: str
    step: int | None
    statistics: Value | None = None
    activation: str = "copy"
    constants: tuple[float, ...] = ()


class BiasGradient(NamedTuple):
    """The sum of each channel."""

    result: Value
    gradient: Value


class NormalizationGradient(NamedTuple):
    """Its results are the gradients of the source, the scale, the shift and the residual."""

    results: tuple[Value, Value | None, Value | None, Value | None]
    gradient: Value
    source: Value
    statistics: Value
    training: bool
    residual: Value | None
    activation: str
    constants: tuple[float, ...]


class PoolingGradient(NamedTuple):
    """A maximum's needs the pooling's source and result, which are then the `compared`."""

    result: Value
    gradient: Value
    compared: tuple[Value, ...]
    step: int
    reduction: Reduction


class DenseGradient(NamedTuple):
    """The rows of a `Densifying`'s gradient."""

    result: Value
    gradient: Value
    axes: Shape


class Columns(NamedTuple):
    """The source's channels from `start` on, where they lie."""

    result: Value
    source: Value
    start: int


NEED_CONTIGUOUS_ROWS = Pooling, Densifying, PoolingGradient, Turn
"""The others take rows with any pitch."""


@dataclass(frozen=True)
class Training:
    """Both passes as one `model`, whose outputs are the leaves' gradients. A `Turn` lies between them."""

    model: Model
    output_gradients: Mapping[Value, Value]
    """By output of the forward pass, for those that depend on a leaf."""
    gradients: Mapping[Value, Value]
    """By leaf, for those on which an output depends."""
    leaves_of: Mapping[Value, frozenset[Value]]
    """By output: the leaves on which it depends."""
    gates: Mapping[frozenset[Value], Value]
    """By a set of outputs: a bool, which the caller sets to whether it gives a gradient for any of them."""
