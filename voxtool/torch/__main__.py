"""`python -m voxtool.torch COMMAND...` runs a command with voxtool in place of spconv and MinkowskiEngine."""

import os
import signal

import click

from voxtool.torch.switching import STANDIN, switched_environment


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def main(command: tuple[str, ...]) -> None:
    """Run COMMAND, such as `torchrun train.py`, with voxtool in place of spconv and MinkowskiEngine.

    That holds in all of its processes. Without a command, print the folder that does this when it is
    first on PYTHONPATH.
    """
    if not command:
        click.echo(STANDIN)
        return
    environment = switched_environment()
    for number in signal.Signals:
        if number.name in ("SIGPIPE", "SIGXFSZ"):  # Python ignores these, and the command would too.
            signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        raise click.ClickException(
            f"Cannot run {command[0]}: {error.strerror}.\nGive a whole command, such as `python train.py`."
        ) from None


if __name__ == "__main__":
    main()
