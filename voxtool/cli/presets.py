"""`voxtool presets`."""

import click

from voxtool.cli.options import JSON, QUIET
from voxtool.cli.terminal import print_fields, print_json
from voxtool.networks.config import preset_names, preset_summary, preset_text


@click.command("presets", params=[click.Argument(["name"], required=False), JSON, QUIET])
def command(name: str | None, as_json: bool, quiet: bool) -> None:
    """List the built-in networks, or print NAME's TOML to copy and edit.

    \b
    voxtool presets second-kitti > my-network.toml
    """
    if name is None:
        summaries = {preset: preset_summary(preset) for preset in preset_names()}
        if as_json:
            print_json({"presets": summaries})
        else:
            print_fields(list(summaries.items()))
    elif as_json:
        print_json({"name": name, "toml": preset_text(name)})
    else:
        click.echo(preset_text(name), nl=False)
