"""The `voxtool` command. Each subcommand is a module here, imported only when it is named."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence

from voxtool.cli import overview
from voxtool.host import signals


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command line, and return its exit code."""
    if arguments is None:  # Python's last search for garbage would take a fifth of a small command's time.
        atexit.register(gc.freeze)
    with signals.handling() as interruption:
        try:
            code = _run(arguments)
            interruption.finish()
        except BaseException as error:
            # Libraries turn an interrupt into errors of their own, so the flag decides, not the type.
            if not interruption.finish():
                return _report(error)
        if not interruption.signal:
            return code
        try:
            print("Interrupted.", file=sys.stderr, flush=True)
        except OSError:  # The terminal has hung up.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        return 128 + interruption.signal


def _run(arguments: Sequence[str] | None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    words, code = sys.argv[1:] if arguments is None else arguments, 0
    if len(words) == 1 and words[0] in overview.HELP_FLAGS:
        print(overview.help_text())
    else:
        from voxtool.cli.group import command
        from voxtool.core.urls import without_credentials

        words = [without_credentials(word) for word in words]
        code = command.main(words, prog_name="voxtool", standalone_mode=False, obj=arguments is None)
    _flush_stdout()
    return code or 0


def _flush_stdout() -> None:
    if sys.stdout is not None:
        sys.stdout.flush()


def _report(error: BaseException) -> int:
    """Print `error` in a few lines, and return the exit code for it."""
    import click

    from voxtool.cli.terminal import complain
    from voxtool.core.errors import OptionError
    from voxtool.core.failures import as_voxtool_error
    from voxtool.core.text import printable

    if not isinstance(error, Exception) or os.environ.get("VOXTOOL_DEBUG"):
        raise error
    try:
        _flush_stdout()
    except OSError:  # Python would try again on its way out, and print a complaint of its own.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if isinstance(error, click.exceptions.NoArgsIsHelpError):
        error.show()
        return 2
    if isinstance(error, click.UsageError):
        path = error.ctx.command_path if error.ctx else "voxtool"
        complain(f"{printable(error.format_message())}\nRun `{path} --help` for the usage.")
        return 2
    if not isinstance(error, BrokenPipeError):
        complain(as_voxtool_error(error).command_message)
    return 2 if isinstance(error, OptionError) else 1
