"""`voxtool network`."""

from voxtool.cli.options import CLEANING, FEATURES, LABELS, LAYOUT, NETWORK, READING, voxel_options
from voxtool.cli.single import JobCommand
from voxtool.jobs.network import NetworkJob

command = JobCommand(
    NetworkJob,
    [*NETWORK, LAYOUT, *CLEANING, *READING, FEATURES, LABELS, *voxel_options()],
    """Build the rulebook of every layer of a network, in one file.

    INPUT holds points or voxels. Give --preset or --config; options override its voxel settings.

    \b
    voxtool network scan.bin --preset second-kitti
    """,
)
