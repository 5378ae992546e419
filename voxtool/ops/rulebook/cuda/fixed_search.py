"""The tables of a `searched` geometry in buffers of a fixed capacity. See fixed.py."""

from collections.abc import Collection

from voxtool.backends.cuda.compiler import KernelSpec
from voxtool.backends.cuda.occupancy import Buffers
from voxtool.core.geometry import Geometry
from voxtool.ops.rulebook.cuda.fixed import Buffer, FixedLayer, FixedLevel, FixedTables, layer_specs
from voxtool.ops.rulebook.cuda.plan import search_spec
from voxtool.ops.rulebook.cuda.search import Search, Side, cell_index_on
from voxtool.ops.rulebook.cuda.walk import SHARED_OVERLAP, centre_only


def search_specs(geometry: Geometry, changing_grid: bool) -> list[KernelSpec]:
    """The kernels of a `FixedSearch`."""
    finding = layer_specs(geometry, True, changing_grid)[:1] if geometry.finds_outputs else []
    return [*finding, layer_specs(centre_only(geometry.dims), False)[0], search_spec(geometry)]


class FixedSearch(FixedTables):
    """Its outputs are the level `onto`, its inputs, or a new level of this `capacity` and `true_extents`."""

    def __init__(
        self,
        buffers: Buffers,
        source: FixedLevel,
        geometry: Geometry,
        wanted: Collection[str],
        capacity: int = 0,
        true_extents: int = 0,
        onto: FixedLevel | None = None,
    ) -> None:
        self._surveys, target = [], onto or source
        if geometry.finds_outputs:
            self._surveys.append(FixedLayer(buffers, source, geometry, (), capacity, True, true_extents))
            target = self._surveys[0].target
        for level in (source, target):
            if SHARED_OVERLAP not in level.index:
                self._surveys.append(FixedLayer(buffers, level, centre_only(geometry.dims)))
        super().__init__(buffers, source, target, geometry, wanted)
        forward = _side(target, source, self.pair_fwd, self.mask)
        self._search = Search(geometry, forward, _side(source, target, self.pair_bwd, self.mask_bwd))

    def enqueue_survey(self, on: int) -> bool:
        for survey in self._surveys:
            survey.enqueue_survey(on)
        return True  # Even with none of its own, it reads what the surveys of two levels made.

    def enqueue_tables(self, on: int) -> None:
        self._search.enqueue(on)


def _side(own: FixedLevel, others: FixedLevel, table: Buffer, mask: Buffer) -> Side:
    index = others.index[SHARED_OVERLAP]
    packed = cell_index_on(others.extents)(
        index=index.packed, row_of=index.row_of, flags=index.outcome, occupancy=others.rows.count
    )
    width = own.rows.capacity if table.address or mask.address else 0
    return Side(packed, own.buffer.address, width, table.address, mask.address, occupancy=own.rows.count)
