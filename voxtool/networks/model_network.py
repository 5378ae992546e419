"""The network file inside a saved model, which `--config` reads without the weights."""

import os
from typing import Any

import h5py

from voxtool.core.errors import FileError
from voxtool.core.results import StoredModel
from voxtool.inputs.formats.checksums import ResultDataset, broken, read_checksums
from voxtool.inputs.formats.hdf5 import open_hdf5, read_attribute, read_dataset
from voxtool.inputs.formats.heap import check_heap
from voxtool.remote import paths


def network_of_model(path: str) -> tuple[str, Any] | None:
    """The TOML text and the model's period, if it has one. None if the file is not HDF5."""
    if not (
        paths.isfile(path)
        and paths.access(path, os.R_OK)
        and h5py.is_hdf5(paths.local_copy(paths.as_path(path)))
    ):
        return None
    with open_hdf5(path) as file:
        check_heap(file)
        if read_attribute(file, "kind") != StoredModel.kind:
            raise FileError(
                "This HDF5 file is no saved model.", "Name a network TOML file, or a saved model."
            )
        dataset = file.get("network")
        if not isinstance(dataset, h5py.Dataset) or dataset.ndim != 1 or dataset.dtype.kind != "S":
            raise broken(file, "lacks the dataset network")
        ResultDataset(dataset, read_checksums(file).get("network", ""), None).check(
            lines := read_dataset(dataset)
        )
        return b"\n".join(lines.tolist()).decode(errors="replace"), read_attribute(file, "period")
