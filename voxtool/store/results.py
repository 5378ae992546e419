"""Saving and loading results."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import IO, Any

from voxtool.core.results import Array, Result
from voxtool.inputs.address import Address
from voxtool.inputs.formats.checksums import OF_ATTRIBUTES, TYPE_KEY, attribute_checksums
from voxtool.remote import paths
from voxtool.remote.streams import is_stream, read_from, written_to
from voxtool.store import graft, schema
from voxtool.store.compression import ChunkEncoder
from voxtool.store.datasets import DatasetWriter
from voxtool.store.encoder.file import FileWriter, ObjectHeader
from voxtool.store.identity import Identity, Overwrite, check_output, check_values
from voxtool.store.origins import record_origin
from voxtool.store.safe import Temporary, replacing
from voxtool.store.stored import ResultReader, read_result
from voxtool.store.writers import check_not_being_written

Slabs = Iterable[Mapping[str, Array]]

_BEST_RATIO = 1000
"""About the most that gzip can shrink anything. A compressed size is not known in advance."""


def load(path: str | os.PathLike[str] | IO[bytes]) -> Result:
    """Read the result at `FILE` or `FILE::/group` into NumPy arrays, checking its checksums.

    A file that holds one result below its root may be named without the group. `path` may also be a URL,
    or a binary file object, which is read from where it stands to its end.
    """
    if is_stream(path):
        with read_from(path) as file:
            return load(file)
    return read_result(Address.parse(path), lambda group: ResultReader().read(group))


def save(
    result: Result, path: str | os.PathLike[str] | IO[bytes], *, force: bool = False, compress: str = "none"
) -> None:
    """Write a result, from any device, to `FILE`, or add it to a file as `FILE::/group`.

    An existing output is replaced only by the same result, or with `force`. `compress` is `none`, `gzip`
    or `zstd`. After any failure, the file is as it was. `path` may also be a URL, or a binary file object.
    """
    if is_stream(path):
        with written_to(path) as file:
            write_result(result, file, compress=compress, overwrite="always", sync=False)
        return
    write_result(result, path, compress=compress, overwrite="always" if force else "same-values")


def write_result(
    result: Result,
    output: "str | os.PathLike[str] | Address",
    *,
    compress: str = "none",
    overwrite: Overwrite = "same-job",
    inputs: Iterable[Address] = (),
    sync: bool = True,
    threads: int | None = None,
    rows: Slabs | None = None,
    guard: Callable[[], None] | None = None,
) -> int:
    """`save`, with what jobs need besides. Returns the stored result's size in bytes.

    `inputs` are never replaced. `threads` compress; the default is one a core. With `rows`, the result's
    own arrays have no rows, each item of `rows` adds some to every dataset, and the result's `attrs` may
    still change until the last. A progress listener that raises stops the write, and nothing is left.
    So may `guard`, which is called once no other voxtool writer can change the output.
    """
    group, address = schema.arrange(result), Address.parse(output)
    inputs = list(inputs)

    def check() -> dict[str, str] | None:
        return check_output(address, Identity.of({**result.attrs, "kind": result.kind}), overwrite, inputs)

    with ExitStack() as held, closing(ChunkEncoder(compress, threads)) as encoder:
        with replacing(address.file, sync) as out:
            adding = address.path != "/" and paths.exists(address.file)
            out.replaces_any = overwrite == "always" and address.path == "/"
            # Held until after the rename.
            original = held.enter_context(graft.open_original(out)) if adding else None
            if guard:
                guard()
            required = check()
            if not adding and overwrite != "always" and paths.exists(address.file):
                # What it adds would be lost. A batch has too many files to search the processes for each.
                out.last_checks.append(partial(check_not_being_written, out.target, search_processes=sync))
            first = held.enter_context(graft.scratch_file(out)) if adding else out
            checksums = _write_file(
                first, group, graft.SCRATCH_PATH if adding else address.path, encoder, rows
            )
            if rows is not None:  # Only now is the checksum of a streamed input known.
                check()
            check_values(address, required, json.loads(checksums))
            out.last_checks.append(partial(record_origin, out, address, inputs))
            if original is not None:
                graft.graft(first, original, out, address)
        return first.size


def _write_file(
    out: Temporary, group: schema.NewGroup, path: str, encoder: ChunkEncoder, rows: Slabs | None
) -> str:
    """Write a file with one result, at `path`. Returns that result's `checksums` attribute."""
    total = sum({id(dataset.array): dataset.nbytes for dataset in group.all_datasets()}.values())
    out.check_room(total if encoder.compression == "none" else total // _BEST_RATIO)
    file = FileWriter(out)
    root = node = _write_group(DatasetWriter(file, encoder, total), group, encoder.compression, {}, rows)
    for name in reversed(path.split("/")):
        root = ObjectHeader({}, members={name: root}) if name else root
    file.finish(root)
    return node.attrs["checksums"]


def _write_group(
    writer: DatasetWriter,
    group: schema.NewGroup,
    compression: str,
    source: Mapping[str, str],
    rows: Slabs | None,
) -> ObjectHeader:
    if rows is None:
        written = {name: writer.add(dataset) for name, dataset in group.datasets.items()}
    else:
        slabs = ({name: schema.storable(array)[0] for name, array in slab.items()} for slab in rows)
        written = writer.add_rows(group.datasets, slabs)
    members: dict[str, Any] = {}
    for path, dataset in written.items():
        (*folders, name), parent = path.split("/"), members
        for folder in folders:
            parent = parent.setdefault(folder, ObjectHeader({}, members={})).members
        parent[name] = dataset.node
    checksums = {name: dataset.checksum for name, dataset in written.items()}
    attrs = schema.group_attributes(group.result, compression, source)
    if group.layers:
        source = {name: attrs[name] for name in ("source", "source_checksum") if name in attrs}
        distinct = dict.fromkeys(group.layers.values())
        nodes = {layer: _write_group(writer, layer, compression, source, None) for layer in distinct}
        layers = {name: nodes[layer] for name, layer in group.layers.items()}
        members["layers"] = ObjectHeader({}, members=layers)
        for name, layer in layers.items():
            inner = json.loads(layer.attrs["checksums"])
            checksums.update((f"layers/{name}/{path}", value) for path, value in inner.items())
    attrs["checksums"] = json.dumps(checksums)
    holders = {".": attrs} | {
        path: {TYPE_KEY: dataset.array.dtype.name, **dataset.attrs}
        for path, dataset in group.datasets.items()
    }
    return ObjectHeader(attrs | {OF_ATTRIBUTES: attribute_checksums(holders)}, members=members)
