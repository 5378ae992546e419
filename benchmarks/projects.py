"""The unmodified backbones of OpenPCDet, Pointcept and mmdetection3d, on spconv and then on `voxtool.torch`.

Both get one state dict, and run in training mode in float32. The figures are relative errors in the 2-norm.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import voxtool.torch
from benchmarks.checkouts import FOLDERS, importable
from benchmarks.harness import Table
from tests.helpers.scenes import lidar, shell
from tests.helpers.switch import switched
from voxtool.adapters.spconv import use_voxtool

GRID = np.array([384, 384, 40])
RANGE, VOXEL = [0, 0, -2, 38.4, 38.4, 4], [0.1, 0.1, 0.15]


class Case(NamedTuple):
    name: str
    make: Callable[[], Any]
    run: Callable[[Any], Any]
    """From the model to one dense tensor."""
    repeats: bool = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = ", ".join(FOLDERS.values())
    parser.add_argument("--checkouts", type=Path, required=True, help=f"a folder that holds {names}")


def _features(rows: int, channels: int) -> torch.Tensor:
    return torch.randn(rows, channels, generator=torch.Generator().manual_seed(0))


def driving_frames(device: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Features and shuffled rows of two frames, cut to `GRID`."""
    rows = lidar(2)[0] - np.array([0, 0, 752, 752], np.int32)
    rows = np.random.default_rng(0).permutation(rows[((rows[:, 2:] >= 0) & (rows[:, 2:] < GRID[:2])).all(1)])
    return _features(len(rows), 5).to(device), torch.from_numpy(rows).to(device)


def _detection_cases(device: str) -> Iterator[Case]:
    features, rows = driving_frames(device)
    pillars = rows[:, [0, 2, 3]].unique(dim=0)
    batch = {"voxel_features": features, "voxel_coords": rows, "batch_size": 2}
    batch |= {"pillar_features": _features(len(pillars), 32).to(device), "pillar_coords": pillars}

    def case(name: str, file: str, kind: str, result: Callable[[Any], Any], *more: Any) -> Case:
        backbone = getattr(import_module(f"pcdet.models.backbones_3d.{file}"), kind)
        return Case(name, lambda: backbone({}, 5, GRID, *more), lambda model: result(model(dict(batch))))

    def encoded(outputs: Any) -> Any:
        return outputs["encoded_spconv_tensor"].dense()

    def with_points(outputs: Any) -> Any:
        return torch.cat([encoded(outputs).flatten(), outputs["point_features"].flatten()])

    def coarsest(outputs: Any) -> Any:
        return outputs["multi_scale_2d_features"]["x_conv5"]

    yield case("OpenPCDet SECOND", "spconv_backbone", "VoxelBackBone8x", encoded)
    yield case("OpenPCDet CenterPoint", "spconv_backbone", "VoxelResBackBone8x", encoded)
    yield case("OpenPCDet Part-A2", "spconv_unet", "UNetV2", with_points, VOXEL, RANGE)
    yield case("OpenPCDet VoxelNeXt", "spconv_backbone_voxelnext", "VoxelResBackBone8xVoxelNeXt", encoded)
    yield case("OpenPCDet PillarNet", "spconv_backbone_2d", "PillarRes18BackBone8x", coarsest)

    encoder = import_module("mmdet3d.models.middle_encoders.sparse_encoder").SparseEncoder
    residual = {
        "encoder_channels": ((16, 16, 32), (32, 32, 64), (64, 64, 128), (128, 128)),
        "encoder_paddings": ((0, 0, 1), (0, 0, 1), (0, 0, [0, 1, 1]), (0, 0)),
        "block_type": "basicblock",
    }
    for name, options in (("SparseEncoder", {}), ("SparseEncoder, residual", residual)):
        yield Case(
            f"mmdetection3d {name}",
            lambda options=options: encoder(5, [41, 384, 384], **options),
            lambda model: model(features, rows, 2),
        )


def indoor_batch(device: str, side: int, mix: bool) -> dict[str, torch.Tensor]:
    """Four scenes through Pointcept's own collation, which with `mix` puts them two to a batch number."""
    scenes = []
    for number in range(4):
        cells = np.random.default_rng(number).permutation(shell(side + 4 * number)[0][:, 1:])
        cells = torch.from_numpy(cells).long()
        scene = {"grid_coord": cells, "coord": 0.02 * cells, "offset": torch.tensor([len(cells)])}
        scenes.append(scene | {"feat": _features(len(cells), 6)})
    batch = import_module("pointcept.datasets.utils").point_collate_fn(scenes, mix_prob=mix)
    return {key: value.to(device) for key, value in batch.items()}


def _segmentation_cases(device: str) -> Iterator[Case]:
    unet = import_module("pointcept.models.sparse_unet.spconv_unet_v1m1_base").SpUNetBase
    transformer = import_module("pointcept.models.point_transformer_v3.point_transformer_v3m1_base")
    for mix in (False, True):
        batch, suffix = indoor_batch(device, 32 if device == "cpu" else 64, mix), ", Mix3D" if mix else ""
        yield Case(f"Pointcept SpUNet{suffix}", lambda: unet(6, 20), lambda model, b=batch: model(b), mix)
        yield Case(
            f"Pointcept PTv3{suffix}",
            lambda: transformer.PointTransformerV3(enable_flash=False, drop_path=0),
            lambda model, b=batch: model(dict(b)).feat,
            mix,
        )


def _results(case: Case, model: Any, backward: bool) -> list[torch.Tensor]:
    """The output, and all of the parameters' gradients as one vector."""
    torch.manual_seed(0)
    with torch.set_grad_enabled(backward):
        output = case.run(model)
    if not backward:
        return [output]
    weights = _features(output.numel(), 1).view_as(output).to(output.device)
    gradients = torch.autograd.grad(output, list(model.parameters()), weights, allow_unused=True)
    return [output.detach(), torch.cat([each.flatten() for each in gradients if each is not None])]


def _smooth(model: Any) -> Any:
    """Without the kinks of ReLU and max pooling, where rounding alone switches whole gradients on and off."""
    for module in model.modules():
        if getattr(module, "reduce", None) == "max":  # PTv3's pooling
            module.reduce = "mean"
        for name, child in module.named_children():
            if isinstance(child, torch.nn.ReLU):
                module.add_module(name, torch.nn.SiLU())
    return model


def _error(found: torch.Tensor, expected: torch.Tensor) -> float:
    return ((found - expected).double().norm() / expected.double().norm()).item()


def _run_all(root: Path, device: str, states: dict[str, Any], adapt: bool) -> dict[str, list[torch.Tensor]]:
    """Each case's output and, on a GPU, its gradients as it is and without its kinks."""
    results, backward = {}, device != "cpu"  # spconv's CPU build has no working backward pass.
    with importable(root):
        for case in (*_detection_cases(device), *_segmentation_cases(device)):
            model = case.make()
            model.load_state_dict(states.setdefault(case.name, model.state_dict()))
            # spconv lets any row of a repeated cell stand for it. The adapter gives it voxtool's rule.
            with use_voxtool() if adapt and case.repeats else nullcontext():
                results[case.name] = _results(case, model.to(device), backward)
                results[case.name] += _results(case, _smooth(model), True)[1:] if backward else []
    return results


def _as_batch(x: Any) -> dict[str, Any]:
    return {"voxel_features": x.features, "voxel_coords": x.indices, "batch_size": x.batch_size}


def _unet_logits(unet: Any, x: Any) -> Any:
    """SpUNet's layers, without its `forward`, which sizes the grid from the points on the host."""
    skips = [unet.conv_input(x)]
    for down, encode in zip(unet.down, unet.enc, strict=True):
        skips.append(encode(down(skips[-1])))
    x = skips.pop()
    for up, decode in zip(unet.up[::-1], unet.dec[::-1], strict=True):
        x = up(x)
        x = decode(x.replace_feature(torch.cat([x.features, skips.pop().features], 1)))
    return unet.final(x).features


def _saved_error(model: Any, x: Any, device: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        example = x.select_by_index(x.indices[:, 3] % 8 > 0)
        voxtool.torch.save_model(model, example, path := Path(folder, "model.h5"))
        result = voxtool.load_model(path, device=device)(x)
    return _error(torch.from_dlpack(result.features if result.dense is None else result.dense), model(x))


def _frozen_table(root: Path, device: str) -> Table:
    table = Table("The same backbones frozen and saved: relative error against the model, on other frames")
    features, rows = driving_frames(device)
    driving = voxtool.torch.SparseConvTensor(features, rows, [41, *GRID[:2]], 2)
    cells = torch.from_numpy(shell(48)[0]).to(device)
    indoor = voxtool.torch.SparseConvTensor(_features(len(cells), 6).to(device), cells, [144] * 3, 1)

    def encoded(model: Any, x: Any) -> Any:
        return model(_as_batch(x))["encoded_spconv_tensor"].dense()

    wrappers = {
        "OpenPCDet SECOND": (encoded, driving),
        "OpenPCDet CenterPoint": (encoded, driving),
        "OpenPCDet Part-A2": (lambda model, x: model(_as_batch(x))["point_features"], driving),
        "mmdetection3d SparseEncoder, residual": (lambda model, x: model(*_as_batch(x).values()), driving),
        "Pointcept SpUNet": (_unet_logits, indoor),
    }
    with importable(root), torch.no_grad():
        for case in (*_detection_cases(device), *_segmentation_cases(device)):
            if case.name in wrappers:
                wrapper, x = wrappers[case.name]
                model = partial(wrapper, case.make().to(device))
                model(x)  # In training mode, which moves the BatchNorms' statistics.
                model.args[0].eval()
                frozen = voxtool.torch.freeze(model, x.select_by_index(x.indices[:, 3] % 8 > 0))
                error = _error(frozen(x), model(x))
                row = {"backbone": case.name, "output": error, "as a graph": not frozen.ungraphed_calls}
                if "Part-A2" not in case.name:  # It sums groups of channels, which a model file cannot.
                    row["saved"] = _saved_error(model, x, device)
                table.rows.append(row | {"same": max(error, row.get("saved", 0)) < 1e-4})
    return table


class _Encoder(torch.nn.Module):
    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, x: Any) -> Any:
        return self.backbone(_as_batch(x))["encoded_spconv_tensor"].dense()


def _compiled_table(root: Path, device: str) -> Table:
    table = Table("OpenPCDet's SECOND as one graph: relative error against the model, on another frame")
    x = voxtool.torch.SparseConvTensor(*driving_frames(device), [41, *GRID[:2]], 2)
    example, rows = x.select_by_index(x.indices[:, 3] % 8 > 0), torch.export.Dim("rows")
    with importable(root), torch.no_grad():
        model = _Encoder(next(_detection_cases(device)).make()).to(device)
        model(x)  # In training mode, which moves the BatchNorms' statistics.
        compiled = torch.compile(model.eval(), fullgraph=True, dynamic=True)
        compiled(example)
        program = torch.export.export(model, (example,), dynamic_shapes=([{0: rows}, {0: rows}],))
        with torch.compiler.set_stance("fail_on_recompile"):
            for name, each in (("torch.compile", compiled), ("torch.export", program.module())):
                error = _error(each(x), model(x))
                table.rows.append({"through": name, "output": error, "same": error < 1e-4})
    return table


def run(args: argparse.Namespace) -> Iterator[Table]:
    device, states = args.device.name, {}
    torch.backends.cudnn.allow_tf32 = False
    if device == "cpu":
        torch.set_num_threads(1)  # spconv's CPU build gives wrong rows with more.
    expected = _run_all(args.checkouts, device, states, adapt=True)
    table = Table("Unmodified backbones on voxtool.torch: relative error against spconv")
    with switched():
        for name, results in _run_all(args.checkouts, device, states, adapt=False).items():
            errors = map(_error, results, expected[name])
            columns = dict(zip(("output", "gradients", "gradients, no kinks"), errors, strict=False))
            same = columns["output"] < 1e-3 and columns.get("gradients, no kinks", 0) < 1e-3
            table.rows.append({"backbone": name, **columns, "same": same})
        yield table
        yield (frozen := _frozen_table(args.checkouts, device))
        yield (compiled := _compiled_table(args.checkouts, device))
    if not all(row["same"] for row in (*table.rows, *frozen.rows, *compiled.rows)):
        raise SystemExit("The answers differ.")
