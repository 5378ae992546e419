"""`MinkowskiEngine` is `voxtool.minkowski` itself."""

import sys

from voxtool import minkowski as _layers
from voxtool.minkowski.names import alias_submodules

alias_submodules(_layers, __name__)
sys.modules[__name__] = _layers
