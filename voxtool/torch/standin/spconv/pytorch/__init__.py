"""`spconv.pytorch` is `voxtool.torch` itself, with the two modules of this folder added."""

import sys
from importlib import import_module

from voxtool import torch as _layers

from . import constants, cppcore

_SHARED = (
    "conv",
    "core",
    "functional",
    "hash",
    "identity",
    "modules",
    "ops",
    "pool",
    "spatial",
    "tables",
    "utils",
)

for _name in _SHARED:
    sys.modules[f"{__name__}.{_name}"] = import_module(f"voxtool.torch.{_name}")
vars(_layers).update(constants=constants, cppcore=cppcore)
sys.modules[__name__] = _layers
