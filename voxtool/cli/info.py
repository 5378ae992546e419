"""`voxtool info`."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import click

from voxtool.cli import options
from voxtool.cli.parsing import Command
from voxtool.cli.summary import geometry_text, print_layers
from voxtool.cli.terminal import print_fields, print_json, print_table, showing_progress
from voxtool.core.errors import FileError
from voxtool.core.geometry import PER_AXIS, SWITCHES
from voxtool.core.limits import format_bytes, format_shape
from voxtool.core.text import Lines
from voxtool.inputs import Description, ReadOptions
from voxtool.inputs.address import Address
from voxtool.jobs.info import BatchSummary, inspect
from voxtool.store.schema import FORMAT_ATTRIBUTES
from voxtool.store.summary import ResultSummary

_NOT_LISTED = {"mode", *PER_AXIS, *SWITCHES, *FORMAT_ATTRIBUTES, "options", "source_checksum"} - {
    "compression"
}


@click.command(
    "info",
    cls=Command,
    params=[
        click.Argument(["file"]),
        *options.READING,
        options.FEATURES,
        options.LABELS,
        options.JSON,
        options.QUIET,
    ],
)
def command(file: str, as_json: bool, quiet: bool, **values: Any) -> None:
    """Show a result or a batch's folder; or any other file's datasets, and how voxtool would read them."""
    with showing_progress(quiet):
        found = inspect(Address.parse(file), options.from_flags(ReadOptions, values))
    if as_json:
        print_json({"file": file, **asdict(found)})
        return
    if found.batch:
        _print_batch(file, found.batch)
        file = found.batch.first_output or file
    if found.contents:
        _print_contents(file, found.contents)
    for index, result in enumerate(found.results):
        if index or found.contents or found.batch:
            click.echo()
        address = Address(Address.parse(file).file, result.path)
        try:
            if found.model and not index:
                _print_model(address, result, found.model)
            else:
                _print_result(address, result)
        except (LookupError, TypeError, StopIteration):
            raise FileError(
                "It is not as voxtool wrote it.", "Check it with `voxtool verify`.", address
            ) from None


def _shape_text(shape: tuple[int, ...] | None) -> str:
    return str(list(shape or ()))


def _print_batch(folder: str, batch: BatchSummary) -> None:
    fields = {
        "batch": f"{folder}, of {', '.join(batch.commands)}",
        "outputs": f"{batch.done:,} done, {batch.failed:,} failed, {batch.pending:,} pending"
        + f", {batch.missing:,} missing" * bool(batch.missing),
        "mixed": batch.mixture,
        "size": format_bytes(batch.bytes),
        "frames": batch.frames and f"{batch.frames:,}",
        "first error": Lines(batch.first_error or ""),
        "shown": batch.first_output and "the first output",
    }
    print_fields([field for field in fields.items() if field[1]])


def _print_contents(file: str, contents: Description) -> None:
    fields = {"file": file, "format": contents.format, "read as": contents.reading}
    fields |= {"nonzero reads": contents.volume, "no coordinates": Lines(contents.problem or "")}
    print_fields([field for field in fields.items() if field[1]])
    if contents.datasets:
        click.echo()
        rows = ((item.path, _shape_text(item.shape), item.dtype, item.note) for item in contents.datasets)
        print_table(["dataset", "shape", "type", ""], rows)


def _counts(result: ResultSummary) -> Mapping[str, Any]:
    """A stored rulebook in the terms of a job's summary."""
    out = next(dataset for dataset in result.datasets if dataset.name == "out_indices")
    rows = out.shape["layout" in out.attrs]  # Only rows stored by column have that attribute.
    return {
        **result.attrs,
        "out_grid": out.attrs["spatial_shape"],
        "voxels_out": result.counts.get("output_count", rows),
        **({"capacity": rows} if result.counts else {}),
        "pairs": result.num_pairs,
    }


def _grid_text(attrs: Mapping[str, Any]) -> str:
    frames = f", {attrs['batch_size']:,} frames" if attrs.get("batch_size", 1) > 1 else ""
    return format_shape(attrs.get("spatial_shape", attrs.get("shape", ()))) + frames


def _heading(address: Address, result: ResultSummary) -> list[tuple[str, object]]:
    attrs = result.attrs
    made = f"{result.kind}, format version {attrs['format_version']}, by {attrs.get('generator', 'unknown')}"
    return [("result", address), ("kind", made)]


def _print_model(address: Address, result: ResultSummary, model: Mapping[str, Any]) -> None:
    fields, network = _heading(address, result), dict(model["network"])
    layers, shape = network.pop("layers"), network.pop("shape")
    fields.append(("takes", f"{result.attrs['channels']:,} features"))
    fields.append(("grid", format_shape(shape) if shape else "follows the input"))
    for name, value in network.items():
        if value is not None and name not in ("dims", "extra_cells"):
            fields.append((name, ", ".join(map(str, value)) if isinstance(value, tuple) else value))
    fields += [(name, f"{model[name]:,}") for name in ("operations", "parameters")]
    print_fields([*fields, *(("gives", f"{name}: {text}") for name, text in model["outputs"].items())])
    click.echo()
    print_table(["layer", "convolution"], ((each["name"], geometry_text(each)) for each in layers))


def _print_result(address: Address, result: ResultSummary) -> None:
    attrs, fields = result.attrs, _heading(address, result)
    if result.num_pairs is not None:
        fields += [("kernel", geometry_text(attrs)), ("pairs", f"{result.num_pairs:,}")]
    fields += [(name, f"{count:,}") for name, count in result.counts.items()]
    for name, value in attrs.items():
        if name not in _NOT_LISTED and value != "":
            fields.append((name, ", ".join(map(str, value)) if isinstance(value, list) else value))
    print_fields(fields)
    click.echo()
    rows = (
        (
            item.name,
            _shape_text(item.shape),
            item.dtype,
            format_bytes(item.stored_bytes),
            _grid_text(item.attrs),
        )
        for item in result.datasets
    )
    print_table(["dataset", "shape", "type", "stored", "grid"], rows)
    if result.layers:
        print_layers({**_counts(layer), "name": name} for name, layer in result.layers.items())
