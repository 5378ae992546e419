"""`voxtool rulebook`."""

from voxtool.cli.options import CLEANING, FEATURES, LABELS, LAYOUT, READING, flag, per_axis, voxel_options
from voxtool.cli.single import JobCommand
from voxtool.jobs.rulebook import RulebookJob

command = JobCommand(
    RulebookJob,
    [
        per_axis("--kernel", "The kernel's size: 3, or 3 3 3, or 3,3,3.", required=True),
        per_axis("--stride", "Default: 1."),
        per_axis("--padding", "Default: 0."),
        per_axis("--dilation", "Default: 1."),
        flag("--subm", help="Submanifold: the output voxels are the input voxels."),
        flag("--transposed", help="Transposed convolution."),
        per_axis("--output-padding", "Extra output cells, with --transposed. Default: 0."),
        LAYOUT,
        *CLEANING,
        *READING,
        FEATURES,
        LABELS,
        *voxel_options(),
    ],
    """Build one sparse convolution's rulebook: the (input, output) voxel pairs of each kernel offset.

    INPUT is FILE or FILE::/dataset. It holds voxels, or points if --voxel-size is given.

    \b
    voxtool rulebook input.h5 --kernel 3 3 3
    voxtool rulebook scan.bin --voxel-size 0.1 --kernel 3 --subm
    """,
)
