"""The dtypes that features and dense arrays may have."""

from typing import Any

import numpy as np

from voxtool.core.errors import DataError, OptionError
from voxtool.core.extras import require

DTYPE_NAMES = (
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)
_KINDS = {np.dtype(name): np.dtype(name).kind for name in DTYPE_NAMES if name != "bfloat16"}
_BY_NAME = {dtype.name: dtype for dtype in _KINDS}


def bfloat16() -> np.dtype:
    """The bfloat16 dtype, which NumPy lacks."""
    return np.dtype(require("ml_dtypes", "bfloat16", "bfloat16 data").bfloat16)


def is_bfloat16(dtype: np.dtype) -> bool:
    """Whether `dtype` is bfloat16. This needs no extra."""
    return dtype.type.__name__ == "bfloat16"


def kind_of(dtype: np.dtype) -> str:
    """NumPy's letter for the kind (`b`, `i`, `u`, `f` or `c`; bfloat16 is `f`), or "" if unsupported."""
    return _KINDS.get(dtype) or ("f" if is_bfloat16(dtype) else "")


def real_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype of a complex number's parts; any other dtype itself."""
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def native(array: np.ndarray) -> np.ndarray:
    """`array` in this machine's byte order. NumPy overlooks the fields that are arrays themselves."""
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def check_dtype(array: Any, what: str, kinds: str = "biufc") -> None:
    """Refuse an array, called `what`, whose dtype is not a supported one of these kinds."""
    if array is None:
        raise DataError(f"{what} must be an array, not None.", "Give an array or a list.")
    kind = kind_of(dtype := array.dtype)
    if not kind or kind not in kinds:
        wanted = {"iu": "integers", "iuf": "real numbers", "biuf": "real numbers"}.get(kinds, "numbers")
        raise DataError(f"{what} must hold {wanted} of a standard type, not {dtype}.", "Convert them first.")


def parse_dtype(value: Any) -> np.dtype:
    """The supported dtype that a name, a NumPy type or a torch dtype stands for."""
    if type(value) is str and value in _BY_NAME:
        return _BY_NAME[value]
    name = str(value).removeprefix("torch.")
    if name == "bfloat16":
        return bfloat16()
    try:
        dtype = np.dtype(name if name in DTYPE_NAMES else value)
    except (TypeError, ValueError, SyntaxError):
        dtype = np.dtype(object)
    if not kind_of(dtype):
        raise OptionError(f"Unknown dtype {value!r}.", f"Use one of {', '.join(DTYPE_NAMES)}.")
    return dtype


def float_dtype(*arrays: Any) -> np.dtype:
    """The widest float type among the arrays, or float64 if none has one."""
    floats = {array.dtype for array in arrays if kind_of(array.dtype) == "f"}
    if len(floats) == 1:
        return floats.pop()
    return np.dtype(np.float32 if floats and np.dtype(np.float64) not in floats else np.float64)


def sum_type(dtype: str) -> str:
    """The type in which floats of this type are added and multiplied."""
    return "float64" if dtype == "float64" else "float32"
