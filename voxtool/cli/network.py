"""`voxtool network`."""

import re

import click

from voxtool.cli.options import CLEANING, FEATURES, LABELS, LAYOUT, NETWORK, READING, option, voxel_options
from voxtool.cli.single import JobCommand
from voxtool.jobs.network import NetworkJob


def _number_or_file(_context: click.Context, _param: click.Parameter, text: str | None) -> int | str | None:
    return int(text) if text and re.fullmatch(r"[-+]?[0-9]{1,30}(_[0-9]{3}){0,9}", text) else text


_CAPACITY = option(
    "--capacity",
    metavar="N|FILE.toml",
    callback=_number_or_file,
    help="Pad each layer to so many voxels; the default layout becomes table.",
)

command = JobCommand(
    NetworkJob,
    [*NETWORK, LAYOUT, _CAPACITY, *CLEANING, *READING, FEATURES, LABELS, *voxel_options()],
    """Build the rulebook of every layer of a network, in one file.

    INPUT holds points or voxels. Give --preset or --config; options override its voxel settings.

    Voxels are used as they are, so --max-voxels, --padded, --clamp, --cylindrical and --xyz are refused for
    them.

    \b
    voxtool network scan.bin --preset second-kitti
    """,
)
