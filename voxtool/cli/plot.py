"""`voxtool plot`."""

import os

import click

from voxtool.cli.options import FORCE, JSON, QUIET, option, output_file
from voxtool.cli.terminal import print_fields, print_json, showing_progress
from voxtool.core.errors import FileError
from voxtool.core.failures import blaming
from voxtool.inputs.address import Address
from voxtool.jobs.batch.folder import BatchFolder
from voxtool.plot import plot
from voxtool.remote import paths

_IMAGE = option(
    "-o", "--output", metavar="IMAGE", callback=output_file, required=True, help="A .png, .svg or .pdf file."
)


@click.command("plot", params=[click.Argument(["file"]), _IMAGE, FORCE, JSON, QUIET])
def command(file: str, output: str, force: bool, as_json: bool, quiet: bool) -> None:
    """Draw a result: each level's voxels from above, and the pairs of each kernel offset.

    FILE is any result with coordinates, one layer as FILE::/layers/NAME, or a batch's folder, of which the
    first output is drawn. Frames are overlaid, and labels give the colours. Where a result does not name its
    axes, the view is along the thinner of the first and the last. A saved model is drawn as its operations.

    \b
    voxtool plot input.network.h5 -o network.png
    """
    fields = []
    if paths.isdir(file):
        if not (outputs := BatchFolder(paths.as_path(file)).done):
            raise FileError("The batch has finished no output.", "Run it again.", file)
        file = os.path.join(file, outputs[0].output)
        fields.append(("input", f"{file}, the first of {len(outputs):,} outputs"))
    with showing_progress(quiet), blaming(file, only_unexpected=True):
        plot(Address.parse(file), paths.as_path(output), force)
    if as_json:
        print_json({"command": "plot", "input": file, "output": output})
    elif not quiet:
        print_fields([*fields, ("output", output)])
