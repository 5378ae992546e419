"""Reading the files that people have.

`formats` turns bytes into a tree of named arrays (`tree.Entry`). `interpret` then reads every tree by one
set of rules, into points or voxels. Every error's place is the file.
"""

from voxtool.inputs.api import count_frames, frames, read, read_coordinates, read_pieces
from voxtool.inputs.description import Description, describe
from voxtool.inputs.formats import SUFFIXES, folder_files, is_bag, is_one_input, named_format, stem_of
from voxtool.inputs.interpret.arrays import read_array
from voxtool.inputs.interpret.coordinates import Piece, read_rows
from voxtool.inputs.interpret.reading import Excerpt, Reading
from voxtool.inputs.interpret.sources import companions, locate_source
from voxtool.inputs.interpret.topics import BAG_FRAMES
from voxtool.inputs.interpret.volume import open_volume
from voxtool.inputs.options import PresetGrid, ReadOptions

__all__ = [
    "BAG_FRAMES",
    "SUFFIXES",
    "Description",
    "Excerpt",
    "Piece",
    "PresetGrid",
    "ReadOptions",
    "Reading",
    "companions",
    "count_frames",
    "describe",
    "folder_files",
    "frames",
    "is_bag",
    "is_one_input",
    "locate_source",
    "named_format",
    "open_volume",
    "read",
    "read_array",
    "read_coordinates",
    "read_pieces",
    "read_rows",
    "stem_of",
]
