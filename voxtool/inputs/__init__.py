"""Reading the files that people have.

Each format's reader presents a file as a `tree.Node`. One set of rules then picks the coordinates
(`choose`), turns them into rows (`rows`, `assembly`) and settles their grid (`grid`). Every error
starts with the file's name.
"""

from voxtool.inputs.description import DatasetInfo, Description, describe
from voxtool.inputs.formats import SUFFIXES
from voxtool.inputs.interpret.arrays import NamedArray, read_array
from voxtool.inputs.interpret.coordinates import Reading, read_coordinates, read_rows
from voxtool.inputs.interpret.volume import Volume, open_volume
from voxtool.inputs.options import PresetGrid, ReadOptions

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
