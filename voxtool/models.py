"""Opening model files, which joins the store to the networks."""

import os

from voxtool.backends.device import choose_device
from voxtool.core.errors import FileError, VoxtoolError
from voxtool.core.results import StoredModel
from voxtool.core.urls import without_credentials
from voxtool.networks.model.loaded import LoadedModel
from voxtool.networks.model.saved import SavedModel
from voxtool.store.results import load


def read_model(path: str | os.PathLike[str]) -> SavedModel:
    """The model at `FILE` or `FILE::/group`, with its checksums and its operations checked."""
    remedy = "Name a file that voxtool.torch.save_model wrote."
    if (
        (path := without_credentials(os.fspath(path)))
        .lower()
        .endswith((".pt", ".pth", ".ckpt", ".safetensors", ".onnx"))
    ):
        raise FileError("This is a checkpoint or another tool's model.", remedy, path)
    if not isinstance(stored := load(path), StoredModel):
        raise FileError(f"It holds a {stored.kind} result, and no model.", remedy, path)
    try:
        return SavedModel(stored, os.path.basename(path))
    except VoxtoolError as error:
        raise error.at(path) from None


def load_model(path: str | os.PathLike[str], *, device: str = "auto") -> LoadedModel:
    """A model that `voxtool.torch.save_model` wrote. Call it on points or voxels. It needs no torch.

    Args:
        path: The model file.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
    """
    return LoadedModel(read_model(path), choose_device(str(device)))
