"""Whole models and tensors that spconv pickled."""

import io

import pytest

from tests.helpers.optional import OnFirstUse, installed
from tests.helpers.switch import switched

torch, sp = OnFirstUse("torch"), OnFirstUse("voxtool.torch")
layers = OnFirstUse("tests.helpers.sparse_layers")
pytestmark = [pytest.mark.peer, installed("torch", "spconv")]


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    with switched():
        return torch.load(file, weights_only=False)


def test_a_whole_model_gives_spconvs_results_and_trains(spconv, device):
    from cumm.tensorview import gemm

    torch.manual_seed(0)
    theirs = spconv.SparseSequential(
        layers.unit(spconv.SubMConv3d(4, 8, 3, indice_key="fine"), library=spconv),
        spconv.SparseConv3d(8, 8, 3, 2, 1, indice_key="down", record_voxel_count=True),
        spconv.SparseBatchNorm(8),
        spconv.SparseInverseConv3d(8, 8, 3, "down"),
        spconv.ConcatTable().add(spconv.SubMConv3d(8, 8, 1)).add(spconv.Identity()),
        spconv.JoinTable(),
        spconv.SparseMaxPool3d(2),
        spconv.SparseConvTranspose3d(16, 7, 2, 2),
        spconv.SparseReLU(),
        spconv.ToDense(),
    )
    ours = reloaded(theirs).to(device)
    assert type(ours[1]) is sp.SparseConv3d
    where = "cpu" if spconv.conv.CPU_ONLY_BUILD else "cuda"
    expected = theirs.to(where)(layers.sparse(layers.voxels(), 4, where, library=spconv))
    found = ours(layers.sparse(layers.voxels(), 4, device))
    layers.assert_close(found, expected, 1e-5)
    found.sum().backward()
    assert all(parameter.grad is not None for parameter in ours.parameters())
    assert ours[1].get_max_num_voxels().item() == theirs[1].get_max_num_voxels().item()
    ours.load_state_dict({key: value for key, value in theirs.state_dict().items() if "max_num" not in key})
    assert repr(reloaded(ours)) == repr(ours)

    theirs[1].act_type = gemm.Activation.LeakyReLU
    assert reloaded(theirs)[1].act_type.name == "LeakyReLU"


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.real_gpu)])
def test_a_tensor_keeps_its_rulebooks(spconv, where):
    if where == "cuda" and spconv.conv.CPU_ONLY_BUILD:
        pytest.skip("needs spconv's GPU build")
    torch.manual_seed(0)
    first = spconv.SparseSequential(
        spconv.SparseConv3d(4, 16, 3, 2, 1, indice_key="down"),
        spconv.SubMConv3d(16, 16, 3, indice_key="coarse"),
    ).to(where)
    rest = spconv.SparseSequential(
        spconv.SubMConv3d(16, 16, 3, indice_key="coarse"), spconv.SparseInverseConv3d(16, 16, 3, "down")
    ).to(where)
    with torch.no_grad():
        middle = first(layers.sparse(layers.voxels(), 4, where, library=spconv))
        x, layers_after = reloaded((middle, rest))
        found, expected = layers_after(x), rest(middle)
    assert type(x) is sp.SparseConvTensor
    assert torch.equal(x.dense(), middle.dense())
    assert torch.equal(found.indices, expected.indices)
    layers.assert_close(found.features, expected.features, 1e-4)
