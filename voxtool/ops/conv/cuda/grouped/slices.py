"""Views that begin at a later channel, through which a dense plan works on a part of a grouped layer."""

from voxtool.ops.conv.cuda.plans import NO_VECTOR, TYPES, RowsView, WeightsView
from voxtool.ops.conv.tiles import ITEM_BYTES

_BYTES_OF_TYPE = {TYPES[name]: size for name, size in ITEM_BYTES.items()}


def from_channel(rows: RowsView, channel: int) -> RowsView:
    """The rows without their first channels."""
    return rows._replace(address=rows.address + channel * rows.channel_stride * _BYTES_OF_TYPE[rows.type])


def from_element(weights: WeightsView, element: int) -> WeightsView:
    """The weights with the same strides that begin so many elements later."""
    return weights._replace(address=weights.address + element * _BYTES_OF_TYPE[weights.type])


def vector_from(vector: tuple[int, int], channel: int) -> tuple[int, int]:
    """A bias or a scale without its first channels."""
    address, kind = vector
    return (address + channel * _BYTES_OF_TYPE[kind], kind) if address else NO_VECTOR
