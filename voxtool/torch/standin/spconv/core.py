"""`spconv.core`."""

from voxtool.torch.core import ConvAlgo

__all__ = ["ConvAlgo"]
