"""`voxtool stats`."""

from dataclasses import asdict
from typing import Any

import click

from voxtool.cli import options
from voxtool.cli.parsing import Command
from voxtool.cli.terminal import complain, print_fields, print_json, print_table, showing_progress
from voxtool.jobs.batch.inputs import find_inputs
from voxtool.jobs.intake import Intake
from voxtool.jobs.network import configure
from voxtool.jobs.stats import StatsJob, collect
from voxtool.networks.statistics import Spread, Statistics

_PARAMS = [
    click.Argument(["inputs"], nargs=-1, required=True),
    *options.NETWORK,
    *options.CLEANING,
    *options.READING,
    *options.voxel_options(),
    options.WORKERS,
    options.SCHEDULER,
    options.DEVICE,
    options.JSON,
    options.QUIET,
]


@click.command("stats", cls=Command, params=_PARAMS)
def command(inputs: tuple[str, ...], as_json: bool, quiet: bool, **values: Any) -> None:
    """Count each layer's voxels, pairs and multiply-accumulates over a dataset, storing nothing.

    INPUTS are files, folders, globs or @list.txt. Figures are per frame.

    \b
    voxtool stats velodyne/ --preset second-kitti
    """
    intake = options.from_flags(Intake, values)
    job = StatsJob(configure(values["preset"], values["config"], intake), intake)
    with showing_progress(quiet):
        found = collect(job, find_inputs(inputs), values["device"], values["workers"], values["scheduler"])
    if as_json:
        print_json(asdict(found))
    else:
        _print_statistics(found)
    for failure in found.failures:
        complain(failure.error)
    if found.failures:
        raise click.exceptions.Exit(1)


def _print_statistics(found: Statistics) -> None:
    failed = f"; {len(found.failures):,} failed" if found.failures else ""
    print_fields(
        [("network", found.network), ("files", f"{found.files:,}{failed}"), ("frames", f"{found.frames:,}")]
    )
    tables = {
        "voxels": [("(input)", found.input), *((layer.name, layer.voxels) for layer in found.layers)],
        "pairs": [(layer.name, layer.pairs) for layer in found.layers],
        "MACs": [*((layer.name, layer.macs) for layer in found.layers), ("(all)", found.macs)],
    }
    for title, spreads in tables.items():
        several = found.frames > found.files
        if rows := [_row(name, spread, several) for name, spread in spreads if spread]:
            click.echo()
            print_table([title, "min", "median", "p99", "max", "max is in"], rows)


def _row(name: str, spread: Spread, name_frame: bool) -> list[object]:
    where = f"{spread.max_file}, frame {spread.max_frame}" if name_frame else spread.max_file
    return [name, spread.min, spread.median, spread.p99, spread.max, where]
