"""The top-level command, which imports a subcommand only when it is named."""

from importlib import import_module

import click

from voxtool.cli.overview import HELP_FLAGS, NAMES, help_text
from voxtool.cli.terminal import showing_warnings
from voxtool.core.version import __version__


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
