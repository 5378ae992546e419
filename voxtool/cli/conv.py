"""`voxtool conv`."""

from voxtool.cli.options import TEXT, option
from voxtool.cli.single import JobCommand
from voxtool.jobs.conv import ConvJob

command = JobCommand(
    ConvJob,
    [
        option(
            "--weights", metavar="FILE", required=True, help="FILE[::/path] of the weights, [K, Cin, Cout]."
        ),
        option("--features", metavar="FILE", help="FILE[::/path] of [N, Cin]. Default: the rulebook's own."),
        *TEXT,
    ],
    """Apply a stored rulebook to features and weights: gather, multiply, scatter.

    RULEBOOK_FILE is a rulebook, or one layer of a network as FILE::/layers/NAME.

    \b
    voxtool conv input.rulebook.h5 --weights weights.h5
    """,
    input_name="RULEBOOK_FILE",
)
