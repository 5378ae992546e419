"""How `freeze`, `graphed`, `record` and `save_model` take a model of another front end.

They work on `SparseConvTensor`s. The other front end lies above this package, so it registers itself here.
"""

from collections.abc import Callable
from typing import Any, Protocol

from voxtool.core.geometry import PerAxis, Shape
from voxtool.torch.core import SparseConvTensor


class Interface(Protocol):
    """What a front end provides for its models and tensors."""

    def freeze(self, model: Any, example: Any, headroom: float) -> Any:
        """As `voxtool.torch.freeze`."""

    def graphed(self, model: Any, example: Any, headroom: float) -> Any:
        """As `voxtool.torch.graphed`."""

    def on_grid(self, model: Any, example: Any) -> tuple[Callable[[SparseConvTensor], Any], SparseConvTensor]:
        """The model and the example on a grid from 0 that holds the example."""

    def for_saving(
        self, model: Any, example: Any, shape: PerAxis | None
    ) -> tuple[Callable[[SparseConvTensor], Any], SparseConvTensor, Shape]:
        """The same on any grid of this `shape`, and the model's period.

        Moving the input by a multiple of the period only moves the output.
        """


INTERFACES: dict[type, Interface] = {}
"""By the type of their tensors."""


def interface_of(example: Any) -> Interface | None:
    """None for a `SparseConvTensor`, and for anything unknown."""
    return next((each for kind, each in INTERFACES.items() if isinstance(example, kind)), None)
