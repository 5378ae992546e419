"""`voxtool doctor`."""

from dataclasses import asdict

import click

from voxtool.cli.options import JSON, QUIET, option
from voxtool.cli.terminal import print_fields, print_json, showing_progress
from voxtool.core.text import Lines
from voxtool.jobs.doctor import Diagnosis, diagnose

_DEVICE = option(
    "--device", default="auto", metavar="NAME", help="With cuda or cuda:N, exit 1 if it is unusable."
)


@click.command("doctor", params=[_DEVICE, JSON, QUIET])
def command(device: str, as_json: bool, quiet: bool) -> None:
    """Say whether the GPU can be used and, if not, what to install; and which extras are present."""
    with showing_progress(quiet):
        found = diagnose(device)
    if as_json:
        print_json(asdict(found))
    else:
        print_fields(_fields(found))
    if device.startswith("cuda") and not found.gpu_usable:
        raise click.exceptions.Exit(1)


def _fields(found: Diagnosis) -> list[tuple[str, str]]:
    fields = [
        ("versions", ", ".join(f"{name} {version}" for name, version in found.versions.items())),
        ("driver", f"supports CUDA {found.driver}" if found.driver else "none"),
    ]
    if found.gpu_usable:
        fields += [
            ("GPU", f"usable: {found.gpu}; a test rulebook equals the CPU's"),
            ("kernels", found.cache),
        ]
    else:
        fields.append(("GPU", Lines(f"not usable, so commands run on the CPU. {found.problem}")))
    fields += [("mismatch", mismatch) for mismatch in found.mismatches]
    for extra in found.extras:
        fields.append((extra.name, f"{'installed' if extra.installed else 'missing'}: {extra.purpose}"))
    if missing := [extra.name for extra in found.extras if not extra.installed]:
        fields.append(
            ("", f"To add what is missing, run `pip install '.[{','.join(missing)}]'` in a checkout.")
        )
    return fields
