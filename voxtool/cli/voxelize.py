"""`voxtool voxelize`."""

from voxtool.cli.options import FEATURES, LABELS, READING, voxel_options
from voxtool.cli.single import JobCommand
from voxtool.jobs.voxelize import VoxelizeJob

command = JobCommand(
    VoxelizeJob,
    [*voxel_options(required=True), *READING, FEATURES, LABELS],
    """Turn points (x, y, z, features...) into sorted voxels (batch, z, y, x).

    The voxel size and the range are in x, y, z order.

    \b
    voxtool voxelize scan.bin --voxel-size 0.05 0.05 0.1 --range 0 -40 -3 70.4 40 1
    """,
)
