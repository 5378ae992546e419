"""voxtool's layers under spconv's module names. torch is imported only when something needs it."""

import sys
from importlib import import_module
from typing import Any

from voxtool.core.version import __version__ as voxtool_version

from . import constants
from ._left_out import LeftOutModules

__all__ = ["AlgoHint", "ConvAlgo", "constants", "core", "pytorch", "utils", "voxtool_version"]
__version__ = "2.3.8"
SPCONV_VERSION_NUMBERS = [2, 3, 8]

sys.meta_path.append(LeftOutModules())


def __getattr__(name: str) -> Any:
    if name in ("AlgoHint", "ConvAlgo"):
        return getattr(import_module("spconv.core"), name)
    if name in ("core", "pytorch", "utils"):
        return import_module(f"spconv.{name}")
    raise AttributeError(f"module 'spconv' has no attribute {name!r}")
