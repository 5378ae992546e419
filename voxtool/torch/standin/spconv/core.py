"""`spconv.core`."""

from enum import Enum

from voxtool.torch import ConvAlgo

__all__ = ["AlgoHint", "ConvAlgo"]


class AlgoHint(Enum):
    """The passes that spconv tunes a kernel for, in its own spelling. Nothing here reads them."""

    NoHint = 0
    Fowrard = 1
    BackwardInput = 2
    BackwardWeight = 4
