"""The blocks that MinkowskiEngine's models are built from."""

from voxtool.minkowski.modules import resnet_block, senet_block

__all__ = ["resnet_block", "senet_block"]
