"""Reading the files that people have.

Each format's reader presents a file as a `tree.Node`. One set of rules then picks the coordinates
(`choose`), turns them into rows (`rows`, `assembly`) and settles their grid (`grid`). Every error
starts with the file's name.
"""

from voxtool.io.readers.arrays import NamedArray, read_array
from voxtool.io.readers.coordinates import Reading, read_coordinates, read_rows
from voxtool.io.readers.description import DatasetInfo, Description, describe
from voxtool.io.readers.formats import SUFFIXES
from voxtool.io.readers.options import PresetGrid, ReadOptions
from voxtool.io.readers.volume import Volume, open_volume

__all__ = [
    "SUFFIXES",
    "DatasetInfo",
    "Description",
    "NamedArray",
    "PresetGrid",
    "ReadOptions",
    "Reading",
    "Volume",
    "describe",
    "open_volume",
    "read_array",
    "read_coordinates",
    "read_rows",
]
