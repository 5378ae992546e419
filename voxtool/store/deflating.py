"""Having a GPU compress results' arrays before they leave it."""

from collections.abc import Sequence
from contextlib import suppress

from voxtool.core.results import Array, Result
from voxtool.ops.rulebook import Network
from voxtool.store.cuda import can_deflate, deflate
from voxtool.store.datasets import chunk_shape
from voxtool.store.schema import has_several_frames, role_of, stored_fields


def deflate_results(results: Sequence[Result]) -> None:
    """Replace the large arrays of results on the current GPU by `DeflatedArray`s, all in one go.

    A result of several frames stays as it is: its index and its blocks' checksums are taken from the values.
    """
    arrays: dict[int, tuple[Array, str]] = {}
    places = []
    for result in results:
        layers = dict.fromkeys(result.layers.values()) if isinstance(result, Network) else ()
        for holder in () if has_several_frames(result) else (result, *layers):
            for field, name in stored_fields(holder.kind)[0].items():
                if (array := getattr(holder, field)) is not None and can_deflate(array):
                    arrays.setdefault(id(array), (array, role_of(name)))
                    places.append((vars(holder), field, id(array)))
    chunked = [(array, chunk_shape(array.shape, array.itemsize, role)) for array, role in arrays.values()]
    with suppress(MemoryError):  # With no room on the GPU, the writer compresses them.
        deflated = dict(zip(arrays, deflate(chunked), strict=True))
        for values, field, key in places:
            values[field] = deflated[key]
