"""A program's rulebooks, in buffers of a fixed capacity."""

from collections.abc import Iterator
from typing import Any

import torch

from voxtool.backends.cuda.occupancy import Buffers
from voxtool.core.geometry import Shape
from voxtool.ops.conv.cuda import plans
from voxtool.ops.rulebook.cuda.fixed import FixedChain, FixedStep
from voxtool.torch.engines.cuda import CudaEngine
from voxtool.torch.freezing.program import Convolution, Program


class FixedTables:
    """The tables as the convolution's kernels take them. Nothing allocates or waits once they are made."""

    def __init__(
        self, engine: CudaEngine, program: Program, extents: Shape, capacities: dict[int, int]
    ) -> None:
        inverted = {step.link for step in program.steps if isinstance(step, Convolution) and step.inverse}
        steps = [
            FixedStep(source, geometry, capacities.get(number + 1, 0), backward=number in inverted)
            for number, (source, geometry) in enumerate(program.links)
        ]
        self.buffers = Buffers(engine, len(capacities))
        self.chain = chain = FixedChain(self.buffers, extents, capacities[0], steps)
        self.levels = {
            level: chain.layers[level - 1].target if level else chain.input for level in capacities
        }
        self._engine, self._offsets = engine, [link.geometry.volume for link in program.links]
        self._identity = torch.arange(max(capacities.values()), dtype=torch.int32, device=engine.device)
        self._sorts: dict[tuple[int, bool], tuple[int, int]] = {}
        self._sorted: dict[tuple[int, bool], plans.TableView] = {}

    def identity(self, level: int) -> plans.TableView:
        """The table in which each row reads itself."""
        rows = self.levels[level].rows
        return plans.TableView(
            self._identity.data_ptr(), rows.capacity, rows.capacity, rows.capacity, 0, rows.count
        )

    def plain(self, link: int, inverse: bool) -> plans.TableView:
        """The table of a link, or of its inverse."""
        layer = self.chain.layers[link]
        inputs, outputs = (layer.source.rows, layer.target.rows)[:: -1 if inverse else 1]
        address = (layer.pair_bwd if inverse else layer.pair_fwd).address
        return plans.TableView(address, outputs.capacity, inputs.capacity, outputs.capacity, 0, outputs.count)

    def want_sorted(self, link: int, inverse: bool) -> None:
        """Have `enqueue` sort this table too."""
        if (link, inverse) not in self._sorts:
            result, scratch = plans.sort_bytes(self._offsets[link], self.plain(link, inverse).outputs)
            self._sorts[link, inverse] = self.buffers.scratch(result), self.buffers.scratch(scratch)

    def sorted(self, link: int, inverse: bool) -> plans.TableView:
        """The sorted table, once `enqueue` has passed its link."""
        return self._sorted[link, inverse]

    def enqueue(self, stream: Any) -> Iterator[int]:
        """Launch each link's work, and give its number."""
        for link, layer in enumerate(self.chain.layers):
            layer.enqueue_survey(stream.handle)
            layer.enqueue_tables(stream.handle)
            for key in ((link, False), (link, True)):
                if key in self._sorts:
                    table, offsets = self.plain(*key), self._offsets[link]
                    self._sorted[key] = plans.sort_table(stream, table, offsets, *self._sorts[key])
            yield link
