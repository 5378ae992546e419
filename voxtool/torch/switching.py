"""Making `import spconv` give voxtool's layers."""

import sys
from importlib import invalidate_caches
from pathlib import Path

from voxtool.core.warnings import warn

STANDIN = Path(__file__).with_name("standin")
"""A folder with packages named `spconv` and `cumm`. First on the module path, it hides installed ones."""


def install() -> None:
    """From here on, `import spconv` and its submodules give voxtool's. No file is changed.

    Workers that `multiprocessing` starts inherit this. Other processes need `python -m voxtool.torch`.
    """
    if sys.path[:1] != [str(STANDIN)]:
        sys.path.insert(0, str(STANDIN))
        invalidate_caches()
    loaded = {
        name: getattr(sys.modules[name], "__file__", None)
        for name in ("spconv", "cumm")
        if name in sys.modules
    }
    others = {name for name, file in loaded.items() if file is None or STANDIN not in Path(file).parents}
    for name in [name for name in sys.modules if name.partition(".")[0] in others]:
        del sys.modules[name]
    if "spconv" not in others:
        return
    warn(
        "spconv was imported before voxtool.torch.install(), and modules that imported it keep it.",
        "Call install() before importing them.",
    )
