"""Optional dependencies."""

from importlib import import_module
from typing import Any

from voxtool.core.errors import MissingExtraError


def install_hint(extra: str) -> str:
    """How to add an extra. It installs from a path, because the name on PyPI is another project's."""
    return f"Install the '{extra}' extra: run `pip install '.[{extra}]'` in a voxtool checkout."


def require(module: str, extra: str, purpose: str) -> Any:
    """Import `module`, or explain that `purpose` needs `extra`."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError(f"{purpose} needs {module} ({error}).", install_hint(extra)) from error
