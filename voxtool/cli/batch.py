"""`voxtool batch COMMAND`: a command's own options, over many inputs."""

import os
import re
import time
from collections import Counter
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any

import click

from voxtool.backends.device import Device, choose_device
from voxtool.cli.batch_progress import showing_batch
from voxtool.cli.options import COMPRESS, DEVICE, FORCE, JSON, QUIET, SCHEDULER, WORKERS, JobOptions, option
from voxtool.cli.parsing import Command
from voxtool.cli.summary import device_text
from voxtool.cli.terminal import print_fields, print_json
from voxtool.core.errors import OptionError
from voxtool.core.limits import format_bytes
from voxtool.jobs.batch.cluster import Cluster
from voxtool.jobs.batch.pipeline import Pipeline
from voxtool.jobs.batch.run import Batch
from voxtool.jobs.batch.task import Recipe
from voxtool.jobs.run import describe_device

_COMMANDS = ["rulebook", "network", "voxelize", "coalesce", "nonzero"]


def _shard(_context: click.Context, _param: click.Parameter, text: str | None) -> tuple[int, int]:
    if text is None:
        return 0, 1
    if not (match := re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)) or int(match[1]) >= int(match[2]):
        raise click.BadParameter(f"it takes I/N with I from 0 to N - 1, such as 0/4, not {text!r}.")
    return int(match[1]), int(match[2])


_INPUTS = click.Argument(["inputs"], nargs=-1, required=True)
_SHARED = [
    option("-o", "--output", metavar="DIR", required=True, help="The folder for the outputs and the report."),
    option(
        "--shard", metavar="I/N", callback=_shard, help="Take every Nth input, from number I (0 is first)."
    ),
    *(WORKERS, SCHEDULER, DEVICE, COMPRESS, FORCE, JSON, QUIET),
]


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        options: JobOptions = import_module(f"voxtool.cli.{cmd_name}").OPTIONS
        return Command(
            cmd_name,
            params=[_INPUTS, *options.params, *_SHARED],
            callback=lambda **values: _run(options, values),
            help=f"Run `voxtool {cmd_name}` on each input.\n\nINPUTS are files, folders, globs or @list.txt.",
        )


@click.group(
    "batch", cls=_Commands, options_metavar="", subcommand_metavar="COMMAND INPUTS... -o DIR [OPTIONS]"
)
def command() -> None:
    """Run a command on many files, and mirror their tree under DIR.

    A bad file fails alone, and DIR/report.jsonl has a line for each input. Running the same command again
    does only what is missing, failed or out of date.

    \b
    voxtool batch network frames/ -o rulebooks/ --preset second-kitti
    """


def _run(options: JobOptions, values: dict[str, Any]) -> None:
    started = time.perf_counter()
    if not values["output"] or ("::" in values["output"] and not os.path.isdir(values["output"])):
        raise OptionError(f"A batch cannot write to {values['output']!r}.\nGive -o a folder.")
    recipe = Recipe(
        options.job(values), Path(values["output"]).absolute(), values["compress"], values["force"]
    )
    cluster = None
    if values["workers"] or values["scheduler"] is not None:
        cluster = Cluster(values["workers"], values["scheduler"], values["device"])
    batch = Batch(recipe, values["inputs"], values["shard"])

    devices: list[Device] = []
    with showing_batch(batch.progress, values["quiet"]) as tick, ExitStack() as stack:
        if cluster and batch.tasks:
            batch.run(stack.enter_context(cluster), tick)
            devices = list(cluster.devices.values())
        else:
            device = Device(None) if cluster else choose_device(values["device"])
            batch.run(stack.enter_context(Pipeline(device)), tick)
            devices = [device] if batch.tasks else []

    seconds = time.perf_counter() - started
    if values["as_json"]:
        print_json(_as_json(batch, recipe, devices, seconds))
    elif not values["quiet"]:
        print_fields(_fields(batch, recipe, devices, seconds, on_cluster=cluster is not None))
    if batch.progress.failed:
        raise click.exceptions.Exit(1)


def _as_json(batch: Batch, recipe: Recipe, devices: list[Device], seconds: float) -> dict[str, Any]:
    progress = batch.progress
    return {
        "command": recipe.job.kind,
        "devices": [device.name for device in devices],
        "inputs": progress.inputs,
        "written": progress.written,
        "up_to_date": progress.up_to_date,
        "failed": progress.failed,
        "bytes": progress.bytes_written,
        "seconds": round(seconds, 4),
        "output": recipe.folder,
        "report": batch.report.path,
    }


def _fields(
    batch: Batch, recipe: Recipe, devices: list[Device], seconds: float, on_cluster: bool
) -> list[tuple[str, object]]:
    progress = batch.progress
    names = Counter(device_text(describe_device(device)) for device in devices)
    used = ", ".join(f"{count} x {name}" if on_cluster else name for name, count in names.items())
    counts = f"{progress.written:,} written, {progress.up_to_date:,} up to date, {progress.failed:,} failed"
    rate = f", {progress.written / seconds:,.1f} frames/s" if progress.written else ""
    return [
        *([("device", used)] if used else []),
        ("inputs", f"{progress.inputs:,}: {counts}"),
        ("time", f"{seconds:,.1f} s{rate}"),
        ("output", f"{recipe.folder} ({format_bytes(progress.bytes_written)} written)"),
        ("report", batch.report.path),
    ]
