"""`voxtool infer`."""

import click

from voxtool.cli.options import CLEANING, COLUMNS, FEATURES, FRAMES, TILING, flag, option, tiling_of
from voxtool.cli.single import JobCommand
from voxtool.jobs.classifying import for_output
from voxtool.jobs.infer import InferJob
from voxtool.jobs.scenes.classes import KEEP_CLASS


def _class_or_keep(_context: click.Context, _param: click.Parameter, text: str | None) -> int | None:
    if text is None or text == "keep":
        return None if text is None else KEEP_CLASS
    if not (text.isdecimal() and int(text) <= 255):
        raise click.BadParameter(f"it takes a class from 0 to 255, or keep, not {text!r}.")
    return int(text)


_UNCLASSIFIED = option(
    "--unclassified",
    metavar="CLASS|keep",
    callback=_class_or_keep,
    help="In a LAS or LAZ output, the class of points that are in no voxel.",
)

command = JobCommand(
    InferJob,
    [
        option("--model", metavar="FILE", required=True, help="What voxtool.torch.save_model wrote."),
        flag("--classes", help="Store each row's largest channel as labels, in place of the features."),
        option(
            "--fill-nan", type=float, metavar="VALUE", help="Use this for features that are NaN or empty."
        ),
        *CLEANING,
        *COLUMNS,
        FRAMES,
        FEATURES,
    ],
    """Run a saved model on points or voxels.

    The model says how points become voxels. INPUT must have the columns that it was trained on; --features
    picks them. With --classes, a LAS or LAZ input and -o NAME.las or NAME.laz, the output is a copy of the
    input with each point's classification set. --tile runs a large scene a tile at a time.

    \b
    voxtool infer scan.ply --model unet.h5 --classes
    """,
    for_output=lambda job, output, values: for_output(job, output, tiling_of(values), values["unclassified"]),
    own_params=[*TILING, _UNCLASSIFIED],
)
