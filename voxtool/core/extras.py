"""Optional dependencies."""

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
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


class _Refusal:
    def __init__(self, modules: Collection[str]) -> None:
        self._modules = modules

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in self._modules:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


@contextmanager
def hiding(modules: Collection[str]) -> Iterator[None]:
    """Inside the block, those of `modules` that have not been imported yet seem not to be installed."""
    sys.meta_path.insert(0, refusal := _Refusal(modules))
    try:
        yield
    finally:
        sys.meta_path.remove(refusal)
