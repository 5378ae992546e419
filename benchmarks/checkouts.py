"""Imports single files of OpenPCDet, Pointcept and mmdetection3d from checkouts, with nothing installed.

The projects' packages import compiled extensions that their backbones never call. So most `__init__.py`
files are skipped, and other libraries are placeholders, apart from the few functions that backbones do call.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

FOLDERS = {"pcdet": "OpenPCDet", "pointcept": "Pointcept", "mmdet3d": "mmdetection3d"}
_REAL_PACKAGES = ("pointcept.models.utils", "mmdet3d.models.layers.spconv")
_PLACEHOLDERS = (
    *("SharedArray", "addict", "mmcv", "mmdet", "mmengine", "skimage", "timm", "torch_geometric"),
    *("torch_scatter", "torchvision", "pcdet.ops", "pcdet.utils.box_utils", "pointcept.engines"),
    *("pointcept.models.builder", "pointcept.models.point_prompt_training"),
    *("mmdet3d.registry", "mmdet3d.structures", "mmdet3d.utils"),
)


class _Registry(dict[str, Any]):
    def register_module(self, *names: str) -> Any:
        return lambda kind: kind

    def _register_module(self, kind: Any, name: str, force: bool) -> None:
        self[name] = kind


class _Attributes(dict[str, Any]):
    __setattr__ = dict.__setitem__

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


_MODELS = _Registry()


def _build_conv(config: dict[str, Any], *arguments: Any, **options: Any) -> nn.Module:
    config = dict(config)
    return _MODELS[config.pop("type")](*arguments, **options, **config)


def _build_norm(config: dict[str, Any], channels: int) -> tuple[str, nn.Module]:
    return "bn", nn.BatchNorm1d(channels, **{key: value for key, value in config.items() if key != "type"})


class _BasicBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, downsample: Any, conv_cfg: Any, norm_cfg: Any):
        nn.Module.__init__(self)
        self.conv1 = _build_conv(conv_cfg, inputs, width, 3, stride=stride, padding=1, bias=False)
        self.conv2 = _build_conv(conv_cfg, width, width, 3, padding=1, bias=False)
        self.norm1, self.norm2 = (_build_norm(norm_cfg, width)[1] for _ in range(2))
        self.relu, self.downsample = nn.ReLU(inplace=True), downsample


def _segment_csr(values: torch.Tensor, offsets: torch.Tensor, reduce: str) -> torch.Tensor:
    return torch.segment_reduce(values, reduce, offsets=offsets)


_WORKING = {
    "BasicBlock": _BasicBlock,
    "Dict": _Attributes,
    "MODELS": _MODELS,
    "amp": _Attributes(autocast=lambda enabled: lambda function: function),
    "build_conv_layer": _build_conv,
    "build_norm_layer": _build_norm,
    "segment_csr": _segment_csr,
    "trunc_normal_": nn.init.trunc_normal_,
}


def _placeholder(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return _WORKING[name] if name in _WORKING else type(name, (), {})


def _within(name: str, packages: tuple[str, ...]) -> bool:
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


class _Finder(MetaPathFinder, Loader):
    def __init__(self, root: Path) -> None:
        self._root = root

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if _within(name, _PLACEHOLDERS):
            return ModuleSpec(name, self, is_package=True)
        project = FOLDERS.get(name.partition(".")[0])
        if project is None or _within(name, _REAL_PACKAGES):
            return None
        folder, spec = self._root.joinpath(project, *name.split(".")), ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        return spec if folder.is_dir() else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _placeholder


@contextmanager
def importable(root: Path) -> Iterator[None]:
    """Inside the block, the projects under `root` import, with whatever `import spconv` then gives."""
    finder = _Finder(root)
    sys.meta_path.insert(0, finder)
    try:
        import mmdet3d.models.layers.sparse_block as blocks

        vars(sys.modules["mmdet3d.models.layers"]).update(
            SparseBasicBlock=blocks.SparseBasicBlock, make_sparse_convmodule=blocks.make_sparse_convmodule
        )
        yield
    finally:
        sys.meta_path.remove(finder)
        for name in [name for name in sys.modules if _within(name, (*FOLDERS, *_PLACEHOLDERS))]:
            del sys.modules[name]
