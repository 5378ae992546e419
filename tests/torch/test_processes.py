"""`import spconv` as voxtool, in this process and in those that it starts, and distributed training."""

import os
import subprocess
import sys
import textwrap

import pytest

from tests.helpers.optional import installed

pytestmark = installed("torch")


def python(tmp_path, source, *before):
    script = tmp_path / "script.py"
    script.write_text(textwrap.dedent(source))
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, *before, script],
        capture_output=True,
        text=True,
        timeout=240,
        env=environment,
        cwd=tmp_path,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_install_gives_what_projects_import_and_reaches_spawned_workers(tmp_path):
    (tmp_path / "spconv.py").write_text("# An installed spconv, which was imported too early.")
    source = """
        import multiprocessing

        def voxelize():
            import cumm.tensorview as tv
            import numpy as np
            from spconv.utils import Point2VoxelCPU3d

            voxelizer = Point2VoxelCPU3d([1, 1, 1], [0, 0, 0, 4, 4, 4], 3, 10, 2)
            found = voxelizer.point_to_voxel(tv.from_numpy(np.array([[3, 2, 1], [0, 0, 0], [3, 2, 1]], "f4")))
            assert [each.numpy().tolist() for each in found[1:]] == [[[1, 2, 3], [0, 0, 0]], [2, 1]]
            print("voxelized")

        if __name__ == "__main__":
            import sys, pytest, spconv, voxtool.torch

            with pytest.raises(voxtool.VoxtoolError, match="imported before"):
                voxtool.torch.install()
            del sys.modules["spconv"]
            voxtool.torch.install()
            worker = multiprocessing.get_context("spawn").Process(target=voxelize)
            worker.start()

            import spconv
            voxtool.torch.install()
            assert float(spconv.__version__[2:]) >= 2.2
            spconv.constants.SPCONV_USE_DIRECT_TABLE = False
            import spconv.pytorch as layers
            from spconv.core import ConvAlgo
            from spconv.pytorch import ops
            from spconv.pytorch.conv import SparseConvolution
            from spconv.pytorch.identity import Identity
            from spconv.pytorch.modules import is_spconv_module
            from spconv.pytorch.utils import PointToVoxel

            assert layers is voxtool.torch and ConvAlgo is ops.ConvAlgo
            assert layers.identity.Identity is layers.Identity is Identity
            layer = layers.SubMConv3d(1, 1, 3, algo=ConvAlgo.Native)
            assert isinstance(layer, SparseConvolution) and is_spconv_module(layer)
            # mmdetection3d replaces this method, and expects convolutions to inherit it.
            layers.SparseModule._load_from_state_dict = lambda *_: print("replaced", flush=True)
            layer.load_state_dict({})
            with pytest.raises(voxtool.VoxtoolError, match="already gives"):
                from voxtool.adapters.spconv import use_voxtool
                use_voxtool().__enter__()
            worker.join()
    """
    assert sorted(python(tmp_path, source)) == ["replaced", "voxelized"]


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.real_gpu)])
def test_unedited_code_trains_on_two_ranks_as_one_process_would(where, tmp_path):
    source = f"""
        import spconv.pytorch as spconv
        import torch
        from torch import distributed, nn

        from tests.helpers import sparse_layers as layers

        assert spconv.__name__ == "voxtool.torch"
        distributed.init_process_group("gloo")
        rank, device = distributed.get_rank(), {where!r}

        def make():
            model = layers.unet(spconv, nn.Tanh).to(device)
            # SyncBatchNorm needs a GPU. Fixed statistics also make a batch the sum of its frames.
            return model if device == "cuda" else model.eval()

        shared = nn.SyncBatchNorm.convert_sync_batchnorm(make()) if device == "cuda" else make()
        shared, alone = nn.parallel.DistributedDataParallel(shared), make()
        for step in range(3):
            indices = layers.voxels(step, repeats=20)
            indices = indices[indices[:, 0] == 0] if step == 1 else indices  # Rank 1 gets an empty batch.
            x = layers.sparse(indices, 4, device)
            shared.zero_grad(), alone.zero_grad()
            (2 * shared(x.select_by_index(x.indices[:, 0] == rank)).features.square().sum()).backward()
            alone(x).features.square().sum().backward()
            layers.assert_all_close(*([p.grad for p in each.parameters()] for each in (shared, alone)), 1e-4)
        print("trained ", flush=True, end="")  # One write, which the other rank cannot split.
        distributed.destroy_process_group()
    """
    torchrun = (
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    )
    assert python(tmp_path, source, "-m", "voxtool.torch", *torchrun) == ["trained"] * 2


def test_a_command_starts_with_the_signals_that_it_would_have_alone():
    source = "for name in PIPE XFSZ; do sh -c 'ulimit -c 0; kill -s $0 $$' $name; kill -l $?; done"
    command = [sys.executable, "-m", "voxtool.torch", "sh", "-c", source]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.stdout.split() == ["PIPE", "XFSZ"]


def test_a_missing_torch_names_the_extra(tmp_path):
    source = """
        import sys, voxtool
        sys.modules["torch"] = None
        try:
            voxtool.torch.install()
        except voxtool.MissingExtraError as error:
            print(error)
    """
    assert "'torch'" in python(tmp_path, source)
