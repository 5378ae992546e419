"""A job's summary as a few lines of text."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import click

from voxtool.cli.terminal import print_fields, print_table
from voxtool.core.geometry import CENTRED_MODES, DEFAULTS
from voxtool.core.limits import format_bytes, format_shape

_DROPS = {"not_finite": "not finite", "out_of_range": "out of range", "over_cap": "over the caps"}


def device_text(facts: Mapping[str, Any]) -> str:
    """`cuda:0, NVIDIA H200 (a GPU is usable)`."""
    name = ", ".join(filter(None, [facts["device"], facts["device_model"]]))
    return f"{name} ({facts['device_reason']})"


def _sizes(values: Sequence[int]) -> str:
    return "x".join(map(str, values))


def geometry_text(facts: Mapping[str, Any]) -> str:
    """`regular 3x3x3, stride 2, padding 0,1,1`. Usual values are left out."""
    parts = [f"{facts['mode']} {_sizes(facts['kernel'])}" + " cross" * bool(facts.get("cross"))]
    for name, usual in DEFAULTS.items():
        values = facts.get(name, [usual])
        if set(values) != {usual} and not (name == "padding" and facts["mode"] in CENTRED_MODES):
            shown = values[:1] if len(set(values)) == 1 else values
            parts.append(f"{name.replace('_', ' ')} {','.join(map(str, shown))}")
    return ", ".join(parts + ["onto given cells"] * bool(facts.get("onto")))


def print_layers(layers: Iterable[Mapping[str, Any]]) -> None:
    """A network's layers, a line each."""
    rows = [
        [layer["name"], geometry_text(layer), _sizes(layer["out_grid"])]
        + [layer[key] for key in ("voxels_out", "pairs", "capacity") if key in layer]
        for layer in layers
    ]
    click.echo()
    print_table(
        ["layer", "convolution", "grid", "voxels", "pairs", "capacity"][: len(rows[0]) if rows else -1], rows
    )


def _grid_text(facts: Mapping[str, Any]) -> str:
    text = format_shape(facts["grid"]) or "one cell"
    if facts.get("out_grid", facts["grid"]) != facts["grid"]:
        text += f" -> {format_shape(facts['out_grid'])}"
    if (facts.get("frames") or 1) > 1:
        text += f", {facts['frames']:,} frames"
    if "shift" in facts:
        text += f", after subtracting {', '.join(map(str, facts['shift']))}"
    return text


def _points_text(facts: Mapping[str, Any]) -> str:
    drops = [f"{count:,} {_DROPS[reason]}" for reason, count in facts["dropped"].items() if count]
    return f"{facts['points']:,} read; " + (f"dropped {', '.join(drops)}" if drops else "none dropped")


def _fields(facts: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    yield "device", device_text(facts)
    if facts["input"]:
        yield "input", facts["input"]
        yield "read as", facts["reading"]
    if "points" in facts:
        yield "points", _points_text(facts)
    if "merged" in facts:
        yield "merged", f"{facts['merged']:,} duplicate rows"
    if "grid" in facts:
        yield "grid", _grid_text(facts)
    if "network" in facts:
        yield "network", f"{facts['network']}, {len(facts['layers'])} layers"
    if "kernel" in facts:
        yield "kernel", geometry_text(facts)
    if counts := [f"{facts[key]:,} {key[7:]}" for key in ("voxels_in", "voxels_out") if key in facts]:
        yield "voxels", ", ".join(counts)
    if "channels_in" in facts:
        yield "channels", f"{facts['channels_in']:,} in, {facts['channels_out']:,} out"
    if "pairs" in facts:
        layout = facts.get("layout", "pairs")
        yield "pairs", f"{facts['pairs']:,}" + ("" if layout == "pairs" else f", in the {layout} layout")
    if "model" in facts:
        yield "model", facts["model"]
        if "tiles" in facts:
            yield "tiles", f"{facts['tiles']:,}, with a halo of {format_shape(facts['halo'])}"
        yield from (
            ("result", f"{name}: {text}" if name else text) for name, text in facts["results"].items()
        )
    yield "time", f"{facts['seconds']:.2f} s"
    yield "output", f"{facts['output']} ({format_bytes(facts['bytes'])})"


def print_summary(facts: Mapping[str, Any]) -> None:
    """Print what `--json` would give, for a person."""
    print_fields(list(_fields(facts)))
    if "layers" in facts:
        print_layers(facts["layers"])
