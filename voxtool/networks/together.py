"""The networks of several single frames, built on a GPU as one batch. A frame alone costs mostly Python."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from voxtool.core.results import Array
from voxtool.networks.chain import Step, walk
from voxtool.networks.config import Config
from voxtool.networks.levels import build_steps, first_level, steps_from
from voxtool.ops.rulebook import Network, Rulebook

MOST_FRAMES = 16
_SOURCE = "networks/together.cu"
_THREADS, _PAIRS_PER_BLOCK = 256, 2048
_MOST_OFFSETS = 1024
"""Each block of the cut adds up all the offsets' counts."""


def suits(config: Config) -> bool:
    """Whether `build_together` takes this network. Frames can share only a grid that is fixed."""
    is_small = all(step.geometry.volume <= _MOST_OFFSETS for step in config.chain.steps_for(3))
    return bool(config.shape) and not config.follows_voxels and is_small


def build_together(config: Config, frames: Sequence[Array]) -> list[Network]:
    """`build_network` in the `pairs` layout for each of a few frames, as `voxelize` gave their rows."""
    from voxtool.backends.cuda import runtime

    first = first_level(config, _joined(frames), None, len(frames))
    steps = steps_from(config, first, "pairs")
    books, _ = build_steps(steps, first, "pairs", lambda book: book)
    built = {step.name: book for step, book in zip(steps, books, strict=True) if step.inverse_of is None}
    lines = [0, *accumulate(2 + len(book.counter) for book in built.values())]
    starts = runtime.empty((lines[-1], len(frames) + 1), np.int64)
    cuts = [_cut(book, starts[line:]) for book, line in zip(built.values(), lines, strict=False)]
    found = np.split(starts.get(), lines[1:-1])
    parts = {name: _parts(*cut, own) for name, cut, own in zip(built, cuts, found, strict=True)}

    def next_frame(step: Step, coords: Array) -> tuple[Rulebook, Array]:
        # A frozen dataclass is slow to make through its fields.
        book = object.__new__(Rulebook)
        vars(book).update(vars(built[step.name]), coords=coords, out_indices=coords, batch_size=1, attrs={})
        vars(book).update(next(parts[step.name]))
        return book, book.out_indices

    networks = []
    for coords in frames:
        own, _ = walk(
            steps, coords, next_frame, Rulebook.inverse, lambda step, rows, _: next_frame(step, rows)[0]
        )
        layers = {layer.name: own[layer.step] for layer in config.chain.layers}
        networks.append(Network(coords=coords, spatial_shape=first.shape, batch_size=1, layers=layers))
    return networks


def _joined(frames: Sequence[Array]) -> Array:
    from voxtool.backends.cuda import runtime

    frames = list(map(runtime.contiguous, frames))
    width, starts = frames[0].shape[1], [0, *accumulate(rows.size for rows in frames)]
    joined = runtime.empty((starts[-1] // width, width), np.int32)
    job = {"frames": [rows.data.ptr for rows in frames], "starts": starts, "count": len(frames)}
    runtime.for_each(_SOURCE, "join_frames", joined.size, joined=joined, width=width, **job)
    return joined


def _cut(book: Rulebook, starts: Array) -> tuple[Array, Array | None]:
    """Fill the first lines of `starts`. Returns the frames' pairs, and their outputs if those are new."""
    from voxtool.backends.cuda import runtime

    offsets, frames = len(book.counter), book.batch_size
    pairs = runtime.empty(2 * book.num_pairs, np.int32)
    outputs = None if book.mode == "submanifold" else runtime.empty(book.out_indices.shape, np.int32)
    job = {
        "inputs": book.coords,
        "outputs": book.out_indices,
        "pairs": book.rulebook,
        "offsets": book.offsets,
    }
    job |= {"starts": starts, "cut_pairs": pairs, "cut_outputs": outputs, "frames": frames}
    job |= {"input_rows": book.num_inputs, "output_rows": book.num_outputs}
    job |= {"width": book.coords.shape[1], "kernel_offsets": offsets}
    runtime.for_each(_SOURCE, "find_starts", (2 + offsets) * (frames + 1), **job)
    per_run = book.num_pairs // (offsets * frames * _PAIRS_PER_BLOCK) + 1
    runtime.kernel(_SOURCE, "cut_frames")(offsets * frames * per_run, _THREADS, **job)
    return pairs, outputs


def _parts(pairs: Array, outputs: Array | None, starts: np.ndarray) -> Iterator[dict[str, Any]]:
    """The fields of each frame's rulebook. Its counts stay on the host."""
    counters = np.ascontiguousarray(np.diff(starts[2:]).T, np.int32)
    offsets = np.zeros((len(counters), 1 + counters.shape[1]), np.int64)
    np.cumsum(counters, axis=1, out=offsets[:, 1:])
    first, rows = 0, starts[1].tolist()
    for frame, count in enumerate(offsets[:, -1].tolist()):
        own = pairs[first : (first := first + 2 * count)].reshape(2, count)
        fields = {"rulebook": own, "counter": counters[frame], "offsets": offsets[frame], "num_pairs": count}
        yield fields if outputs is None else fields | {"out_indices": outputs[rows[frame] : rows[frame + 1]]}
