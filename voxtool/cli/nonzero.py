"""`voxtool nonzero`."""

import click

from voxtool.cli.options import TEXT, flag, option
from voxtool.cli.single import JobCommand
from voxtool.jobs.nonzero import NonzeroJob

command = JobCommand(
    NonzeroJob,
    [
        flag("--values", help="Also store the cells' values, as features."),
        option("--count", type=click.IntRange(min=0), metavar="N", help="Fail unless N cells are nonzero."),
        *TEXT,
    ],
    """List the nonzero cells of a dense array, in row-major order.

    Unless INPUT names a dataset, the array is the file's only numeric one that is not a scalar. Its axes are
    taken as stored, and no batch column is added. A cell that is marked as missing counts as empty.

    An array in HDF5, .npy or a C-order .npz is read in slabs of at most 256 MiB, so it may be larger than
    memory. A chunk is decompressed more than once unless a layer of chunks across the first axis fits in
    one slab.

    \b
    voxtool nonzero volume.h5 --values
    """,
)
