"""From `FixedTables` to the arrays of whole rulebooks, in any layout."""

from math import prod

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.compiler import KernelSpec
from voxtool.backends.cuda.occupancy import Buffers
from voxtool.backends.cuda.structs import read_struct
from voxtool.core.results import Array
from voxtool.ops.rulebook.cuda.fixed import Buffer, FixedTables
from voxtool.ops.rulebook.padded import padded_arrays

ORDER = KernelSpec("ops/rulebook/cuda/kernels/ordering.cu", "order_masks")
LIST = KernelSpec("ops/rulebook/cuda/kernels/listing.cu", "list_table")
_THREADS = 512
_MOST_TABLES = 32


class FixedLayouts:
    """For a table, a layer needs both tables, `mask` and, if inverted, `mask_bwd`; else only the tables."""

    def __init__(self, buffers: Buffers, layout: str) -> None:
        self._buffers, self._layout = buffers, layout
        self._kernel = runtime.loaded(ORDER if layout == "table" else LIST)
        self._blocks = self._kernel.cooperative_blocks(_THREADS)
        self._totals = buffers.scratch(1024 * self._blocks)
        self._tables: list[tuple[bytes, int]] = []
        self._launches: list[bytes] = []

    def add(self, layer: FixedTables, inverse: bool) -> dict[str, Array]:
        """The arrays of a layer's rulebook, or of its inverse."""
        source, target = (layer.target, layer.source) if inverse else (layer.source, layer.target)
        made = {"coords": source.buffer}
        if self._layout != "paddle":
            made["out_indices"] = target.buffer
        if self._layout == "table":
            tables = (
                (layer.pair_bwd, layer.pair_fwd, layer.mask_bwd)
                if inverse
                else (layer.pair_fwd, layer.pair_bwd, layer.mask)
            )
            made.update(zip(("pair_fwd", "pair_bwd", "mask"), tables, strict=True))
        sizes = layer.volume, source.rows.capacity, target.rows.capacity, len(source.extents)
        for name, (shape, dtype, padding) in padded_arrays(self._layout, *sizes).items():
            if name not in made:
                made[name] = (
                    made["counter"]
                    if name == "pair_num"
                    else Buffer(*self._buffers.array(shape, dtype, padding))
                )
        (self._add_table if self._layout == "table" else self._add_lists)(layer, inverse, made)
        return {name: buffer.array for name, buffer in made.items()}

    def _add_table(self, layer: FixedTables, inverse: bool, made: dict[str, Buffer]) -> None:
        rows = (layer.source if inverse else layer.target).rows
        table = read_struct(ORDER.path, "MaskedTable").pack(
            rows=rows.count,
            mask=made["mask"].address,
            order=made["mask_argsort"].address,
            spare=self._buffers.scratch(4 * rows.capacity),
            counter=made["counter"].address,
            offsets=made["offsets"].address,
            volume=layer.volume,
        )
        if not self._tables or len(self._tables) == min(_MOST_TABLES, self._blocks):
            self._tables = []
            self._launches.append(b"")
        self._tables.append((table, runtime.blocks_for(layer.volume, 8)))
        tables, passes = zip(*self._tables, strict=True)
        state = self._buffers.grid_state
        self._launches[-1] = self._kernel.pack(
            tables=tables, count=len(tables), passes=max(passes), state=state, totals=self._totals
        )

    def _add_lists(self, layer: FixedTables, inverse: bool, made: dict[str, Buffer]) -> None:
        source, target = (layer.target, layer.source) if inverse else (layer.source, layer.target)
        paddle, lined = self._layout == "paddle", self._layout == "spconv"
        address, array = made["pair" if lined else "rulebook"]
        *_, inputs, outputs = (address + 4 * prod(array.shape[1:]) * line for line in range(len(array)))
        lists = {
            "columns": outputs if inverse else inputs,
            "entries": inputs if inverse else outputs,
            "numbers": address if paddle else 0,
            "line": source.rows.capacity if lined else 0,
            "counter": made["counter"].address,
            "offsets": self._buffers.scratch(8 * (layer.volume + 1), 0)
            if paddle
            else made["offsets"].address,
            "short_offsets": made["offsets"].address if paddle else 0,
        }
        listing = self._kernel.pack(
            table=layer.pair_bwd.address,
            volume=layer.volume,
            width=layer.source.rows.capacity,
            columns=layer.source.rows.count,
            inputs=source.rows.count,
            outputs=target.rows.count,
            lists=read_struct(LIST.path, "Lists").pack(**lists),
            out_rows=target.buffer.address,
            out_columns=made["out_indices"].address if paddle else 0,
            capacity=target.rows.capacity,
            dims=len(target.extents),
            state=self._buffers.grid_state,
        )
        self._launches.append(listing)

    def enqueue(self, on: int) -> None:
        """Finish every rulebook, once all the chain's work is done."""
        for arguments in self._launches:
            self._kernel.launch(self._blocks, _THREADS, on, arguments, True)
