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

    The array is read in slabs, so it may be larger than memory.

    \b
    voxtool nonzero volume.h5 --values
    """,
)
