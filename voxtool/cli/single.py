"""The frame of every command that turns one input into one result."""

from collections.abc import Callable, Sequence
from typing import Any

import click

from voxtool.cli.options import COMPRESS, DEVICE, FORCE, JSON, QUIET, from_flags, option, output_file
from voxtool.cli.parsing import Command
from voxtool.cli.summary import print_summary
from voxtool.cli.terminal import print_json, showing_progress, showing_warnings
from voxtool.inputs.address import Address
from voxtool.jobs.job import default_output
from voxtool.jobs.run import run_job


class JobCommand(Command):
    """The command that runs a job of the type `job`. `batch` shares its `job_params`.

    `for_output` gives the job to run for an output, where that may be of another format. It also gets the
    flags' values, among which are the `own_params` that `batch` does not share.
    """

    def __init__(
        self,
        job: Any,
        job_params: Sequence[click.Parameter],
        help: str,
        input_name: str | None = "INPUT",
        for_output: Callable[[Any, Address, dict[str, Any]], Any] = lambda job, output, values: job,
        own_params: Sequence[click.Parameter] = (),
    ) -> None:
        self.job, self.job_params, self._for_output = job, job_params, for_output
        # Without an input to stand beside, the output must be named.
        where = "FILE[::/group]." + (f" Default: STEM.{job.kind}.h5 beside the input." if input_name else "")
        output = option(
            "-o", "--output", metavar="FILE", callback=output_file, required=not input_name, help=where
        )
        inputs = [click.Argument(["source"], metavar=input_name)] if input_name else []
        params = [*inputs, *job_params, *own_params, output, FORCE, DEVICE, COMPRESS, JSON, QUIET]
        super().__init__(job.kind, callback=self._run, params=params, help=help)

    def _run(self, output: str | None, **values: Any) -> None:
        job = from_flags(self.job, values)
        source = Address.parse(values["source"]) if "source" in values else None
        beside = source and output is None and Address(default_output(source.file, job.kind))
        target = beside or Address.parse(output or "")
        job = self._for_output(job, target, values)
        with showing_warnings(source and source.file) as warnings, showing_progress(values["quiet"]):
            summary = run_job(job, source, target, values["device"], values["compress"], values["force"])
        if values["as_json"]:
            print_json(summary | {"warnings": warnings})
        elif not values["quiet"]:
            print_summary(summary)
