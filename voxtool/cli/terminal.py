"""Everything that a command prints. rich is imported only for a table or a progress bar."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from voxtool.core import progress
from voxtool.core.text import Lines, printable
from voxtool.core.warnings import collecting, messages
from voxtool.host import signals

if TYPE_CHECKING:
    from rich.progress import Progress


def _announce(label: str, colour: str, message: str) -> None:
    click.echo(f"{click.style(label, fg=colour, bold=True)} {printable(Lines(message))}", err=True)


def complain(message: str) -> None:
    """Print an error on stderr."""
    _announce("Error:", "red", message)


def warn(message: str) -> None:
    """Print a warning on stderr."""
    _announce("Warning:", "yellow", message)


@contextmanager
def showing_warnings(file: object = "") -> Iterator[list[str]]:
    """Print the block's warnings about `file` when it ends, however it does. The list then holds them."""
    lines: list[str] = []
    with collecting() as found:
        try:
            yield lines
        finally:
            lines += messages(found, file)
            for line in lines:
                warn(line)


def print_json(value: object) -> None:
    """Print one JSON object on one line."""
    click.echo(json.dumps(value, default=lambda item: getattr(item, "tolist", partial(str, item))()))


def print_fields(fields: Sequence[tuple[str, object]]) -> None:
    """Print labelled lines, with the values aligned."""
    width = max(len(printable(label)) for label, _ in fields)
    for label, value in fields:
        text = printable(value).replace("\n", "\n" + " " * (width + 2))
        click.echo(f"{click.style(printable(label).ljust(width), bold=True)}  {text}")


def _cell_text(cell: object) -> str:
    if isinstance(cell, float):
        return f"{cell:,.1f}"
    return f"{cell:,}" if isinstance(cell, int) else printable(cell)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table. Numbers get thousands separators, and their columns are aligned right."""
    from rich.box import SIMPLE_HEAD
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    rows = list(rows)
    table = Table(box=SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column, heading in enumerate(headings):
        if any(isinstance(row[column], int | float) for row in rows):
            table.add_column(heading, justify="right", no_wrap=True)
        else:
            table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(_cell_text(cell)) for cell in row))
    console = Console()
    # Only a terminal needs long text folded, and however narrow it is, no number may be cut.
    console.width = max(console.width, 80) if sys.stdout.isatty() else 10_000
    with console.capture() as captured:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


def progress_bars(quiet: bool, with_estimates: bool = True) -> "Progress | None":
    """Bars on stderr that take no text for markup; None unless that is a terminal."""
    if quiet or sys.stderr is None or not sys.stderr.isatty():
        return None
    from rich import progress as bars
    from rich.console import Console

    text = bars.TextColumn("{task.description}", markup=False)
    columns: list[bars.ProgressColumn] = [bars.BarColumn(bar_width=20), text]
    if with_estimates:
        columns = [text, bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeRemainingColumn()]
    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    return bars.Progress(
        bars.SpinnerColumn(), *columns, console=console, transient=True, redirect_stdout=False
    )


@contextmanager
def showing_progress(quiet: bool) -> Iterator[None]:
    """Show this thread's progress on a terminal's stderr. Elsewhere, mention compiling and waits."""
    bars = progress_bars(quiet)
    shown: dict[str, Any] = {}

    def listen(task: str, done: int, total: int) -> None:
        signals.check()
        if isinstance(task, progress.Wait):
            if task not in shown and not 0 < total <= done and not quiet:
                shown[task] = None
                (bars.console.print if bars else partial(click.echo, err=True))(f"{printable(task)}.")
        elif bars is None:
            if task == progress.COMPILING and task not in shown and not quiet:
                shown[task] = None
                click.echo(f"{task}; later runs reuse them.", err=True)
        elif 0 < total <= done:
            if task in shown:
                bars.remove_task(shown.pop(task))
        elif task in shown:
            bars.update(shown[task], completed=done, total=total or None)
        else:
            shown[task] = bars.add_task(printable(task), completed=done, total=total if total > 1 else None)

    with progress.listening(listen), bars or nullcontext():
        yield
