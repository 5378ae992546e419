"""Leaving a model as it was, after `freeze` or `record` has run it."""

from collections import deque
from collections.abc import Iterable, Iterator
from copy import copy
from functools import partial
from gc import get_referents
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, Self

from torch import SymBool, SymFloat, SymInt, Tensor, nn
from torch._subclasses import FakeTensor

_CONTAINERS = (dict, list, set, deque, CellType, type)
_SYMBOLIC = (FakeTensor, SymInt, SymFloat, SymBool)
_ATOMS = (int, float, str, bytes, type(None), Tensor, ModuleType, *_SYMBOLIC)


class StandIn(nn.Module):
    """It is called in place of its `module`. What else it holds is voxtool's, and no state of the model."""

    module: Any


class ModelState:
    """The containers that a callable can reach, which leaving the block puts back as they were.

    A module's own are always put back. Any other may be in use by another thread, so it is put back only if
    it has been given one of a trace's symbolic tensors or sizes. The values of tensors are not kept.
    """

    def __init__(self, model: Any) -> None:
        self.modules: list[nn.Module] = []
        self._saved: dict[int, tuple[Any, Any]] = {}
        self._to_restore: set[int] = set()
        seen: dict[int, Any] = {}
        waiting = [(model, False)]
        while waiting:
            each, owned = waiting.pop()
            if isinstance(each, _ATOMS) or id(each) in seen or _is_library_class(each):
                continue
            seen[id(each)] = each
            if isinstance(each, StandIn):
                waiting.append((each.module, False))
                continue
            if isinstance(each, nn.Module):
                self.modules.append(each)
            if isinstance(each, _CONTAINERS):
                self._saved[id(each)] = each, _contents(each)
                self._to_restore.update([id(each)] if owned else [])
            elif isinstance(each, FunctionType):
                self._saved.setdefault(id(each.__globals__), (each.__globals__, copy(each.__globals__)))
            owned = isinstance(each, nn.Module) or (owned and isinstance(each, _CONTAINERS))
            waiting += [(part, owned) for part in _parts(each)]
            waiting += [(kind, False) for kind in type(each).__mro__ if isinstance(each, nn.Module)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for number, _, new in self._changes():
            if number in self._to_restore or self._reaches_symbolic(new):
                self._to_restore.add(number)
                _put_back(*self._saved[number])

    def has_moved_on(self) -> bool:
        """Whether more has changed than that tensors have taken the places of others."""
        return any(
            len(old) != len(new)
            or not all(
                a is b or (isinstance(a, Tensor) and isinstance(b, Tensor))
                for a, b in zip(old, new, strict=True)
            )
            for _, old, new in self._changes()
        )

    def keeps_symbolic(self) -> bool:
        """Whether it has been given one of a trace's symbolic tensors or sizes."""
        return any(self._reaches_symbolic(new) for _, _, new in self._changes())

    def _changes(self) -> Iterator[tuple[int, list[Any], list[Any]]]:
        """Each container that has changed, with its items before and now."""
        for number, (container, before) in self._saved.items():
            old, new = _items(before), _items(_contents(container))
            if len(old) != len(new) or any(a is not b for a, b in zip(old, new, strict=True)):
                yield number, old, new

    def _reaches_symbolic(self, items: list[Any]) -> bool:
        seen: dict[int, Any] = {}
        while items:
            each = items.pop()
            if isinstance(each, _SYMBOLIC):
                return True
            if (
                not isinstance(each, (*_ATOMS, FunctionType, type))
                and id(each) not in seen
                and id(each) not in self._saved
            ):
                seen[id(each)] = each
                items += _parts(each)
        return False


def _is_library_class(each: Any) -> bool:
    """Of all classes, only a user's own modules are searched, for their attributes and their methods."""
    return isinstance(each, type) and (
        not issubclass(each, nn.Module) or each.__module__.startswith(("torch.", "voxtool."))
    )


def _parts(each: Any) -> Iterable[Any]:
    if isinstance(each, FunctionType):
        named = [each.__globals__.get(name) for name in each.__code__.co_names]
        return [each.__closure__, each.__defaults__, each.__kwdefaults__, *named]
    if isinstance(each, type):
        return vars(each).values()
    if isinstance(each, (*_CONTAINERS, tuple, MethodType, partial)):
        return get_referents(each)
    return [getattr(each, "__dict__", None)]


def _contents(container: Any) -> Any:
    if isinstance(container, CellType):
        return get_referents(container)
    if isinstance(container, type):
        return dict(vars(container))
    return dict(container) if isinstance(container, dict) else list(container)


def _items(contents: Any) -> list[Any]:
    return [*contents, *contents.values()] if isinstance(contents, dict) else list(contents)


def _put_back(container: Any, contents: Any) -> None:
    if isinstance(container, CellType):
        container.cell_contents = contents[0] if contents else None
    elif isinstance(container, type):
        for name, value in dict(vars(container)).items():
            if name not in contents:
                delattr(container, name)
            elif value is not contents[name]:
                setattr(container, name, contents[name])
    elif isinstance(container, dict):
        for key in container.keys() - contents.keys():
            del container[key]
        container.update(contents)
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)
