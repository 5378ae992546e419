"""Rulebooks from voxtool in an unmodified spconv network."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from typing import Any

from voxtool.core.errors import MissingExtraError, OptionError, VoxtoolError
from voxtool.ops.rulebook import Network, Rulebook

__all__ = ["use_voxtool"]

_SERIES, _TESTED = "2.3.", "2.3.8"


@contextmanager
def use_voxtool(
    replay: str | os.PathLike[str] | Network | Rulebook | None = None,
    *,
    record: str | os.PathLike[str] | None = None,
    force: bool = False,
) -> Iterator[None]:
    """Inside the block, spconv's layers take their rulebooks from voxtool, in every thread.

    They are built as the model runs, unless `replay` gives a network or a rulebook, or a file that holds one.
    With `record`, the layers of the first forward pass are written to that path as a network TOML when the
    block ends. An existing file is replaced only with `force`.
    """
    ops = _import_spconv()
    from voxtool.adapters.spconv.hooks import Hooks
    from voxtool.adapters.spconv.layers import Layers
    from voxtool.adapters.spconv.one_thread import one_thread_patches
    from voxtool.adapters.spconv.patching import patched
    from voxtool.adapters.spconv.sources import Live, Replay
    from voxtool.torch.recording import Recorder

    hooks = Hooks(Live() if replay is None else Replay(replay))
    recorder = None if record is None else Recorder(record, force)
    patches = [
        (ops, "get_indice_pairs", hooks.native),
        (ops, "get_indice_pairs_implicit_gemm", hooks.implicit_gemm),
        *Layers(recorder).patches(),
        *one_thread_patches(),
    ]
    with patched(patches), nullcontext() if replay is None and record is None else _refusing_own_layers():
        yield
    if recorder:
        recorder.write()


def _refusing_own_layers() -> Any:
    """A block in which the layers of `voxtool.torch` raise an error. They would neither replay nor record."""
    from torch.nn.modules.module import register_module_forward_pre_hook

    from voxtool.torch import SparseModule

    def refuse(module: Any, inputs: Any) -> None:
        if isinstance(module, SparseModule):
            raise OptionError(
                f"replay and record reach only spconv's layers, not voxtool's {type(module).__name__}.",
                "Run it outside use_voxtool. To record such a model, use voxtool.torch.record.",
            )

    return register_module_forward_pre_hook(refuse)


def _import_spconv() -> Any:
    try:
        spconv = import_module("spconv")
        if hasattr(spconv, "voxtool_version"):
            raise VoxtoolError(
                "`import spconv` already gives voxtool's own layers.", "Leave out use_voxtool."
            )
        version = str(getattr(spconv, "__version__", "1.x"))
        if not version.startswith(_SERIES):
            raise VoxtoolError(
                f"spconv {version} is installed, but the adapter replaces functions of spconv {_SERIES}x.",
                f"Install spconv {_TESTED}, which it is tested with.",
            )
        if version != _TESTED:
            warnings.warn(
                f"voxtool's adapter is tested with spconv {_TESTED}, not {version}. "
                "Compare your model's outputs with and without it before you rely on it.",
                stacklevel=4,
            )
        return import_module("spconv.pytorch.ops")
    except ImportError as error:
        raise MissingExtraError(
            f"The spconv adapter needs spconv and torch ({error}).",
            f"Install torch, and spconv {_TESTED} in the build that suits it, such as spconv-cu126.",
        ) from error
