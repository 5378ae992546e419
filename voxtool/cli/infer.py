"""`voxtool infer`."""

from voxtool.cli.options import CLEANING, COLUMNS, FEATURES, FRAMES, TILING, flag, option, tiling_of
from voxtool.cli.single import JobCommand
from voxtool.jobs.classifying import for_output
from voxtool.jobs.infer import InferJob

command = JobCommand(
    InferJob,
    [
        option("--model", metavar="FILE", required=True, help="What voxtool.torch.save_model wrote."),
        flag("--classes", help="Store each row's largest channel as labels, in place of the features."),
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
    for_output=lambda job, output, values: for_output(job, output, tiling_of(values)),
    own_params=TILING,
)
