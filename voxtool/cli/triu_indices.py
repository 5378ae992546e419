"""`voxtool triu-indices`."""

import click

from voxtool.cli.options import option
from voxtool.cli.single import JobCommand
from voxtool.jobs.triu_indices import TriuJob

_NATURAL = click.IntRange(min=0)

command = JobCommand(
    TriuJob,
    [
        click.Argument(["rows"], type=_NATURAL),
        click.Argument(["cols"], type=_NATURAL),
        option(
            "--offset", type=int, metavar="N", help="The first diagonal to include. Default: 0, the main one."
        ),
        option("--start", type=_NATURAL, metavar="I", help="The first pair to write. Default: 0."),
        option("--stop", type=_NATURAL, metavar="J", help="The pair to stop before. Default: the end."),
        option("--dtype", type=click.Choice(["int64", "int32"]), help="Default: int64."),
    ],
    """List the (row, column) pairs of the upper triangle of a ROWS x COLS matrix.

    The pairs are written as they are computed, so there may be more than memory holds.

    \b
    voxtool triu-indices 1000 1000 --offset 1 -o triangle.h5
    """,
    input_name=None,
)
