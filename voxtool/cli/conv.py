"""`voxtool conv`."""

from voxtool.cli.options import TEXT, option
from voxtool.cli.single import JobCommand
from voxtool.jobs.conv import ConvJob

command = JobCommand(
    ConvJob,
    [
        option(
            "--weights",
            metavar="FILE",
            required=True,
            help="FILE[::/path] of the weights, [K, Cin / groups, Cout].",
        ),
        option("--features", metavar="FILE", help="FILE[::/path] of [N, Cin]. Default: the rulebook's own."),
        option("--bias", metavar="FILE", help="FILE[::/path] of [Cout], or a /path in the weights' file."),
        option("--groups", type=int, metavar="N", help="Split the channels into N groups. Cin is depthwise."),
        option("--tf32", is_flag=True, help="Let a GPU multiply float32 in TF32: faster, to about 3 digits."),
        *TEXT,
    ],
    """Apply a stored rulebook to features and weights.

    RULEBOOK_FILE is a rulebook, or one layer of a network as FILE::/layers/NAME.

    Where no dataset is named, the weights are `weights` or `weight` and the bias is `bias`, or else the
    file's only array. Features of one channel may be [N].

    Features from a file are refused if that file's rows are not the rulebook's input voxels in the same
    order, as happens after `rulebook --merge`.

    \b
    voxtool conv input.rulebook.h5 --weights weights.h5
    """,
    input_name="RULEBOOK_FILE",
)
