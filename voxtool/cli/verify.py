"""`voxtool verify`."""

from dataclasses import asdict

import click

from voxtool.cli.options import JSON, QUIET
from voxtool.cli.terminal import complain, print_json, showing_progress
from voxtool.core.text import printable
from voxtool.jobs.verify import verify_any
from voxtool.store.verify import Verification

_SHOWN = 3


@click.command(
    "verify", params=[click.Argument(["files"], metavar="FILE...", nargs=-1, required=True), JSON, QUIET]
)
def command(files: tuple[str, ...], as_json: bool, quiet: bool) -> None:
    """Check results' checksums and invariants, and rebuild a sample of each rulebook another way.

    FILE may be a batch's folder. Exits with 1 if any file fails, or the batch is unfinished.
    """
    checks = []
    for file in files:
        with showing_progress(quiet):
            checks += (found := verify_any(file))
        failed = [check for check in found if not check.ok]
        for check in failed:
            complain(_failure(check))
        if not (as_json or quiet):
            click.echo(f"{printable(file)}: {'FAILED' if failed else _extent(found)}")
    ok = all(check.ok for check in checks)
    if as_json:
        print_json({"ok": ok, "files": [{**asdict(check), "ok": check.ok} for check in checks]})
    if not ok:
        raise click.exceptions.Exit(1)


def _failure(check: Verification) -> str:
    if not check.results:
        return check.problems[0]
    lines = [printable(f"{check.address}: {problem.rstrip('.')}.") for problem in check.problems[:_SHOWN]]
    more = f"--json lists all {len(check.problems):,} problems. " if len(check.problems) > _SHOWN else ""
    return "\n".join([*lines, f"{more}Make the result again from its source."])


def _extent(checks: list[Verification]) -> str:
    files = f"{len(checks):,} files, " if len(checks) > 1 else ""
    rows, datasets = (sum(getattr(check, name) for check in checks) for name in ("rows_rebuilt", "datasets"))
    rebuilt = f", the pairs of {rows:,} rows rebuilt" if any(check.rulebooks for check in checks) else ""
    return f"ok ({files}{datasets:,} checksums{rebuilt})"
