"""The coordinates of a dense array's nonzero cells."""

from voxtool.backends.arrays import operands
from voxtool.backends.dispatch import backend_of
from voxtool.core.arguments import check_addressable, flag, whole_number
from voxtool.core.dtypes import check_dtype
from voxtool.core.errors import DataError
from voxtool.core.results import Array, Nonzero

MAX_RANK = 9


def nonzero(array: Array, *, values: bool = False, count: int | None = None) -> Nonzero:
    """List the nonzero cells, as int64 rows `[count, rank]` in row-major order.

    NaN and subnormals count, -0.0 does not, and a complex cell counts if either part does.

    Args:
        array: Bools, integers, floats or complex numbers, of rank 0 to 9. It may have over 2**32 cells.
        values: Also return the cells, as `features` `[count]` of the array's dtype.
        count: Return exactly this many rows, without waiting for the GPU. Missing rows are -1, with value 0.
    """
    values = flag("values", values)
    if count is not None:
        count = whole_number("count", count, 0)
    with operands(array) as (array,):
        check_dtype(array, "The array")
        if array.ndim > MAX_RANK:
            raise DataError(f"The array has rank {array.ndim}; the limit is {MAX_RANK}.", "Merge some axes.")
        if count:
            check_addressable(count * (8 * array.ndim + array.itemsize), f"A list of {count:,} cells")
        coords, cells = backend_of(__name__, array).nonzero(array, values, count)
    return Nonzero(coords=coords, features=cells, shape=array.shape)
