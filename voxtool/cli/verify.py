"""`voxtool verify`."""

from dataclasses import asdict

import click

from voxtool.cli.options import JSON, QUIET
from voxtool.cli.terminal import complain, print_json, printable, showing_progress
from voxtool.core.failures import as_voxtool_error
from voxtool.inputs.address import Address
from voxtool.store.verify import Verification, verify

_SHOWN = 3


@click.command(
    "verify", params=[click.Argument(["files"], metavar="FILE...", nargs=-1, required=True), JSON, QUIET]
)
def command(files: tuple[str, ...], as_json: bool, quiet: bool) -> None:
    """Check results' checksums and invariants, and rebuild a sample of each rulebook another way.

    Exits with 1 if any file fails.
    """
    checks = []
    for file in files:
        with showing_progress(quiet):
            checks.append(check := _verify(file))
        if not check.ok:
            complain(_failure(check))
        if not (as_json or quiet):
            click.echo(f"{printable(file)}: {_extent(check) if check.ok else 'FAILED'}")
    ok = all(check.ok for check in checks)
    if as_json:
        print_json({"ok": ok, "files": [{**asdict(check), "ok": check.ok} for check in checks]})
    if not ok:
        raise click.exceptions.Exit(1)


def _verify(file: str) -> Verification:
    """A file that cannot be opened fails alone."""
    try:
        return verify(Address.parse(file))
    except Exception as error:
        return Verification(file, 0, 0, 0, 0, (as_voxtool_error(error, file).command_message,))


def _failure(check: Verification) -> str:
    if not check.results:
        return check.problems[0]
    lines = [f"{check.address}: {problem.rstrip('.')}." for problem in check.problems[:_SHOWN]]
    more = f"--json lists all {len(check.problems):,} problems. " if len(check.problems) > _SHOWN else ""
    return "\n".join([*lines, f"{more}Make the result again from its source."])


def _extent(check: Verification) -> str:
    rebuilt = f", the pairs of {check.rows_rebuilt:,} rows rebuilt" if check.rulebooks else ""
    return f"ok ({check.datasets:,} checksums{rebuilt})"
