"""Reading the files that people have.

`formats` turns bytes into a tree of named arrays (`tree.Entry`). `interpret` then reads every tree by one
set of rules, into points or voxels. Every error's place is the file.
"""

from voxtool.inputs.description import Description, describe
from voxtool.inputs.formats import SUFFIXES
from voxtool.inputs.interpret.arrays import read_array
from voxtool.inputs.interpret.coordinates import Reading, read_coordinates, read_rows
from voxtool.inputs.interpret.volume import open_volume
from voxtool.inputs.options import PresetGrid, ReadOptions

__all__ = [
    "SUFFIXES",
    "Description",
    "PresetGrid",
    "ReadOptions",
    "Reading",
    "describe",
    "open_volume",
    "read_array",
    "read_coordinates",
    "read_rows",
]
