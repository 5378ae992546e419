"""How the CUDA kernels walk a geometry: the constants that geometry.cuh is compiled with. Needs no GPU."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from math import gcd, prod

from voxtool.core.geometry import Geometry, Shape

SURVEY_SOURCE = "ops/rulebook/cuda/kernels/survey.cu"
STAGE_SOURCE = "ops/rulebook/cuda/kernels/stage.cu"
EMIT_SOURCE = "ops/rulebook/cuda/kernels/emit.cu"
FIXED_SOURCE = "ops/rulebook/cuda/kernels/fixed.cu"
SEARCH_SOURCE = "ops/rulebook/cuda/kernels/search.cu"

TILE = 512
"""Input rows per block."""
FIXED_THREADS = 128
"""The same for the tables of fixed buffers, whose small levels should still fill the GPU."""
SURVEY_BLOCKS = 2
EMIT_BLOCKS = 2
LIST_BLOCKS = 3
SINGLE_PAIR_EMIT_BLOCKS = 4
"""Blocks per multiprocessor, which limit the registers. A submanifold's lists and single pairs need few."""
SHARED_OVERLAP = 2
"""The overlap of indexes that layers share. It serves submanifold kernels up to 5 wide."""
_LONGEST_RUN = 17
_MOST_RUNS = 9
"""More lookups in flight would spill registers."""
_MOST_KEPT_LEAVES = 4
_MOST_STAGED_BYTES = 160
"""Per row: enough for 5 x 5 x 5. Staging larger kernels could take more memory than their result."""
_MOST_NOTED_BYTES = 260
"""The same for notes: enough for 7 x 7 x 7."""


@dataclass(frozen=True)
class Walk:
    """See geometry.cuh for runs, groups and overlaps."""

    defines: str
    overlap: int
    marks_per_row: int
    """The most leaves that one input row can touch."""
    kept_leaves: int
    """The entries per row in `Layer::leaf_of`."""
    staged_bytes: int
    """The size of one row's records in staging.cuh, or 0 for a layer that is never staged."""
    noted_bytes: int
    """The same for its notes in notes.cuh."""
    groups: int
    """Of offsets."""
    offsets: int
    """Those that it walks. For a `searched` geometry, they are not the layer's."""


@lru_cache(maxsize=256)
def plan_walk(geometry: Geometry, keep_index: bool) -> Walk:
    """`keep_index` gives a strided or transposed layer's index the overlap that a submanifold layer needs.

    The walk of a `searched` geometry only finds its outputs.
    """
    if floors := geometry.mode == "parent" and geometry.searched:
        geometry = Geometry.create(geometry.dims, 1, geometry.stride)
    mode = "regular" if geometry.mode == "parent" else geometry.mode
    kernel, stride, dilation, offsets = (
        geometry.kernel,
        geometry.stride,
        geometry.dilation,
        prod(geometry.kernel),
    )
    steps = [s // gcd(s, d) if mode == "regular" else 1 for s, d in zip(stride, dilation, strict=True)]
    consecutive = stride[-1] % dilation[-1] == 0 if mode == "regular" else dilation[-1] == 1
    taps = kernel[-1] if consecutive and kernel[-1] <= _LONGEST_RUN and not geometry.cross else 1

    all_runs = offsets // taps
    # Where several groups are needed anyway, smaller ones mostly fit a staged record of 8 words.
    most_runs = _MOST_RUNS if all_runs <= _MOST_RUNS else _MOST_RUNS - 1
    groups = -(-all_runs // min(most_runs, 32 // taps))
    runs = -(-all_runs // groups)

    choices = [-(-k // step) for k, step in zip(kernel, steps, strict=True)]
    slots = prod(choices[:-1] if taps == kernel[-1] else choices)
    if mode == "submanifold":
        overlap, slots = max(SHARED_OVERLAP, taps // 2), 1
    else:
        overlap = SHARED_OVERLAP if keep_index else 0
    may_spill = overlap > 0 or (taps > 1 and choices[-1] > 1)

    keeps_leaves = mode == "submanifold" or (
        mode == "regular"
        and groups == 1
        and taps == kernel[-1]
        and slots <= _MOST_KEPT_LEAVES
        and not geometry.cross
    )
    single_pair = mode == "regular" and groups == prod(choices) == 1
    staged_words = 8 if runs < 8 else 16
    staged_bytes, noted_bytes = 4 * staged_words * groups, 4 * (runs + 1) * groups
    searches = mode == "submanifold" and offsets > 1
    staged_bytes *= searches and staged_bytes <= _MOST_STAGED_BYTES
    noted_bytes *= searches and noted_bytes <= _MOST_NOTED_BYTES

    spans = (d * k for k, d in zip(kernel, dilation, strict=True))
    constants = {
        "DIMS": geometry.dims,
        "MODE": mode.upper(),
        "KERNEL": kernel,
        "STRIDE": stride,
        "PADDING": geometry.padding,
        "DILATION": dilation,
        "TAP_STEP": tuple(steps),
        "FLOORS": int(floors),
        "CROSS": int(geometry.cross),
        "OFFSETS": offsets,
        "TAPS": taps,
        "RUNS": runs,
        "SLOTS": slots,
        "OVERLAP": overlap,
        "MAY_SPILL": int(may_spill),
        "KEEPS_LEAVES": int(keeps_leaves),
        "STAGED_WORDS": staged_words,
        "Position": "u32" if max(*spans, *geometry.padding, *stride) < 2**28 else "u64",
        "TILE": TILE,
        "FIXED_THREADS": FIXED_THREADS,
        "SURVEY_BLOCKS": SURVEY_BLOCKS,
        "LIST_BLOCKS": LIST_BLOCKS,
        "EMIT_BLOCKS": SINGLE_PAIR_EMIT_BLOCKS if single_pair else EMIT_BLOCKS,
    }
    marks, kept = slots * (1 + may_spill), slots * keeps_leaves
    return Walk(as_defines(constants), overlap, marks, kept, staged_bytes, noted_bytes, groups, offsets)


@lru_cache(maxsize=256)
def search_defines(geometry: Geometry) -> str:
    """The constants of search.cu."""
    is_run = not geometry.cross and (geometry.kernel[-1] - 1) * geometry.dilation[-1] <= 2 * SHARED_OVERLAP
    constants = {
        "KERNEL": geometry.kernel,
        "STRIDE": geometry.stride,
        "PADDING": geometry.padding,
        "DILATION": geometry.dilation,
        "CROSS": int(geometry.cross),
        "Position": "i64",  # Onto given cells, a cell times the stride may need more than 32 bits.
        "IS_TRANSPOSED": int(geometry.mode == "transposed"),
        "OFFSETS": geometry.volume,
        "TAPS": geometry.kernel[-1] if is_run else 1,
    }
    return lookup_defines(geometry.dims) + as_defines(constants)


@cache
def lookup_defines(dims: int) -> str:
    """The constants of lookup.cuh."""
    return as_defines({"DIMS": dims, "OVERLAP": SHARED_OVERLAP})


def as_defines(constants: Mapping[str, object]) -> str:
    """A line of C for each. A tuple becomes a list."""
    return "".join(
        f"#define {name} {', '.join(map(str, value)) if isinstance(value, tuple) else value}\n"
        for name, value in constants.items()
    )


def emit_name(layout: str, wide: bool) -> str:
    """The instantiation of `emit_layout` for a layout, for `counts`, or for the `outputs` alone."""
    return f"emit_layout<{layout.upper()}, {'i64' if wide and layout == 'paddle' else 'int'}>"


def leaf_strides(extents: Shape, overlap: int) -> list[int]:
    """The number of leaves in a grid, and then how far a leaf's id moves along each column but the last."""
    in_leaves = (*extents[:-1], -(-extents[-1] // (32 - 2 * overlap)))
    return [prod(in_leaves[column:]) for column in range(len(extents))]


@cache
def centre_only(dims: int) -> Geometry:
    """The layer whose survey does nothing but check and index its rows."""
    return Geometry.create(dims, 1, subm=True)
