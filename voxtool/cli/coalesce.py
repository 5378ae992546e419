"""`voxtool coalesce`."""

from voxtool.cli.options import COLUMNS, FEATURES, REDUCTIONS, option, per_axis
from voxtool.cli.single import JobCommand
from voxtool.jobs.coalesce import CoalesceJob

command = JobCommand(
    CoalesceJob,
    [
        option(
            "--reduce",
            type=REDUCTIONS,
            help="How the features of equal rows combine. Default: sum, but majority for classes and flags.",
        ),
        option("--dtype", metavar="NAME", help="The features' type in the output, such as float32 or int64."),
        per_axis("--shape", "One extent per column. Default: the file's, else each maximum + 1."),
        *COLUMNS,
        FEATURES,
    ],
    """Sort coordinate rows, and merge equal ones with their features.

    No batch column is added, and rows that have none keep their `spatial_shape`. A column called `batch` is
    put first, unless --columns is given.

    \b
    voxtool coalesce duplicates.h5 --reduce mean
    """,
)
