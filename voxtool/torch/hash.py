"""`spconv.pytorch.hash`."""

from typing import Any

import torch
from torch import Tensor

from voxtool.core.errors import DataError, OptionError

_INTEGERS = (torch.int32, torch.int64)


class HashTable:
    """A map from integer keys to numbers, with the same results on every device and run.

    The keys are kept sorted, so that is the order of `items` and `assign_arange_`. Of several values for one
    key, the last stays. The table grows as needed, whatever `max_size` is.
    """

    def __init__(
        self, device: Any, key_dtype: torch.dtype, value_dtype: torch.dtype, max_size: int = -1
    ) -> None:
        if key_dtype not in _INTEGERS:
            raise OptionError(f"key_dtype is {key_dtype}.", "Use torch.int32 or torch.int64.")
        self.key_dtype, self.value_dtype = key_dtype, value_dtype
        self._keys = torch.empty(0, dtype=key_dtype, device=device)
        self._values = torch.empty(0, dtype=value_dtype, device=device)
        self.is_cpu = self._keys.is_cpu

    def insert(self, keys: Tensor, values: Tensor | None = None) -> None:
        """Add keys `[N]`. Without `values`, a new key gets 0 and an old one keeps its value."""
        self._check(keys, values)
        merged = torch.cat([self._keys, keys]).unique()
        kept = self._values.new_zeros(len(merged))
        kept[torch.searchsorted(merged, self._keys)] = self._values
        self._keys, self._values = merged, kept
        if values is not None:
            self.insert_exist_keys(keys, values)

    def insert_exist_keys(self, keys: Tensor, values: Tensor) -> Tensor:
        """Set the values of the keys that the table has. Returns uint8 `[N]`: 1 for each of the others."""
        self._check(keys, values)
        rows, places, missing = self._find(keys)
        last = places.new_full(self._keys.shape, -1).scatter_reduce_(0, places, rows, "amax")
        self._values[places] = values.detach()[last[places]]
        return missing.to(torch.uint8)

    def query(self, keys: Tensor, values: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each key's value, and whether the key is missing. A missing key leaves `values` as it is, or 0."""
        self._check(keys, values)
        rows, places, missing = self._find(keys)
        values = self._values.new_zeros(len(keys)) if values is None else values
        values[rows] = self._values[places]
        return values, missing

    def assign_arange_(self) -> Tensor:
        """Number the keys from 0, as their values. Returns int64 `[1]`: how many there are."""
        if self.value_dtype not in _INTEGERS:
            raise OptionError(
                f"value_dtype is {self.value_dtype}.", "Number the keys of a table of integers."
            )
        torch.arange(len(self._keys), out=self._values)
        return torch.tensor([len(self._keys)], device=self._keys.device)

    def items(self, max_size: int = -1) -> tuple[Tensor, Tensor, Tensor]:
        """Copies of the keys and the values, and their number, int64 `[1]`. `max_size` limits a GPU's."""
        stop = None if self.is_cpu or max_size < 0 else max_size
        keys, values = self._keys[:stop].clone(), self._values[:stop].clone()
        return keys, values, torch.tensor([len(keys)], device=keys.device)

    def _find(self, keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The rows of the keys that the table has, their places in it, and which keys it lacks."""
        keys = keys.contiguous()
        places = torch.searchsorted(self._keys, keys)
        missing = places == torch.searchsorted(self._keys, keys, right=True)
        rows = (~missing).nonzero()[:, 0]
        return rows, places[rows], missing

    def _check(self, keys: Tensor, values: Tensor | None) -> None:
        for name, given, own in (("keys", keys, self._keys), ("values", values, self._values)):
            if given is not None and (given.shape, given.dtype, given.device) != (
                (keys.numel(),),
                own.dtype,
                own.device,
            ):
                raise DataError(
                    f"The {name} are {given.dtype} of the shape {list(given.shape)}, on {given.device}.",
                    f"Give {own.dtype} [N] on {own.device}, with one value for each key.",
                )
