"""`voxtool nonzero`."""

import click

from voxtool.cli.options import JobOptions, flag, option
from voxtool.cli.single import job_command
from voxtool.jobs.nonzero import NonzeroJob

OPTIONS = JobOptions(
    NonzeroJob,
    [
        flag("--values", help="Also store the cells' values, as features."),
        option("--count", type=click.IntRange(min=0), metavar="N", help="Fail unless N cells are nonzero."),
    ],
)

command = job_command(
    OPTIONS,
    """List the nonzero cells of a dense array, in row-major order.

    The array is read in slabs, so it may be larger than memory.

    \b
    voxtool nonzero volume.h5 --values
    """,
)
