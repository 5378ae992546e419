"""The switch for the length of a block, in a process that may also use the real spconv."""

import sys
from contextlib import contextmanager
from unittest.mock import patch


def _take_modules():
    names = [name for name in sys.modules if name.partition(".")[0] in ("spconv", "cumm")]
    return {name: sys.modules.pop(name) for name in names}


@contextmanager
def switched():
    import voxtool.torch

    real = _take_modules()
    try:
        with patch.object(sys, "path", [*sys.path]), patch.object(sys, "meta_path", [*sys.meta_path]):
            voxtool.torch.install()
            yield
    finally:
        _take_modules()
        sys.modules.update(real)
