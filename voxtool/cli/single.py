"""The frame of every command that turns one input into one result."""

from typing import Any

import click

from voxtool.cli.options import COMPRESS, DEVICE, FORCE, JSON, QUIET, JobOptions, option, output_file
from voxtool.cli.parsing import Command
from voxtool.cli.summary import print_summary
from voxtool.cli.terminal import print_json, showing_progress, warn
from voxtool.inputs.address import Address
from voxtool.jobs.job import default_output
from voxtool.jobs.run import run_job


def job_command(options: JobOptions, help: str, input_name: str | None = "INPUT") -> Command:
    """The command that runs a job. Without an input to stand beside, the output must be named."""
    kind = options.kind.kind
    default = f" Default: STEM.{kind}.h5 beside the input." if input_name else ""
    output = option(
        "-o",
        "--output",
        metavar="FILE",
        callback=output_file,
        required=not input_name,
        help=f"FILE[::/group].{default}",
    )
    inputs = [click.Argument(["source"], metavar=input_name)] if input_name else []

    def run(**values: Any) -> None:
        job = options.job(values)
        source = Address.parse(values["source"]) if input_name else None
        if source and values["output"] is None:
            target = Address(default_output(source.file, kind))
        else:
            target = Address.parse(values["output"])
        with showing_progress(values["quiet"]):
            report = run_job(job, source, target, values["device"], values["compress"], values["force"])
        for warning in report.warnings:
            warn(warning)
        if values["as_json"]:
            print_json({**report.summary, "warnings": report.warnings})
        elif not values["quiet"]:
            print_summary(report.summary)

    params = [*inputs, *options.params, output, FORCE, DEVICE, COMPRESS, JSON, QUIET]
    return Command(kind, callback=run, params=params, help=help)
