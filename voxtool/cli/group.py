"""The top-level command, which imports a subcommand only when it is named."""

import gc
import os
import sys
from importlib import import_module
from itertools import pairwise

import click

from voxtool.cli.overview import HELP_FLAGS, NAMES, help_text
from voxtool.cli.terminal import showing_warnings
from voxtool.core.version import __version__
from voxtool.host.cores import usable_cores
from voxtool.host.memory import address_space_left, no_garbage_search

_WORKERS_IMPORT = {"stats": ["jobs.stats"], "batch": ["jobs.batch.task", "jobs.network"]}


def _limit_blas(name: str) -> None:
    """NumPy's import starts a thread a core for matrix products, and dies if a limit does not allow that."""
    if "numpy" not in sys.modules and (name not in ("conv", "infer") or address_space_left() is not None):
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def _start_early(ctx: click.Context, name: str) -> None:
    """What a process that is all ours can set going before the command is imported."""
    # The driver sets up each of its queues as it opens, 8 by default. We have one stream, and one for copies.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "2")
    if name in _WORKERS_IMPORT and usable_cores() > 1:
        from voxtool.host.forking import anticipating

        modules = [f"voxtool.{module}" for module in ("parallel.worker", *_WORKERS_IMPORT[name])]
        modules += ["voxtool.remote.preload"] * any("s3://" in word for word in sys.argv)
        ctx.with_resource(anticipating(modules))
    if (asked := _device_asked_for(sys.argv)) != "auto":
        from voxtool.backends.driver import gpu_named, open_in_background

        if (gpu := gpu_named(asked)) is not None:
            open_in_background(gpu)  # That takes longer than all our imports.


def _device_asked_for(arguments: list[str]) -> str:
    """A first look at `--device`. It counts only where this process will do the work."""
    words = [word for argument in arguments for word in argument.split("=", 1)]
    if {"--workers", "--scheduler", *HELP_FLAGS} & set(words):
        return "auto"
    return dict(pairwise(words)).get("--device", "auto")


class _LazyGroup(click.Group):
    """Its context's `obj` says whether the process is the command's own."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return NAMES

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in NAMES:
            _limit_blas(cmd_name)
            if ctx.obj and not ctx.resilient_parsing:
                _start_early(ctx, cmd_name)
            with no_garbage_search():
                module = import_module(f"voxtool.cli.{cmd_name.replace('-', '_')}")
                if ctx.obj:
                    gc.freeze()
            return module.command
        if ctx.resilient_parsing or cmd_name.startswith("-"):
            return None
        from difflib import get_close_matches

        guess = "".join(f" Did you mean {name}?" for name in get_close_matches(cmd_name, NAMES, 1))
        ctx.fail(f"No such command {cmd_name!r}.{guess}")

    def invoke(self, ctx: click.Context) -> object:
        with showing_warnings():
            return super().invoke(ctx)

    def get_help(self, ctx: click.Context) -> str:
        return help_text()


@click.group(
    cls=_LazyGroup,
    invoke_without_command=True,
    subcommand_metavar="COMMAND [ARGS]...",
    context_settings={"help_option_names": HELP_FLAGS, "max_content_width": 100},
)
@click.version_option(__version__, message="voxtool %(version)s")
@click.pass_context
def command(ctx: click.Context) -> None:
    """Without a subcommand, show the help as a usage error."""
    if ctx.invoked_subcommand is None:
        click.echo(ctx.get_help(), err=True)
        ctx.exit(2)
