"""`voxtool stats`."""

import time
from dataclasses import asdict
from typing import Any

import click

from voxtool.backends.device import forgo_bfloat16
from voxtool.cli import options
from voxtool.cli.parsing import Command
from voxtool.cli.summary import device_text
from voxtool.cli.terminal import complain, print_fields, print_json, print_table, showing_progress
from voxtool.core.errors import OptionError
from voxtool.core.limits import format_bytes
from voxtool.jobs.batch.inputs import find_inputs
from voxtool.jobs.capacity import CapacityWriter
from voxtool.jobs.intake import Intake
from voxtool.jobs.network import configure
from voxtool.jobs.run import describe_device
from voxtool.jobs.stats import StatsJob, collect, on_this_machine
from voxtool.networks.fixed.capacity import LayerBuffers
from voxtool.networks.statistics import Spread, Statistics
from voxtool.parallel import cluster_for
from voxtool.remote.catalog import remembering
from voxtool.remote.paths import as_path

_ON_A_CLUSTER = "on each of the cluster's workers"
_PARAMS = [
    click.Argument(["inputs"], nargs=-1, required=True),
    *options.NETWORK,
    *options.CLEANING,
    *options.READING,
    options.FEATURES,
    *options.voxel_options(),
    options.option(
        "--write-capacity",
        metavar="FILE.toml",
        callback=options.output_file,
        help="Write capacities for `network --capacity`.",
    ),
    options.option(
        "--headroom", type=float, metavar="X", help="Capacities over the largest frame. Default: 1.5."
    ),
    options.flag("--force", help="Replace a capacity file that differs."),
    options.INCLUDE,
    options.WORKERS,
    options.SCHEDULER,
    options.DEVICE,
    options.JSON,
    options.QUIET,
]


@click.command("stats", cls=Command, params=_PARAMS)
def command(inputs: tuple[str, ...], as_json: bool, quiet: bool, **values: Any) -> None:
    """Count each layer's voxels, pairs and multiply-accumulates over a dataset.

    INPUTS are files, folders, globs or @list.txt. Figures are per frame. An empty frame counts as zero, and
    percentiles are nearest ranks. Of equal maxima, the first file by name is given.

    A layer's multiply-accumulates are pairs x input channels x output channels, summed over the convolutions
    of that name. The presets leave out 1x1 convolutions.

    \b
    voxtool stats velodyne/ --preset second-kitti
    """
    start = time.perf_counter()
    if click.get_current_context().obj:  # The process is all ours, and counting reads no features.
        forgo_bfloat16()
    intake = options.from_flags(Intake, values)
    job = StatsJob(configure(values["preset"], values["config"], intake), intake)
    writer = _capacity_writer(values)
    cluster = cluster_for(values["workers"], values["scheduler"], values["device"])
    facts = {"device": values["device"], "device_model": None, "device_reason": _ON_A_CLUSTER}
    with showing_progress(quiet), remembering():
        addresses = find_inputs(inputs, values["include"], intake.reading)
        executor = cluster or on_this_machine(job, addresses, values["device"])
        found = collect(job, addresses, executor)
    if not cluster:
        facts = describe_device(executor.devices[0])
    facts["seconds"] = round(time.perf_counter() - start, 4)
    if not as_json:
        _print_statistics(found, facts)
    if writer:
        buffers = writer.write(job.config, found)
        facts["capacity"] = {
            "file": str(writer.path),
            "headroom": writer.headroom,
            "layers": list(map(asdict, buffers)),
        }
        if not as_json:
            _print_buffers(writer, buffers)
    if as_json:
        print_json({"command": "stats", **facts, **asdict(found)})
    for failure in found.failures:
        complain(failure.error)
    if found.failures:
        raise click.exceptions.Exit(1)


def _capacity_writer(values: dict[str, Any]) -> CapacityWriter | None:
    path, headroom = values["write_capacity"], values["headroom"]
    if path is None and (headroom is not None or values["force"]):
        raise OptionError(
            "--headroom and --force apply to a capacity file.", "Add --write-capacity FILE.toml."
        )
    if path is None:
        return None
    if as_path(path).suffix.lower() != ".toml" or (
        values["config"] and as_path(path).resolve() == as_path(values["config"]).resolve()
    ):
        raise OptionError(f"--write-capacity is {path!r}.", "Name a .toml file, other than the network's.")
    return CapacityWriter(as_path(path), 1.5 if headroom is None else headroom, values["force"])


def _print_buffers(writer: CapacityWriter, buffers: list[LayerBuffers]) -> None:
    rows = [
        [each.name, each.capacity, each.worst_case, format_bytes(each.bytes) if each.bytes else "shared"]
        for each in buffers
    ]
    click.echo()
    print_table(["layer", "capacity", "worst case", "buffers"], rows)
    click.echo()
    total = format_bytes(sum(each.bytes for each in buffers))
    print_fields([("capacity", f"{writer.path} (headroom {writer.headroom:g}; {total} of tables a frame)")])


def _print_statistics(found: Statistics, facts: dict[str, Any]) -> None:
    failed = f" counted, {len(found.failures):,} failed" if found.failures else ""
    fields = {
        "device": device_text(facts),
        "network": found.network,
        "files": f"{found.files:,}{failed}",
        "frames": f"{found.frames:,}",
        "time": f"{facts['seconds']:.2f} s",
    }
    print_fields(list(fields.items()))
    voxels = {"(input)": found.input} | {layer.name: layer.voxels for layer in found.layers}
    macs = {layer.name: layer.macs for layer in found.layers} | {"(all)": found.macs}
    _print_spreads("voxels", voxels, found)
    _print_spreads("pairs", {layer.name: layer.pairs for layer in found.layers}, found)
    if known := {name: spread for name, spread in macs.items() if spread}:
        large = max(spread.max for spread in known.values()) >= 10**8
        _print_spreads("million MACs" if large else "MACs", known, found, 1e-6 if large else 1)


def _print_spreads(title: str, spreads: dict[str, Spread], found: Statistics, scale: float = 1) -> None:
    rows = []
    for name, spread in spreads.items():
        counts = (count * scale for count in (spread.min, spread.median, spread.p99, spread.max))
        frame = f", frame {spread.max_frame}" if found.frames > found.files or spread.max_frame else ""
        rows.append([name, *counts, spread.max_file + frame])
    click.echo()
    print_table([title, "min", "median", "p99", "max", "max is in"], rows)
