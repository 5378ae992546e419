"""`voxtool verify`: are a file's results as they were written, and are they right?"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np

from voxtool.core.errors import FileError
from voxtool.core.invariants import Violation
from voxtool.core.progress import report
from voxtool.core.results import Result, StoredModel
from voxtool.inputs.address import Address
from voxtool.inputs.formats.checksums import read_checksums
from voxtool.ops.rulebook import Network, Rulebook
from voxtool.ops.rulebook.padded import PaddedNetwork, PaddedRulebook
from voxtool.store import frame_index
from voxtool.store.damage import find_damage
from voxtool.store.stored import (
    ResultReader,
    find_results,
    no_result,
    open_group,
    result_type,
)
from voxtool.store.verify.arrays import check_chain, check_own_arrays
from voxtool.store.verify.padding import check_padding
from voxtool.store.verify.rulebook import check_rulebook


@dataclass(frozen=True)
class Verification:
    """What was checked, and what is wrong."""

    address: str
    results: int
    datasets: int
    rulebooks: int
    rows_rebuilt: int
    problems: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """Whether every check passed."""
        return not self.problems


def verify(
    address: "str | os.PathLike[str] | Address", check_model: Callable[[str], object] = lambda address: None
) -> Verification:
    """Check every result at or below `address`. Raises only if there is none that can be checked.

    `check_model` gets the address of each model whose checksums are right, and may raise `FileError`.
    """
    address = Address.parse(address)
    datasets, checker = 0, _Checker()
    with open_group(address) as node:
        if not (groups := find_results(node)):
            raise no_result(address)
        for group in groups:
            result_type(group)
            prefix = group.name.rstrip("/")
            try:
                datasets += len(read_checksums(group))
                if damage := find_damage(group):
                    checker.problems += [f"{prefix}/{name} {what}" for name, what in damage.items()]
                else:
                    checker.check(prefix, result := ResultReader(raw=True).read(group))
                    checker.check_index(prefix, group, result)
                    if isinstance(result, StoredModel):
                        check_model(str(Address(address.file, group.name)))
            except FileError as error:
                checker.problems.append(error.cause.removesuffix("."))
    counts = len(groups), datasets, checker.rulebooks, checker.rows_rebuilt
    return Verification(str(address), *counts, tuple(checker.problems))


class _Checker:
    """Checks results whose checksums are right, and keeps the first problem of each."""

    def __init__(self) -> None:
        self.problems: list[str] = []
        self.rulebooks = self.rows_rebuilt = 0

    def check(self, path: str, result: Result) -> None:
        known = len(self.problems)
        if isinstance(result, PaddedNetwork | PaddedRulebook):
            layers = {f"{path}/layers/{name}": layer for name, layer in getattr(result, "layers", {}).items()}
            for place, padded in ({path or "/": result} | layers).items():
                try:
                    check_padding(padded)
                except Violation as violation:
                    self.problems.append(f"{place}: {violation}")
            if len(self.problems) > known:
                return
            result = result.trimmed()
        if isinstance(result, Network):
            distinct = {layer: name for name, layer in reversed(list(result.layers.items()))}
            for done, (layer, name) in enumerate(reversed(distinct.items())):
                report("Verifying layers", done, len(distinct))
                self.check(f"{path}/layers/{name}", layer)
        try:
            check_own_arrays(result)
            if isinstance(result, Rulebook):
                self.rulebooks += 1
                self.rows_rebuilt += check_rulebook(result)
            elif isinstance(result, Network) and len(self.problems) == known:
                check_chain(result)
        except Violation as violation:
            self.problems.append(f"{path or '/'}: {violation}")

    def check_index(self, path: str, group: h5py.Group, result: Result) -> None:
        """Compare the stored starts of frames with the arrays, unless those are already wrong."""
        for name in () if self.problems else read_checksums(group):
            owner, found, part = name.rpartition(f"{frame_index.GROUP}/")
            if found and part in frame_index.PARTS and owner != "layers/":
                holder: Any = vars(result)["layers"][owner.split("/")[1]] if owner else result
                column = frame_index.frame_column(holder, part)
                starts = None if column is None else frame_index.starts_of(column, holder.batch_size)
                if starts is None or not np.array_equal(group[name][()], starts):
                    self.problems.append(f"{path}/{name} is not where the frames begin")
