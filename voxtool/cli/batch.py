"""`voxtool batch COMMAND`: a command's own options, over many inputs."""

import os
import re
import time
from collections import Counter
from importlib import import_module
from typing import Any

import click

from voxtool.cli.batch_progress import BatchDisplay
from voxtool.cli.options import (
    COMPRESS,
    COUNT,
    DEVICE,
    FORCE,
    INCLUDE,
    JSON,
    QUIET,
    SCHEDULER,
    TILING,
    WORKERS,
    from_flags,
    option,
    tiling_of,
)
from voxtool.cli.parsing import Command
from voxtool.cli.summary import device_text
from voxtool.cli.terminal import print_fields, print_json, showing_progress, showing_warnings
from voxtool.core.errors import OptionError
from voxtool.core.limits import format_bytes
from voxtool.core.urls import is_url
from voxtool.jobs.batch.run import Batch
from voxtool.jobs.batch.task import Recipe
from voxtool.jobs.devices import dataset_device
from voxtool.jobs.estimates import likely_gpu_saving
from voxtool.jobs.run import describe_device
from voxtool.parallel import Processes, cluster_for
from voxtool.remote.paths import as_path

_WITH_FRAMES = ["rulebook", "network", "voxelize", "infer"]
_COMMANDS = [*_WITH_FRAMES, "coalesce", "nonzero"]


def _shard(_context: click.Context, _param: click.Parameter, text: str | None) -> tuple[int, int]:
    if text is None:
        return 0, 1
    if not (match := re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)) or int(match[1]) >= int(match[2]):
        raise click.BadParameter(f"it takes I/N with I from 0 to N - 1, such as 0/4, not {text!r}.")
    return int(match[1]), int(match[2])


_INPUTS = click.Argument(["inputs"], nargs=-1, required=True)
_CUTS = [
    option("--frames-per-file", type=COUNT, metavar="N", help="Cut inputs into outputs of N frames."),
    *TILING,
]
_SHARED = [
    option("-o", "--output", metavar="DIR", required=True, help="The folder for the outputs and the report."),
    option(
        "--shard", metavar="I/N", callback=_shard, help="Take every Nth input, from number I (0 is first)."
    ),
    *(INCLUDE, WORKERS, SCHEDULER, DEVICE, COMPRESS, FORCE, JSON, QUIET),
]


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        single = import_module(f"voxtool.cli.{cmd_name}").command
        return Command(
            cmd_name,
            params=[_INPUTS, *single.job_params, *_CUTS * (cmd_name in _WITH_FRAMES), *_SHARED],
            callback=lambda **values: _run(single.job, values),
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

    Among scans of another format, a .txt, .csv or .tsv file is skipped as a note if it has no row of three
    numbers, or if its name or its folder's is like calib, poses, times or label_2. Any other text file there
    needs --include.

    Among scans that are text themselves, a README, a licence, calib, poses and times are skipped. Any other
    file that is named like a note is skipped if it has no row of three numbers, and otherwise needs
    --include.

    With --frames-per-file, a part with bad data is done again one frame at a time. If you cut an input
    differently, or it shrinks, its old parts leave the report but stay on the disk. An input fails if it
    would give over 2^20 parts, or if its batch numbers leave more than 99 frames in 100 empty.
    """


def _run(job: Any, values: dict[str, Any]) -> None:
    started = time.perf_counter()
    if not values["output"] or ("::" in values["output"] and not os.path.isdir(values["output"])):
        raise OptionError(f"A batch cannot write to {values['output']!r}.", "Give -o a folder.")
    if job.kind == "infer" and values["output"].lower().endswith((".las", ".laz")):
        raise OptionError(
            "A batch writes HDF5 files into a folder, and no LAS or LAZ file.",
            "Give -o a folder, or classify each file with `voxtool infer`, which takes --tile too.",
        )
    recipe = Recipe(
        from_flags(job, values),
        as_path(values["output"]).absolute(),
        values["compress"],
        values["force"],
        tiling_of(values),
    )
    if recipe.tiling and values["frames_per_file"]:
        raise OptionError("--tile and --frames-per-file are two ways to cut an input.", "Choose one.")
    if recipe.tiling and values["scheduler"] and is_url(recipe.folder):
        raise OptionError(
            "With --scheduler, tiles need an output folder on a disk that the machines share.",
            "Give -o such a folder, or spread the work with --shard.",
        )
    cluster = cluster_for(values["workers"], values["scheduler"], values["device"])
    with showing_warnings(), showing_progress(values["quiet"]):
        batch = Batch(
            recipe, values["inputs"], values["shard"], values["include"], values.get("frames_per_file")
        )
    with (display := BatchDisplay(batch.progress, values["quiet"])).showing():
        here = "cpu" if cluster else values["device"]
        device = dataset_device(here, batch.tasks, lambda task: likely_gpu_saving(recipe.job, task.size))
        with cluster if cluster and batch.tasks else Processes(device) as executor:
            batch.run(executor, display.tick)

    progress, devices = batch.progress, executor.devices if batch.tasks else []
    facts = {
        "command": recipe.job.kind,
        "devices": [device.name for device in devices],
        **{name: getattr(progress, name) for name in ("inputs", "written", "up_to_date", "failed")},
        "frames": progress.frames_written,
        "bytes": progress.bytes_written,
        "seconds": round(time.perf_counter() - started, 4),
        "output": recipe.folder,
        "report": batch.report.path,
    }
    if values["as_json"]:
        print_json(facts)
    elif not values["quiet"]:
        names = Counter(device_text(describe_device(device)) for device in devices)
        used = ", ".join(f"{count} x {name}" if cluster else name for name, count in names.items())
        print_fields([("device", used)] * bool(used) + _fields(facts))
    if batch.progress.failed:
        raise click.exceptions.Exit(1)


def _fields(facts: dict[str, Any]) -> list[tuple[str, str]]:
    counts = "{inputs:,}: {written:,} written, {up_to_date:,} up to date, {failed:,} failed".format_map(facts)
    rate = f", {facts['frames'] / facts['seconds']:,.1f} frames/s" if facts["written"] else ""
    return [
        ("inputs", counts),
        ("time", f"{facts['seconds']:,.1f} s{rate}"),
        ("output", f"{facts['output']} ({format_bytes(facts['bytes'])} written)"),
        ("report", facts["report"]),
    ]
