"""`voxtool compile`."""

import click

from voxtool.cli.options import COUNT, JSON, QUIET, flag, option
from voxtool.cli.parsing import Command, Numbers
from voxtool.cli.terminal import print_fields, print_json, showing_progress
from voxtool.core.limits import format_bytes
from voxtool.jobs.compile import CompileJob
from voxtool.remote.paths import as_path

_PARAMS = [
    click.Argument(["file"]),
    option("-o", "--output", metavar="DIR", required=True, help="The folder to write into."),
    option(
        "--arch",
        type=Numbers(int),
        multiple=True,
        required=True,
        help="The GPUs' compute capabilities, such as 87 120.",
    ),
    option("--points", type=COUNT, metavar="N", required=True, help="The most points in a frame."),
    option(
        "--capacity",
        metavar="N|FILE.toml",
        required=True,
        help="The most voxels at any layer, or a file from `stats --write-capacity`.",
    ),
    option(
        "--name", default="model", metavar="NAME", help="Of the files, and the C's prefix. Default: model."
    ),
    flag("--classes", help="Give each row's largest channel as labels, in place of the features."),
    flag("--force", help="Replace files that have other contents."),
    JSON,
    QUIET,
]


@click.command("compile", cls=Command, params=_PARAMS)
def command(
    file: str,
    output: str,
    arch: tuple[tuple[int, ...], ...],
    points: int,
    capacity: str,
    name: str,
    classes: bool,
    force: bool,
    as_json: bool,
    quiet: bool,
) -> None:
    """Write a saved model as C that needs only the CUDA driver.

    The folder gets a header, a source with the kernels and the weights, an example and a CMake file.
    Writing them needs the extra cuda12 or cuda13, but no GPU.

    \b
    voxtool compile model.h5 -o model --arch 87 120 --points 300000 --capacity 200000
    """
    architectures = sorted({each for given in arch for each in given})
    rows = int(capacity) if capacity.removeprefix("-").isdecimal() else capacity
    with showing_progress(quiet):
        written = CompileJob(file, as_path(output), architectures, points, rows, name, classes, force).run()
    if as_json:
        print_json({"command": "compile", "input": file, "output": output, **written._asdict()})
    elif not quiet:
        arrays = (f"{each['name']}: {each['dtype']} {each['shape']}" for each in written.arrays)
        print_fields(
            [
                ("output", f"{output}: {', '.join(written.files)}"),
                ("for", ", ".join(f"sm_{each}" for each in architectures)),
                (
                    "needs",
                    f"a driver for CUDA {written.cuda} or later, and {format_bytes(written.gpu_bytes)}",
                ),
                *((f"array {number}", text) for number, text in enumerate(arrays)),
            ]
        )
