"""The Python values that a model's code names: globals, closures, and the fields of objects and classes."""

import sys
from collections.abc import Iterator, Mapping
from functools import partial
from gc import get_referents
from operator import getitem, is_
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

_LIBRARIES = sys.stdlib_module_names | {"numpy", "torch", "voxtool"}
_SCALARS = (bool, int, float, str)
_IMPLIED = {"__call__", "__getattr__", "__getitem__"}
"""Methods that code runs without naming them."""


class NamedValues:
    """What those names hold now.

    Python's code does not say whose attribute a name is. So a name counts in every object that the code
    reaches, and a field that no code names, such as a trainer's count of steps, may change freely.
    """

    def __init__(self, model: Any) -> None:
        search = _Search(model)
        self.values = [scope[name] for scope, name in search.places]
        self.values += [item for cell in search.cells for item in get_referents(cell)]
        self._scopes: list[Any] = [scope for scope, _ in search.places]
        self._names = [name for _, name in search.places]
        self._cells = search.cells

    def are_same(self) -> bool:
        """Numbers and strings may be equal ones. Anything else must be the same object."""
        try:
            now = [*map(getitem, self._scopes, self._names), *get_referents(*self._cells)]
        except KeyError:
            return False
        return len(now) == len(self.values) and (
            all(map(is_, now, self.values)) or all(map(_is_same, now, self.values))
        )


def _is_same(new: Any, old: Any) -> bool:
    return new is old or (type(new) is type(old) and isinstance(new, _SCALARS) and new == old)


class _Search:
    """Follows names from a model into the user's functions and objects, until no new one turns up."""

    def __init__(self, model: Any) -> None:
        self.places: list[tuple[Mapping[str, Any], str]] = []
        self.cells: list[CellType] = []
        self._names, self._waiting = set(_IMPLIED), [model]
        self._seen: dict[int, Any] = {}
        self._scopes: dict[int, tuple[Mapping[str, Any], set[str], bool]] = {}
        """Each with the names that have not been followed in it, and whether to watch them."""
        while self._waiting:
            while self._waiting:
                if id(each := self._waiting.pop()) not in self._seen:
                    self._seen[id(each)] = each
                    self._visit(each)
            for scope, unfollowed, is_watched in self._scopes.values():
                found = unfollowed & self._names
                unfollowed -= found
                self._waiting += [scope[name] for name in found]
                self.places += [(scope, name) for name in found if is_watched]

    def _visit(self, each: Any) -> None:
        if isinstance(each, FunctionType):
            self._visit_function(each)
        elif isinstance(each, MethodType):
            self._waiting.append(each.__func__)
            self._enter(each.__self__)
        elif isinstance(each, dict | list | tuple | partial | property | staticmethod | classmethod):
            self._waiting += get_referents(each)
        else:
            self._enter(each)
            if isinstance(each, nn.Module):
                hooks = each._forward_hooks, each._forward_pre_hooks
                self._waiting += [
                    each.forward,
                    *each.children(),
                    *hooks,
                    *filter(callable, vars(each).values()),
                ]

    def _visit_function(self, function: FunctionType) -> None:
        self._waiting.append(getattr(function, "__wrapped__", None))
        if _is_library(function.__globals__.get("__name__")):
            return
        names, scope, cells = (
            {*_names_in(function.__code__)},
            function.__globals__,
            function.__closure__ or (),
        )
        self._names |= names
        self.places += [(scope, name) for name in names & scope.keys()]
        self.cells += cells
        self._waiting += [*map(scope.get, names), *get_referents(*cells)]
        self._waiting += [function.__defaults__, function.__kwdefaults__]

    def _enter(self, each: Any) -> None:
        """Make an object's fields, and those of its classes, places to look names up in."""
        classes = (each if isinstance(each, type) else type(each)).__mro__
        for kind in classes:
            if not _is_library(kind.__module__):
                self._add_scope(kind, vars(kind), True)
        if isinstance(each, nn.Module):  # `Attributes` watches all of these anyway.
            self._add_scope(each._modules, each._modules, False)
            self._add_scope(each, vars(each), False)
        elif not isinstance(each, type):
            home = each.__name__ if isinstance(each, ModuleType) else type(each).__module__
            if home in ("argparse", "types") or not _is_library(home):
                self._add_scope(each, getattr(each, "__dict__", {}), True)

    def _add_scope(self, owner: Any, scope: Mapping[str, Any], is_watched: bool) -> None:
        self._scopes.setdefault(id(owner), (scope, set(scope), is_watched))


def _is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _names_in(code: CodeType) -> Iterator[str]:
    """A string counts too, since `getattr` may be given it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):
            yield constant
