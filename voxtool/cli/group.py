"""The list of commands. `voxtool --help` imports nothing beyond this module and click."""

from importlib import import_module

import click

from voxtool.core.version import __version__

COMMANDS = {
    "Prepare one file": {
        "rulebook": "Build one sparse convolution's rulebook.",
        "network": "Build the rulebook of every layer of a network.",
        "voxelize": "Turn points into voxels.",
        "coalesce": "Sort coordinate rows and merge equal ones.",
        "nonzero": "List the nonzero cells of a dense array.",
        "triu-indices": "List the cells of a matrix's upper triangle.",
        "conv": "Apply a stored rulebook to features and weights.",
    },
    "Work on a dataset": {
        "batch": "Run a command on many files.",
        "stats": "Count each layer's voxels, pairs and operations.",
    },
    "Inspect": {
        "info": "Show what a file holds, and how it would be read.",
        "verify": "Check results for damage and wrong pairs.",
        "plot": "Draw a rulebook or a network.",
        "presets": "List the built-in networks, or print one.",
        "doctor": "Check the GPU and the optional extras.",
    },
}
NAMES = [name for section in COMMANDS.values() for name in section]


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return NAMES

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in NAMES:
            return import_module(f"voxtool.cli.{cmd_name.replace('-', '_')}").command
        if ctx.resilient_parsing or cmd_name.startswith("-"):
            return None
        from difflib import get_close_matches

        guess = "".join(f" Did you mean {name}?" for name in get_close_matches(cmd_name, NAMES, 1))
        ctx.fail(f"No such command {cmd_name!r}.{guess}")

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, NAMES))
        for title, section in COMMANDS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), text) for name, text in section.items()])


@click.group(
    cls=_LazyGroup,
    invoke_without_command=True,
    subcommand_metavar="COMMAND [ARGS]...",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Run `voxtool COMMAND --help` for a command's options.",
)
@click.version_option(__version__, message="voxtool %(version)s")
@click.pass_context
def command(ctx: click.Context) -> None:
    """Prepare voxel data for sparse convolution, with one exact answer on the GPU and the CPU.

    \b
    voxtool rulebook input.h5 --kernel 3 3 3
    """
    if ctx.invoked_subcommand is None:
        click.echo(ctx.get_help(), err=True)
        ctx.exit(2)
