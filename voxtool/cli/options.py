"""The flags that several commands share, and how flags become a job."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import click

from voxtool.backends import reductions
from voxtool.cli.parsing import Numbers
from voxtool.core.errors import OptionError
from voxtool.core.geometry import LAYOUTS, Tiling
from voxtool.core.limits import MAX_EXTENT
from voxtool.inputs.options import EXTRA_POINTS, parse_frames
from voxtool.store.compression import COMPRESSIONS


def option(*names: str, **settings: Any) -> click.Option:
    """`click.option`, as an object that several commands can hold."""
    return click.Option(names, **settings)


def flag(*names: str, help: str) -> click.Option:
    """An option that takes no value."""
    return option(*names, is_flag=True, help=help)


def per_axis(name: str, help: str, **settings: Any) -> click.Option:
    """An option with one whole number for all axes, or one for each."""
    return option(name, type=Numbers(int), help=help, **settings)


def from_flags(kind: Any, values: Mapping[str, Any]) -> Any:
    """The dataclass `kind`, each field set from the flag of its name. A flag not given leaves the default."""
    given = {
        item.name: from_flags(item.type, values) if is_dataclass(item.type) else values.get(item.name)
        for item in fields(kind)
        if item.init
    }
    return kind(**{name: value for name, value in given.items() if value is not None})


def _names(_context: click.Context, _param: click.Parameter, text: str | None) -> tuple[str, ...] | None:
    return None if text is None else tuple(name.strip() for name in text.split(","))


def _frames(_context: click.Context, _param: click.Parameter, text: str | None) -> tuple[int, Any] | None:
    return None if text is None else parse_frames(text)


def output_file(_context: click.Context, _param: click.Parameter, text: str | None) -> str | None:
    """The callback of `-o`. It refuses names that were surely meant as something else."""
    if text and text.startswith("-"):
        raise click.BadParameter(f"it takes a file, not stdout or an option. For a file, write ./{text}.")
    if text and text.endswith("/") and "::" not in text:
        raise click.BadParameter(f"it takes a file, and {text} is a folder. Add the file's name.")
    return text


COUNT = click.IntRange(min=1)

DEVICE = option("--device", default="auto", metavar="NAME", help="auto (default), cpu, cuda or cuda:N.")
COMPRESS = option("--compress", type=click.Choice(COMPRESSIONS), default="none", help="Default: none.")
FORCE = flag("--force", help="Replace an output that another job or program wrote.")
JSON = flag("--json", "as_json", help="Print one JSON object on stdout.")
QUIET = flag("-q", "--quiet", help="Print no summary and no progress.")
INCLUDE = option(
    "--include",
    metavar="GLOB",
    multiple=True,
    help="In folders, take only files like '*.bin'. May be repeated.",
)
WORKERS = option("--workers", type=COUNT, metavar="N", help="Start a local Dask cluster of N workers.")
SCHEDULER = option("--scheduler", metavar="ADDRESS", help="Join a running Dask cluster.")

LAYOUT = option("--layout", type=click.Choice(LAYOUTS), help="How pairs are stored. Default: pairs.")
REDUCTIONS = click.Choice(reductions.REDUCTIONS)
NETWORK = [
    option("--preset", metavar="NAME", help="A built-in network; `voxtool presets` lists them."),
    option("--config", metavar="NET.toml", help="A network of your own, or a saved model."),
]
FEATURES = option(
    "--features", metavar="A,B", help="Columns, /path in the input, or FILE[::/path]; '' for none."
)
LABELS = option(
    "--labels", metavar="SOURCE", help="A column, /path or FILE[::/path] of integers; {stem} is the input's."
)
SHAPE = per_axis("--shape", "The grid. Default: the file's, else each axis's maximum + 1.")
TEXT = [
    option("--encoding", metavar="NAME", help="A text file's encoding. Default: detected."),
    option("--delimiter", metavar="CHAR", help="What separates its fields; also tab or space."),
    option(
        "--decimal", type=click.Choice([".", ","]), help="Its decimal mark; the other separates thousands."
    ),
    option("--header/--no-header", default=None, help="Whether its first row names the columns."),
    option(
        "--extra-points",
        type=click.Choice(EXTRA_POINTS),
        help="What to do with points past a header's count.",
    ),
]
COLUMNS = [
    option("--columns", metavar="A,B,C", callback=_names, help="The coordinate columns, by name or number."),
    option("--batch-column", metavar="NAME", help="The column whose distinct values are the frames."),
    flag("--by-column", help="The array is [columns, N], not [N, columns]."),
    option("--width", type=COUNT, metavar="N", help="Values per point in a .bin file or a flat array."),
    option("--bin-dtype", metavar="NAME", help="The type of a .bin file's values. Default: float32."),
    flag("--keep-withheld", help="Keep the LAS points that are marked as withheld."),
    *TEXT,
]
DIMS = option("--dims", type=click.IntRange(1, 4), metavar="D", help="The number of spatial axes.")
FRAMES = option(
    "--frames", metavar="A:B", callback=_frames, help="Read only frames A to B - 1, from 0; also A:, :B or A."
)
READING = [SHAPE, DIMS, *COLUMNS, FRAMES]
CLEANING = [
    flag("--merge", help="Coalesce duplicate voxels first."),
    flag("--shift", help="Subtract each axis's minimum first; for parent layers, in whole strides."),
]


TILING = [
    option(
        "--tile",
        type=click.IntRange(1, MAX_EXTENT),
        metavar="CELLS",
        help="Work on tiles of so many cells a side.",
    ),
    option(
        "--halo",
        type=click.IntRange(0, MAX_EXTENT),
        metavar="CELLS",
        help="The cells kept around a tile. Default: what the result needs.",
    ),
]


def tiling_of(values: Mapping[str, Any]) -> Tiling | None:
    """What the flags of `TILING` ask for."""
    if values.get("tile") is None and values.get("halo") is not None:
        raise OptionError("--halo needs --tile.", "Give the tiles' size in cells, or leave it out.")
    return None if values.get("tile") is None else Tiling(values["tile"], values["halo"])


def voxel_options(required: bool = False) -> list[click.Option]:
    """The flags that turn points into voxels."""
    numbers = Numbers(float)
    return [
        option("--voxel-size", type=numbers, required=required, help="Read points, and use voxels of X Y Z."),
        option("--range", type=numbers, metavar="X0 Y0 Z0 X1 Y1 Z1", help="Drop points outside this box."),
        option(
            "--reduce",
            type=REDUCTIONS,
            help="How a voxel's features combine. Default for points: mean; majority for classes and flags.",
        ),
        option("--max-points", type=COUNT, metavar="N", help="Keep each voxel's first N points."),
        option("--max-voxels", type=COUNT, metavar="N", help="Keep each frame's first N voxels."),
        option("--axes", type=click.Choice(["zyx", "xyz"]), help="The voxels' axis order. Default: zyx."),
        option("--precision", type=click.Choice(["float64"]), help="Divide float32 points in float64."),
        option(
            "--ignore-label", type=int, metavar="N", help="This label wins only in a voxel with no other."
        ),
        flag("--padded", help="Also store each voxel's points, padded to --max-points."),
        flag("--clamp", help="Move points outside --range to the nearest cell."),
        flag("--cylindrical", help="Cells, --voxel-size and --range are in radius, angle (radians) and z."),
        option(
            "--xyz",
            type=click.Choice(["absolute", "offset", "none"]),
            help="What features hold of x, y, z: values (default), offsets from the voxel's centre, nothing.",
        ),
    ]
