"""netCDF's and CF's packed values: a scale, an offset, and the stored numbers that mean "no value"."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from voxtool.core.errors import FileError
from voxtool.core.geometry import Shape

ATTRIBUTES = (
    *("scale_factor", "add_offset", "_FillValue", "missing_value"),
    *("valid_min", "valid_max", "valid_range", "_Unsigned"),
)
_MARKS = ("_FillValue", "missing_value")
_NETCDF_FILLS = {"f4": 15 * 2.0**119, "f8": 15 * 2.0**119, "i2": -32767, "u2": 65535, "i4": -(2**31) + 1}
"""What netCDF stores for a missing value where a variable has no `_FillValue`."""


@dataclass(frozen=True)
class Packing:
    """How the stored numbers of one array, or of one field of its records, become values."""

    stored: np.dtype
    """The stored type, made unsigned where `_Unsigned` says so."""
    dtype: np.dtype
    """The values' type. Integers that are not scaled become float64 only where one is missing."""
    scale: np.ndarray | None
    offset: np.ndarray | None
    """These two have the array's shape, or none."""
    fills: tuple[np.ndarray, ...]
    valid: tuple[Any, Any]
    """The least and the greatest number that is a value. Either may be None."""
    is_range_unpacked: bool

    def unpack(self, numbers: np.ndarray, part: Any = ..., missing: float | None = np.nan) -> np.ndarray:
        """The values of `numbers`, which are `part` of the array. With no `missing`, fills are kept."""
        values = numbers = numbers.view(self.stored)
        with np.errstate(all="ignore"):
            if self.scale is not None and self.offset is not None:
                scale, offset = (each[part] if each.ndim else each for each in (self.scale, self.offset))
                values = np.asarray(numbers.astype(self.dtype) * scale + offset)
            if missing is None:
                return values
            absent = np.zeros(numbers.shape, bool)
            for fill in self.fills:
                absent |= np.isnan(numbers) if np.isnan(fill) else numbers == fill
            for is_outside, bound in zip((np.less, np.greater), self.valid, strict=True):
                if bound is not None:
                    absent |= is_outside(values if self.is_range_unpacked else numbers, bound)
        return np.where(absent, missing, values) if absent.any() else values


@dataclass(frozen=True)
class RecordPacking:
    """The packing of each numeric field of an array of records."""

    dtype: np.dtype
    fields: dict[str, Packing]

    def unpack(self, records: np.ndarray, part: Any = ..., missing: float | None = np.nan) -> np.ndarray:
        """As `Packing.unpack`."""
        values = np.empty(records.shape, self.dtype)
        for name in self.dtype.names or ():
            packing = self.fields.get(name)
            values[name] = packing.unpack(records[name], part, missing) if packing else records[name]
        return values


class _Attributes:
    """The packing attributes of the dataset at `path`, as arrays of numbers."""

    def __init__(self, path: str, found: dict[str, Any]) -> None:
        self.path, self.found = path, found

    def wrong(self, name: str, problem: str) -> FileError:
        cause = f"The {name} of {self.path} {problem}, so its values cannot be worked out."
        return FileError(cause, "Correct that attribute, or save the values unpacked.")

    def numbers(self, name: str) -> np.ndarray:
        """A flat array, which is empty if there is no such attribute. Some writers store numbers as text."""
        values = np.ravel(self.found.get(name, []))
        try:
            return values if values.dtype.kind in "iuf" else values.astype(float)
        except (ValueError, TypeError):
            if name in _MARKS and values.dtype.kind in "SUO":  # No stored number equals a word such as NA.
                return np.empty(0)
            raise self.wrong(name, "is not a number") from None

    def factor(self, name: str, neutral: int, shape: Shape) -> np.ndarray:
        """One number, or one for each column of an array of `shape`, whichever way round that lies."""
        values = self.numbers(name)
        if not np.isfinite(values).all() or (neutral and not values.all()):
            raise self.wrong(name, f"is {values.tolist()[:4]}")
        if len(values) <= 1 or (values == values[0]).all():
            return np.asarray(values[0] if len(values) else np.float32(neutral))
        if len(shape) > 1 and len(values) in shape[-2:]:
            return values if len(values) == shape[-1] else values[:, None]
        raise self.wrong(name, f"has {len(values)} numbers, and not one for each column")

    def of_field(self, names: tuple[str, ...], field: str) -> "_Attributes":
        """A list or a record has a number for each field. A single number is for all of them."""
        own = dict(self.found)
        for name in own.keys() - {"valid_range"}:
            values = np.ravel(own[name])
            if field in (values.dtype.names or ()):
                own[name] = values[field]
            elif len(values) == len(names):
                own[name] = values[names.index(field)]
        return _Attributes(self.path, own)


def _as_stored(numbers: np.ndarray, declared: np.dtype, stored: np.dtype) -> list[np.ndarray]:
    """Attributes' numbers as the array would hold them: a double's -999.9 is not a single's."""
    with np.errstate(all="ignore"):
        pairs = zip(numbers, numbers.astype(declared).view(stored), strict=True)
    is_float, is_recast = stored.kind == "f", declared != stored
    return [cast if is_float or (is_recast and number < 0) else number for number, cast in pairs]


def _packing(attributes: _Attributes, declared: np.dtype, shape: Shape, is_netcdf: bool) -> Packing:
    stored = declared = declared.newbyteorder("=")
    if declared.kind == "i" and "true" in str(attributes.found.get("_Unsigned")).lower():
        stored = np.dtype(f"u{declared.itemsize}")
    scale, offset = attributes.factor("scale_factor", 1, shape), attributes.factor("add_offset", 0, shape)
    is_scaled = bool((scale != 1).any() or offset.any())
    fills = attributes.numbers("_FillValue")
    if is_netcdf and not len(fills) and (is_scaled or stored.kind == "f"):
        fills = np.ravel(_NETCDF_FILLS.get(declared.str[1:], []))
    marks = (fills, attributes.numbers("missing_value"))
    both = attributes.numbers("valid_range")
    bounds = (both[:1], both[1:2]) if len(both) == 2 else map(attributes.numbers, ("valid_min", "valid_max"))
    low, high = bounds
    # A range is of the stored numbers, unless it has the type of the values.
    is_unpacked = (
        is_scaled and stored.kind != "f" and any(len(n) and n.dtype.kind == "f" for n in (low, high))
    )
    least, greatest = (_as_stored(n, declared, stored)[0] if len(n) == 1 else None for n in (low, high))
    found = tuple(fill for numbers in marks for fill in _as_stored(numbers, declared, stored))
    packing = Packing(stored, stored, None, None, found, (least, greatest), is_unpacked)
    if not is_scaled:
        return packing
    # The values have the scale's type, but an offset may be a map coordinate, which a single cannot hold.
    is_single = scale.dtype == np.float32 and np.can_cast(stored, np.float32) and not offset.any()
    dtype = np.dtype(np.float32 if is_single else np.float64)
    scale, offset = (np.broadcast_to(n.astype(dtype), shape if n.ndim else ()) for n in (scale, offset))
    return replace(packing, dtype=dtype, scale=scale, offset=offset)


def find_packing(
    path: str, attribute: Callable[[str], Any], dtype: np.dtype, shape: Shape, is_netcdf: bool
) -> Packing | RecordPacking | None:
    """The packing of the dataset at `path`, if it has one. `attribute` gives one as stored, or None."""
    found = {name: value for name in ATTRIBUTES if (value := attribute(name)) is not None}
    if not (found or is_netcdf) or not (dtype.names or dtype.kind in "iuf"):
        return None
    attributes = _Attributes(path, found)
    if not dtype.names:
        return _packing(attributes, dtype, shape, is_netcdf)
    fields, types = {}, []
    for name in dtype.names:
        kind = dtype[name].base
        if kind.kind in "iuf":
            packing = fields[name] = _packing(attributes.of_field(dtype.names, name), kind, (), False)
            may_be_missing = packing.fills or packing.valid != (None, None)
            kind = np.dtype(float) if may_be_missing and packing.dtype.kind != "f" else packing.dtype
        types.append((name, kind, dtype[name].shape))
    return RecordPacking(np.dtype(types), fields)
