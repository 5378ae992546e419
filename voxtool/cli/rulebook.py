"""`voxtool rulebook`."""

from voxtool.cli.options import (
    CLEANING,
    FEATURES,
    LABELS,
    LAYOUT,
    READING,
    flag,
    option,
    per_axis,
    voxel_options,
)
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
        flag("--parents", help="The output voxels are the input voxels divided by the stride, rounded down."),
        flag("--cross", help="Keep only the kernel's offsets on the axes through its centre."),
        option(
            "--onto",
            metavar="FILE[::/path]",
            help="The output voxels, in their order; {stem} is the input's.",
        ),
        LAYOUT,
        *CLEANING,
        *READING,
        FEATURES,
        LABELS,
        *voxel_options(),
    ],
    """Build one sparse convolution's rulebook: the (input, output) voxel pairs of each kernel offset.

    INPUT is FILE or FILE::/dataset. It holds voxels, or points if --voxel-size is given.

    With --subm or --parents, an odd kernel is centred, and an even one has the offsets 0 to k - 1.
    The file of --onto holds voxels. If it has the input's format and is no result of voxtool, it is read with
    the same options, such as --columns. --shift moves its voxels along with the input's.

    \b
    voxtool rulebook input.h5 --kernel 3 3 3
    voxtool rulebook scan.bin --voxel-size 0.1 --kernel 3 --subm
    voxtool rulebook coarse.h5 --kernel 2 --stride 2 --transposed --onto fine.h5
    """,
)
