"""Heavy packages, imported when a test first uses them and not when it is collected."""

from importlib.util import find_spec

import pytest


class OnFirstUse:
    """`torch = OnFirstUse("torch")` stands for the module. A test that uses a missing one is skipped."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith("_"):  # pytest probes every global of a test module.
            raise AttributeError(attribute)
        return getattr(pytest.importorskip(self._name), attribute)


def installed(*packages):
    """A mark that skips a test unless these top-level packages are installed."""
    missing = [name for name in packages if find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")
