"""`voxtool coalesce`."""

from voxtool.cli.options import COLUMNS, FEATURES, REDUCTIONS, JobOptions, option, per_axis
from voxtool.cli.single import job_command
from voxtool.jobs.coalesce import CoalesceJob

OPTIONS = JobOptions(
    CoalesceJob,
    [
        option("--reduce", type=REDUCTIONS, help="How the features of equal rows combine. Default: sum."),
        option("--dtype", metavar="NAME", help="The features' type in the output, such as float32 or int64."),
        per_axis("--shape", "One extent per column. Default: the file's, else each maximum + 1."),
        *COLUMNS,
        FEATURES,
    ],
)

command = job_command(
    OPTIONS,
    """Sort coordinate rows, and merge equal ones with their features.

    \b
    voxtool coalesce duplicates.h5 --reduce mean
    """,
)
