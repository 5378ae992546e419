"""One rulebook's memory on the GPU, and the launches that fill it. Nothing here waits."""

from collections.abc import Collection
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from voxtool.backends.cuda.rank_index import ID_BYTES, IndexSizes
from voxtool.backends.cuda.streams import Stream
from voxtool.core.geometry import Shape
from voxtool.core.results import Array
from voxtool.ops.rulebook.checks import check_paddle_offsets
from voxtool.ops.rulebook.cuda.plan import OUTCOME_BYTES, STARTS_AT, Plan, aligned, plan_survey
from voxtool.ops.rulebook.cuda.walk import TILE
from voxtool.ops.rulebook.level import Level

UNSORTED, OUTSIDE, DUPLICATES, TOO_LARGE, INDEXED = 1, 2, 4, 8, 16
"""`Flag` in layer.cuh."""
FAULTS = OUTSIDE | DUPLICATES | TOO_LARGE

STAGE_FROM_ROWS = DEAL_FROM_ROWS = 1 << 21
"""About where the index of a surface outgrows the cache. Below it, staging costs as much as it saves."""
_TALLY_BYTES = 128
"""For each tile and group, as in tallies.cuh."""
_GUESS = 0.75, 1.2
"""How far off a guess may be. A wider range would hit more often, and waste more memory."""
_MOST_LISTING_BLOCKS = 512
_INT32, _UINT32, _INT64 = np.dtype(np.int32), np.dtype(np.uint32), np.dtype(np.int64)


class Findings(NamedTuple):
    """As in layer.cuh."""

    flags: int = 0
    outputs: int = 0
    first_leaf: int = 0
    end_leaf: int = 0
    unpaired: int = 0
    claim_words: int = 0
    pairs: int = 0


@dataclass(slots=True)
class LevelIndex:
    """A level's rank index, which submanifold layers of the same overlap share."""

    overlap: int
    packed: bytes
    row_of: int
    memory: Any
    flags: int = 0
    """Once it is built, `INDEXED`, and `UNSORTED` if the level's rows are."""


class Workspace:
    """Making it allocates the survey's scratch. The survey writes `Findings` at the address `findings`.

    With 0 for that, they stay on the GPU. Arrays named in `without` are not made: any of a table's `offsets`,
    `mask` and `pair_bwd`. Only CuPy's own stream can make the offsets.
    """

    def __init__(
        self, plan: Plan, level: Level, stream: Stream, findings: int, without: Collection[str] = ()
    ) -> None:
        self._plan, self._level, self._stream, self._without = plan, level, stream, without
        self._pending: list[tuple[str, Any, Shape, np.dtype]] = []
        self._arrays: dict[str, Array] = {"out_indices": level.coords}
        self.rows = rows = level.coords.shape[0]
        index = level.index
        self._tiles = tiles = (rows + TILE - 1) // TILE
        indexed = index is not None and plan.subm and index.overlap == plan.walk.overlap
        in_order = index.flags == INDEXED if indexed else plan.expects_order
        noted = plan.takes_notes and not in_order and rows < STAGE_FROM_ROWS
        self._blocks, notes, scratch = plan_survey(plan, tiles, indexed, noted, stream.shares_gpu)
        size, sizes, nodes, ids, per_row, leaf_of = scratch
        base, self._memory = stream.scratch(size)
        ids, row_of, self._claims = (0, base + per_row, 0) if plan.subm else (base + ids, 0, base + per_row)
        staging, self._stage = plan.unstaged, None
        if rows >= STAGE_FROM_ROWS and plan.stage and not in_order:
            (staging, ids), self._stage = self._staging(sizes), plan.stage
        if sizes:
            # A later layer that shares this index never reads its ids, so they may go with the staging.
            index = LevelIndex(plan.walk.overlap, sizes.at(base + nodes, ids), row_of, self._memory)
        self.index: LevelIndex = index
        self._layer = plan.pack_layer(  # With over 15 keywords, Python would pass them slowly, in a dict.
            coords=stream.address(level.coords),
            rows=rows,
            tiles=tiles,
            known=index.flags,
            state=stream.grid_state,
            findings=findings or base + OUTCOME_BYTES,
            outcome=base,
            starts=base + STARTS_AT,
            leaf_of=leaf_of and base + leaf_of,
            claims=self._claims,
            notes=notes and base + notes,
            staging=staging,
            index=index.packed,
            row_of=index.row_of,
        )

    def _staging(self, sizes: IndexSizes | None) -> tuple[bytes, int]:
        """Room for rows that may be unsorted, and the address of the index's ids, if they are to be dealt."""
        plan, (rows, columns) = self._plan, self._level.coords.shape
        records, voxels = plan.walk.staged_bytes * rows, 4 * rows * columns
        tallies = aligned(_TALLY_BYTES * plan.walk.groups * self._tiles)
        if not sizes or rows < DEAL_FROM_ROWS:
            base, self._records = self._stream.scratch(tallies + records)
            return plan.pack(
                "Staging", tallies=base, records=base + tallies, dealt=0, dealt_from=0, ranked=0
            ), 0
        # The ids follow the dealt voxels and their rows, and the records later overwrite all three.
        ids = aligned(voxels + 4 * rows)
        ranked = aligned(max(records, ids + ID_BYTES * (sizes.capacity - sizes.top_size)))
        base, self._records = self._stream.scratch(tallies + ranked + voxels)
        first = base + tallies
        return plan.pack(
            "Staging",
            tallies=base,
            records=first,
            dealt=first,
            dealt_from=first + voxels,
            ranked=first + ranked,
        ), first + ids

    def enqueue_survey(self) -> None:
        """Launch what checks the rows and counts the result. Meanwhile, make what every layout has."""
        plan, stream, on = self._plan, self._stream, self._stream.handle
        plan.survey.launch(self._blocks, TILE, on, self._layer, True)
        if stage := self._stage:
            stage.launch(min(self._tiles, stage.cooperative_blocks(TILE)), TILE, on, self._layer, True)
        arrays, volume = self._arrays, plan.volume
        if "offsets" in self._without:
            (self._counter, arrays["counter"]), self._offsets = stream.empty((volume,), _INT32), 0
            return
        # One allocation holds both, since each takes a fortieth of a small rulebook's time.
        self._offsets, memory = stream.scratch(12 * volume + 8)
        self._counter = self._offsets + 8 * volume + 8
        arrays["counter"] = stream.array((volume,), _INT32, memory + (8 * volume + 8))
        if plan.layout == "paddle":
            arrays["offsets"] = stream.array((volume,), _INT32, memory)
        else:
            arrays["offsets"] = stream.array((volume + 1,), _INT64, memory)

    def enqueue_emit(self, found: tuple[int, ...], fewest_pairs: int = 0) -> None:
        """Reserve the result, and launch what writes it. Where `plan.size_known`, nothing need be `found`."""
        plan, level, reserve = self._plan, self._level, self._reserve
        layout, volume, rows, columns = plan.layout, plan.volume, self.rows, len(level.extents)
        _, outputs, first_leaf, end_leaf, unpaired, claim_words, pairs = found
        blocks = self._tiles
        out_indices = out_columns = pair_bwd = seen = unpaired_table = unpaired_slots = 0
        if plan.subm:
            outputs = rows
        else:
            blocks += min((end_leaf - first_leaf + TILE - 1) // TILE, _MOST_LISTING_BLOCKS)
            out_indices = reserve("out_indices", (outputs, columns), _INT32)
            if not level.checked:  # The rows are checked as they are written, which needs no index of them.
                unpaired_table, unpaired_slots = self._claims, 1 << (2 * unpaired).bit_length()
                if claim_words > rows:
                    unpaired_table, self._more_claims = self._stream.scratch(4 * claim_words)
                    self._stream.fill(unpaired_table, 4 * claim_words)
                seen = unpaired_table + 4 * unpaired_slots

        if layout == "pairs":
            values = reserve("rulebook", (2, pairs), _INT32)
        elif layout == "table":
            values = reserve("pair_fwd", (volume, outputs), _INT32, None if plan.subm else 0xFF)
            if not (plan.subm or level.checked):  # The mask is what finds duplicates.
                self._without = set(self._without) - {"mask"}
            seen = reserve("mask", (outputs, (volume + 31) // 32), _UINT32, None if plan.subm else 0)
            pair_bwd = 0 if plan.subm else reserve("pair_bwd", (volume, rows), _INT32, 0xFF)
        elif layout == "spconv":
            values = reserve("pair", (2, volume, rows), _INT32, 0xFF)
        elif layout == "counts":
            values = reserve("counts", (2, level.batch_size), _INT64, 0)
        elif layout == "outputs":  # No block takes rows.
            values, blocks = 0, max(blocks - self._tiles, 1)
        else:
            check_paddle_offsets(pairs)
            values = reserve("rulebook", (3, pairs), _INT64 if level.wide else _INT32)
            out_columns = reserve("out_columns", (columns, outputs), _INT64 if level.wide else _INT32)
        emit = plan.emit.pack(
            layer=self._layer,
            counter=self._counter,
            offsets=self._offsets,
            values=values,
            pair_bwd=pair_bwd,
            out_columns=out_columns,
            seen=seen,
            out_indices=out_indices,
            unpaired=unpaired_table,
            unpaired_slots=unpaired_slots,
            outputs=outputs,
            first_leaf=first_leaf,
            end_leaf=end_leaf,
            fewest_pairs=fewest_pairs,
            most_pairs=pairs,
        )
        plan.emit.launch(blocks, TILE, self._stream.handle, emit)

    def enqueue_guess(self, pairs: float) -> None:
        """Launch a submanifold's emit before the count is in. It writes if the pairs are about so many."""
        self._fewest, self._most = int(_GUESS[0] * pairs), int(_GUESS[1] * pairs)
        self.enqueue_emit((0, 0, 0, 0, 0, 0, self._most), self._fewest)

    def settle_guess(self, found: Findings) -> None:
        """Give the result its true size, and launch the emit again if the guess was too far off."""
        if self._fewest <= found.pairs <= self._most:
            self._arrays["rulebook"] = self._stream.array((2, found.pairs), _INT32, self._pending.pop()[1])
        else:
            self._pending.pop()
            self.enqueue_emit(found)

    def _reserve(self, name: str, shape: Shape, dtype: np.dtype, byte: int | None = None) -> int:
        if name in self._without:
            return 0
        address, owner = self._stream.reserve(shape, dtype)
        if byte is not None:
            self._stream.fill(address, prod(shape) * dtype.itemsize, byte)
        self._pending.append((name, owner, shape, dtype))
        return address

    def arrays(self) -> dict[str, Array]:
        """The result. Making its arrays takes time, so that waits until the emit is running."""
        for name, owner, shape, dtype in self._pending:
            self._arrays[name] = self._stream.array(shape, dtype, owner)
        return self._arrays
