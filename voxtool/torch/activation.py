"""The activations that a convolution can apply to its result."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn

from voxtool.core.errors import OptionError

_FUNCTIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "None_": lambda x, slope: x,
    "ReLU": lambda x, slope: x.relu(),
    "Sigmoid": lambda x, slope: x.sigmoid(),
    "LeakyReLU": nn.functional.leaky_relu,
}


class Activation:
    """`cumm.tensorview.gemm.Activation`, a convolution's `act_type`.

    It is no `Enum`, because cumm's pickles make an empty member and then give it its value.
    """

    None_: ClassVar["Activation"]
    ReLU: ClassVar["Activation"]
    Sigmoid: ClassVar["Activation"]
    LeakyReLU: ClassVar["Activation"]
    __members__: ClassVar[dict[str, "Activation"]]

    def __init__(self, value: int) -> None:
        self.name, self.value = dict(enumerate(_FUNCTIONS))[value], value

    def __setstate__(self, value: int) -> None:
        Activation.__init__(self, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Activation, (self.value,)

    def __int__(self) -> int:
        return self.value

    __hash__ = __int__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Activation) and other.value == self.value

    def __repr__(self) -> str:
        return f"Activation.{self.name}"


Activation.__members__ = {name: Activation(value) for value, name in enumerate(_FUNCTIONS)}
for _name, _member in Activation.__members__.items():
    setattr(Activation, _name, _member)


def activation_name(act_type: Any) -> str:
    """The name of a member of `Activation`, ours or cumm's. None stands for `Activation.None_`."""
    name = "None_" if act_type is None else getattr(act_type, "name", None)
    if name not in _FUNCTIONS:
        raise OptionError(
            f"act_type={act_type!r} is not supported.",
            f"Use a member of cumm.tensorview.gemm.Activation: {', '.join(_FUNCTIONS)}.",
        )
    return name


def activated(features: Tensor, act_type: Any, slope: float) -> Tensor:
    """`features` after an activation. Only `LeakyReLU` has a slope."""
    return _FUNCTIONS[activation_name(act_type)](features, slope)
