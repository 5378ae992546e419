"""Schedules as the tables that the C replays, in which every address is a buffer and an offset.

The types here match those of templates/model.c.
"""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from voxtool.backends.cuda.occupancy import Bounded
from voxtool.backends.cuda.runtime import AbsentKernel, OnePerMultiprocessor, ResidentBlocks
from voxtool.backends.cuda.schedule import Clear, Download, Entry, Launch, Signal, Wait
from voxtool.codegen.memory import AbsentStream, Allocation
from voxtool.core.geometry import Shape

WORD = 8


class Step(NamedTuple):
    """One call to the driver."""

    action: str
    lane: int
    object: int = 0
    arguments: int = 0
    blocks: int = 0
    threads: int = 0
    cut: str = "UNCUT"


class Output(NamedTuple):
    """An array for the caller."""

    name: str
    dtype: str
    item_bytes: int
    shape: Shape
    addresses: int
    slot: int


class Program:
    """The tables for one architecture. `add` the setup, call `end_setup`, and add a frame's work."""

    def __init__(self, architecture: int, stream: AbsentStream) -> None:
        self.architecture, self._stream = architecture, stream
        self.buffers: dict[Allocation, int] = {}
        self.kernels: dict[AbsentKernel, int] = {}
        self.events: dict[Any, int] = {}
        self.pointers: list[tuple[int, int]] = []
        """Each word of the arguments that is an offset, and the number of its buffer."""
        self.arguments = bytearray()
        self.steps: list[Step] = []
        self.rooms: list[tuple[str, Bounded]] = []
        """The sets of rows that may overflow, by name, in the order in which they are filled."""
        self.outputs: list[Output] = []
        self.lasting: set[Allocation] = set()
        """The buffers that are needed after the setup."""
        self.lanes = self.intake = self.status_address = self.status_bytes = 0

    def add(self, entries: Iterable[tuple[int, Entry]]) -> None:
        """Append a schedule's entries."""
        self.steps += [self._step(lane, entry) for lane, entry in entries]

    def end_setup(self) -> None:
        """The next step is the intake."""
        self.intake = len(self.steps)
        self.lasting.clear()

    def words(self, addresses: Iterable[int], *numbers: int) -> int:
        """Append addresses and then plain numbers to the arguments. Returns the first word."""
        packed = b"".join(each.to_bytes(WORD, "little") for each in (*addresses, *numbers))
        return self._append(packed, range(0, len(packed) - WORD * len(numbers), WORD))

    def _append(self, packed: bytes, pointers: Iterable[int]) -> int:
        start = len(self.arguments)
        self.arguments += packed + bytes(-len(packed) % WORD)
        for at in (start + offset for offset in pointers):
            if address := int.from_bytes(self.arguments[at : at + WORD], "little"):
                allocation, offset = self._stream.locate(address)
                self.arguments[at : at + WORD] = offset.to_bytes(WORD, "little")
                self.pointers.append((at // WORD, _number(self.buffers, allocation)))
                self.lasting.add(allocation)
        return start // WORD

    def _step(self, lane: int, entry: Entry) -> Step:
        match entry:
            case Launch(kernel, blocks, threads, arguments, cooperative):
                action = "COOPERATIVE_LAUNCH" if cooperative else "LAUNCH"
                first = self._append(arguments, kernel.arguments.pointers())
                return Step(action, lane, _number(self.kernels, kernel), first, blocks, threads, _cut(entry))
            case Clear(address, nbytes, byte):
                return Step("FILL", lane, arguments=self.words([address], nbytes, byte))
            case Download(_, source, nbytes) if not self.status_bytes:
                self.status_address, self.status_bytes = self.words([source], nbytes), nbytes
                return Step("SEND_STATUS", lane, arguments=self.status_address)
            case Signal(event):
                return Step("SIGNAL", lane, _number(self.events, event))
            case Wait(event):
                return Step("WAIT", lane, self.events[event])
        raise TypeError(f"The C cannot replay this {type(entry).__name__}.")


def _number(numbers: dict[Any, int], item: Hashable) -> int:
    return numbers.setdefault(item, len(numbers))


def _cut(launch: Launch) -> str:
    if isinstance(launch.blocks, OnePerMultiprocessor):
        return "TO_MULTIPROCESSORS"
    return "TO_RESIDENT" if launch.cooperative or isinstance(launch.blocks, ResidentBlocks) else "UNCUT"
