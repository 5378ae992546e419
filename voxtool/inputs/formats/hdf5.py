"""Opening HDF5 files and reading datasets, refusing what h5py would silently read wrongly."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import singledispatch
from math import prod
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from voxtool.core.dtypes import native
from voxtool.core.errors import FileError
from voxtool.core.extras import require
from voxtool.core.limits import format_bytes, format_shape
from voxtool.core.progress import report
from voxtool.host.memory import check_host_memory
from voxtool.inputs.formats.files import CHECK_SUFFIX, parsing, read_head, reading, truncated
from voxtool.remote.copies import is_copy
from voxtool.remote.paths import as_path, local_copy

SIGNATURE = b"\x89HDF\r\n\x1a\n"
NO_NEIGHBOURS = "From a URL or a file object, only the file itself is read: name the other, or download both."
_STEP_BYTES = 64 << 20
_CACHE_BYTES, _MAX_CACHE_BYTES = 256 << 10, 128 << 20
_MAX_VIRTUAL_DEPTH = 8
_MAX_MISSING_BLOCKS = 16
_FILTERS = {307: "bzip2", 32001: "Blosc", 32004: "LZ4", 32008: "bitshuffle", 32015: "zstd", 32026: "Blosc2"}


@parsing()
def open_file(path: Path) -> h5py.File:
    """Open a file, or say what is wrong with it. HDF5 tells its reasons apart only in words."""
    head = read_head(path)
    try:
        return h5py.File(local_copy(path), "r")
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EWOULDBLOCK) or "already open for write" in str(error):
            cause = "A program has it open for writing, or died while it had."
            raise FileError(cause, "Close it there and try again.") from None
        if "truncated file" in str(error) or (head.startswith(SIGNATURE[: len(head)]) and len(head) < 128):
            size = path.stat().st_size
            raise truncated(f"it ends after {size:,} bytes, short of its stated length") from None
        if head.startswith(b"MATLAB 5"):
            raise FileError("This is an older MATLAB file, not HDF5.", "Save it again with -v7.3.") from None
        if head.startswith(b"CDF"):
            raise FileError("This is classic netCDF, not HDF5.", "Convert it with `nccopy -k nc4`.") from None
        if "signature not found" in str(error):
            raise FileError("This is not an HDF5 file.", CHECK_SUFFIX) from None
        raise


@contextmanager
def open_hdf5(path: str | os.PathLike[str]) -> Iterator[h5py.File]:
    """Open a file to read. Whatever goes wrong inside becomes a voxtool error that names the file."""
    with reading(path := as_path(path)), parsing(), open_file(path) as file:
        yield file


def bound_metadata_cache(group: h5py.Group) -> None:
    """Keep memory flat while going through a large group, with room for its names, which are one block.

    HDF5 counts cached objects by their size in the file, a tenth or less of what they take in memory.
    """
    file = h5py.h5i.get_file_id(group.id)
    config = file.get_mdc_config()
    size = h5py.h5o.get_info(group.id).meta_size.obj.heap_size + _CACHE_BYTES
    size = max(size, config.max_size) if config.min_size == config.max_size else size  # an outer group's too
    config.set_initial_size = True
    config.initial_size = config.min_size = config.max_size = min(size, _MAX_CACHE_BYTES)
    file.set_mdc_config(config)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def stored_attribute(holder: h5py.HLObject, name: str) -> Any:
    """An attribute in its stored type; None if it is absent or has no value."""
    if not h5py.h5a.exists(holder.id, name.encode()):
        return None
    if h5py.h5a.open(holder.id, name.encode()).get_type().get_class() == h5py.h5t.VLEN:
        return None  # one flipped bit turns text into this class, and reading it crashes HDF5
    value = holder.attrs[name]
    return None if isinstance(value, h5py.Empty) else value


@singledispatch
def read_attribute(holder: h5py.HLObject, name: str) -> Any:
    """An attribute as text, a Python number or a list of them; None if it is absent or has no value."""
    return _plain(stored_attribute(holder, name))


def check_filters(dataset: h5py.Dataset, plist: Any) -> None:
    """Load the filters that a dataset needs, or say which is missing."""
    for index in range(plist.get_nfilters()):
        code, _, _, stored_name = plist.get_filter(index)
        if not h5py.h5z.filter_avail(code):
            name = _FILTERS.get(code) or stored_name.decode(errors="replace")[:40] or "unnamed"
            label = f"the {name} filter (id {code})"
            require("hdf5plugin", "compress", f"Reading {dataset.name}, compressed with {label},")
            if not h5py.h5z.filter_avail(code):
                cause = f"{dataset.name} is compressed with {label}, which hdf5plugin does not have."
                raise FileError(cause, "Point HDF5_PLUGIN_PATH at the filter, or save the data with gzip.")


def source_file(dataset: h5py.Dataset, name: str) -> Path | None:
    """Where HDF5 finds a virtual dataset's source, trying the places in its order."""
    own = Path(dataset.file.filename)
    if name == ".":
        return own
    if is_copy(str(own)):
        raise FileError(f"{dataset.name} is a virtual dataset with sources in {name}.", NO_NEIGHBOURS)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(own.parent))
    folders = [*filter(None, prefixes.split(os.pathsep)), str(own.parent), ".", str(own.resolve().parent)]
    given = Path(name)
    places = [given] if given.is_absolute() else []
    places += [Path(folder, given.name if given.is_absolute() else given) for folder in folders]
    return next((place for place in places if place.is_file()), None)


def virtual_sources(dataset: h5py.Dataset) -> Iterator[tuple[int | None, str, str, Any]]:
    """Each mapping's size, if it has an end, and its source's file, name and selection.

    A name with `%b` stands for one source for each block, numbered from 0.
    """
    for region, file_name, name, selection in dataset.virtual_sources():
        blocks, size = 1, _selected(region)
        if "%b" in f"{file_name} {name}".replace("%%", ""):
            start, stride, count, block = region.get_regular_hyperslab()
            axis = count.index(h5py.h5s.UNLIMITED)
            blocks = max(len(range(start[axis], dataset.shape[axis], stride[axis])), 1)
            size = prod(block) * prod(count) // count[axis]
            # HDF5 ends the dataset at the first block that is missing. Make that one count if others follow.
            later = (_numbered((file_name, name), blocks + gap) for gap in range(1, _MAX_MISSING_BLOCKS))
            blocks += any(_exists(dataset, *source) for source in later)
        for number in range(blocks):
            yield size, *_numbered((file_name, name), number), selection


def _numbered(names: tuple[str, str], block: int) -> tuple[str, str]:
    file_name, name = (re.sub("%[b%]", lambda m: "%" if m[0] == "%%" else str(block), text) for text in names)
    return file_name, name


def _exists(dataset: h5py.Dataset, file_name: str, name: str) -> bool:
    if not (path := source_file(dataset, file_name)):
        return False
    with open_file(path) as file:
        return name in file


def _check_virtual(dataset: h5py.Dataset, sparse: bool, depth: int) -> None:
    """HDF5 puts fill values in place of any source that it cannot read."""
    mapped = 0
    for size, file_name, name, selection in virtual_sources(dataset):
        problem = "is missing"
        if depth >= _MAX_VIRTUAL_DEPTH:
            problem = "leads back to itself"
        elif path := source_file(dataset, file_name):
            with open_file(path) as file:
                if isinstance(source := file.get(name), h5py.Dataset) and source.shape is not None:
                    check_dataset(source, sparse, depth + 1)
                    problem = "" if _holds(source, selection, size or 0) else "is smaller than its mapping"
        if problem:
            cause = f"{dataset.name} is a virtual dataset whose source {file_name}::{name} {problem}."
            raise FileError(cause, "Put the source back beside this file.")
        mapped += dataset.size if size is None else size
    if mapped < (1 if sparse else dataset.size):
        share = f"{mapped:,} of its {dataset.size:,} values"
        cause = f"{dataset.name} is a virtual dataset with sources for only {share}."
        raise FileError(cause, "Map the rest, or read the sources themselves.")


def _selected(space: Any) -> int | None:
    """The size of a selection. One without an end has no size."""
    with suppress(RuntimeError, ValueError):
        return space.get_select_npoints()
    return None


def _holds(source: h5py.Dataset, selection: Any, size: int) -> bool:
    if selection.get_select_type() == h5py.h5s.SEL_HYPERSLABS and _selected(selection):
        last = selection.get_select_bounds()[1]
        return len(last) == source.ndim and all(i < n for i, n in zip(last, source.shape, strict=True))
    return source.size >= size


def chunk_count(dataset: h5py.Dataset) -> int:
    """How many chunks a chunked dataset has once it is all written."""
    return prod(-(-size // chunk) for size, chunk in zip(dataset.shape, dataset.chunks, strict=True))


def check_dataset(dataset: h5py.Dataset, sparse: bool = False, depth: int = 0) -> None:
    """Refuse a dataset whose values are not in the file. A `sparse` one may have unwritten chunks."""
    if not dataset.size or (dataset.id.get_offset() is not None and dataset.id.get_storage_size()):
        return  # nothing to read, or one plain block in this file
    plist = dataset.id.get_create_plist()
    if plist.get_external_count():
        cause = f"{dataset.name} uses external raw storage: its bytes are another file's, unchecked."
        raise FileError(cause, "If you trust it, copy the data in with `h5repack -l CONTI`.")
    if plist.get_layout() == h5py.h5d.VIRTUAL:
        return _check_virtual(dataset, sparse, depth)
    if not dataset.id.get_storage_size():
        problem = "was never written"
    elif dataset.chunks and not sparse and (written := dataset.id.get_num_chunks()) < chunk_count(dataset):
        problem = f"was only partly written ({written:,} of {chunk_count(dataset):,} chunks)"
    else:
        return check_filters(dataset, plist)
    size = f"{format_shape(dataset.shape) or 1} values ({format_bytes(dataset.nbytes)})"
    cause = f"{dataset.name} declares {size} but {problem}."
    raise FileError(cause, "Check that the program that made it finished.")


def read_dataset(dataset: h5py.Dataset) -> np.ndarray:
    """All of a dataset, in its stored type: HDF5's own conversions clamp without a word."""
    shape, dtype = dataset.shape, dataset.dtype
    if shape is None:
        raise FileError(f"{dataset.name} has no values (a null dataspace).", "Name another dataset.")
    nbytes = prod(shape) * dtype.itemsize
    if nbytes > _STEP_BYTES:
        what = f"Reading {dataset.name} ({format_shape(shape)} {dtype.name})"
        check_host_memory(nbytes if dtype.isnative else 2 * nbytes, what)
    check_dataset(dataset)
    if not nbytes or dtype.kind not in "biufc":
        return native(np.asarray(dataset[...]))
    array = np.empty(shape, dtype)
    if nbytes <= _STEP_BYTES:
        dataset.id.read(h5py.h5s.ALL, h5py.h5s.ALL, array)
        return native(array)
    unit = dataset.chunks[0] if dataset.chunks else 1
    step = max(_STEP_BYTES * shape[0] // nbytes // unit, 1) * unit
    for start in range(0, shape[0], step):
        rows = np.s_[start : start + step]
        dataset.read_direct(array, rows, rows)
        report("Reading", min(start + step, shape[0]), shape[0])
    return native(array)
