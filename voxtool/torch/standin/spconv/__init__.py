"""voxtool's layers under spconv's module names."""

import sys

from voxtool import torch as pytorch
from voxtool.core.version import __version__ as voxtool_version
from voxtool.torch.core import ConvAlgo

from . import constants, core, utils

__all__ = ["ConvAlgo", "constants", "core", "pytorch", "utils", "voxtool_version"]
__version__ = "2.3.8"
SPCONV_VERSION_NUMBERS = [2, 3, 8]

sys.modules["spconv.pytorch"] = pytorch
for _name in ("conv", "core", "functional", "identity", "modules", "ops", "pool", "tables", "utils"):
    sys.modules[f"spconv.pytorch.{_name}"] = getattr(pytorch, _name)
