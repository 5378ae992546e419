"""The documented limits, and refusals that give the numbers."""

from collections.abc import Sequence
from math import prod

from voxtool.core.errors import LimitError, Wording

MAX_ROWS = 2**31 - 1
MAX_EXTENT = 2**31 - 1
MAX_CELLS = 2**63 - 1
MAX_OFFSETS = 4096
MAX_DIMS = 4
MAX_CHANNELS = 2**27
USE_LESS_MEMORY = Wording(
    "Split the input, as the command `voxtool batch --tile` does, or use more memory.",
    "Cut a large scene into tiles with `voxtool batch --tile` or `voxtool infer --tile`, or use more memory.",
)
"""The remedy for running out of host memory."""


def format_bytes(count: float) -> str:
    """A size such as `1.5 GiB`."""
    if count > 10**30:  # Soon too large for a float.
        return "over 10**30 bytes"
    for unit in ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB"):
        if count < 1024 or unit == "PiB":
            break
        count /= 1024
    return f"{count:,.0f} bytes" if unit == "bytes" else f"{count:,.1f} {unit}"


def format_shape(shape: Sequence[int]) -> str:
    """A grid such as `41 x 1600 x 1408`."""
    return " x ".join(map(str, shape))


def check_rows(rows: int, what: str = "rows") -> None:
    """Refuse more rows than int32 can number."""
    if rows > MAX_ROWS:
        raise LimitError(f"{rows:,} {what} exceed the limit of {MAX_ROWS:,} (2**31 - 1).", "Split the input.")


def check_grid(extents: Sequence[int], what: str = "grid") -> None:
    """Refuse a grid, batch axis included, whose cells cannot be numbered."""
    if prod(extents) <= MAX_CELLS and max(extents, default=0) <= MAX_EXTENT:
        return
    if max(extents, default=0) > 10**30:  # A tiny voxel size gives hundreds of digits.
        extents, problem = (), f"has an axis of over 10**30 cells; the limit is {MAX_EXTENT:,} (2**31 - 1)"
    elif max(extents, default=0) > MAX_EXTENT:
        problem = f"has an axis of {max(extents):,} cells; the limit is {MAX_EXTENT:,} (2**31 - 1)"
    else:
        problem = f"has {prod(extents):,} cells; the limit is 2**63 - 1"
    raise LimitError(
        f"The {f'{what} {format_shape(extents)}'.strip()} {problem}.",
        "Use larger voxels or a smaller grid, or move the coordinates towards zero.",
    )
