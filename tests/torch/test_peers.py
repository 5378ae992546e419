"""Against spconv itself: its signatures, its initial weights, its checkpoints and its results."""

import inspect

import numpy as np
import pytest

from tests.helpers.optional import OnFirstUse, installed

torch, sp, layers = (
    OnFirstUse("torch"),
    OnFirstUse("voxtool.torch"),
    OnFirstUse("tests.helpers.sparse_layers"),
)
pytestmark = [pytest.mark.peer, installed("torch", "spconv")]


def test_every_class_takes_spconvs_arguments(spconv):
    def arguments(kind):
        found = inspect.signature(kind.__init__).parameters.values()
        others = "act_type", "device", "true_maximum"
        theirs_too = (each for each in found if (each.name, each.kind) != ("groups", each.KEYWORD_ONLY))
        return [(each.name, each.default) for each in theirs_too if each.name not in others]

    classes = [kind for kind in vars(spconv).values() if isinstance(kind, type)]
    pairs = [(kind, getattr(sp, kind.__name__)) for kind in classes if kind.__module__.startswith("spconv")]
    pairs += [(spconv.conv.SparseConvolution, sp.conv.SparseConvolution)]
    assert len(pairs) > 35
    for theirs, ours in pairs:
        assert arguments(ours) == arguments(theirs), theirs


def test_one_seed_gives_one_model(spconv):
    ours, theirs = layers.unet().state_dict(), layers.unet(spconv).state_dict()
    assert list(ours) == list(theirs)
    layers.assert_all_equal(ours.values(), theirs.values())


@pytest.mark.parametrize("training", [False, True])
def test_a_checkpoint_gives_spconvs_outputs(spconv, training, device):
    theirs, ours = layers.unet(spconv), layers.unet()
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter.normal_(0, 0.3)
        ours.load_state_dict(theirs.state_dict())
        expected = theirs.to(device).train(training)(
            layers.sparse(layers.voxels(), 4, device, library=spconv)
        )
        found = ours.to(device).train(training)(layers.sparse(layers.voxels(), 4, device))
    assert torch.equal(found.indices, expected.indices)
    layers.assert_close(found.features, expected.features, 1e-4)


@pytest.mark.real_gpu
def test_gradients_are_spconvs(spconv, gpu):
    found, expected = (
        layers.step(
            layers.unet(each, torch.nn.Tanh, 16).cuda(), layers.sparse(layers.voxels(), 4, gpu, library=each)
        )
        for each in (sp, spconv)
    )
    layers.assert_all_close(found, expected, 1e-4)


@pytest.mark.parametrize(
    "make",
    [
        lambda library: library.SparseConvTranspose3d(4, 4, 3, 2, 1, 2),
        lambda library: library.SparseConv3d(4, 4, (3, 1, 1), (2, 1, 1)),
        lambda library: library.SparseConv3d(4, 6, 1, 2),
        lambda library: library.SparseMaxPool3d(3, 2, 1),
    ],
)
def test_new_voxels_are_spconvs(spconv, make, device):
    results = []
    for library in (sp, spconv):
        torch.manual_seed(0)
        x = layers.sparse(layers.voxels(), 4, device, library=library)
        # spconv's CPU maximum starts from zero.
        results.append(make(library).to(device)(x.replace_feature(x.features.abs())).dense())
    layers.assert_close(*results, 1e-4)


def test_get_indice_pairs_has_spconvs_pairs(spconv):
    def pairs(library):
        settings = [[value] * 3 for value in (3, 2, 1, 1, 0)]
        native = library.ConvAlgo.Native
        outputs, rows, counts = library.ops.get_indice_pairs(
            layers.voxels(), 2, layers.SHAPE, native, *settings
        )
        lists = (rows[:, offset, :count].T.tolist() for offset, count in enumerate(counts))
        return rows.shape, [sorted((i, outputs[o].tolist()) for i, o in each) for each in lists]

    assert pairs(sp) == pairs(spconv)


@pytest.mark.parametrize("dims", [1, 2, 3, 4])
@pytest.mark.parametrize("most_voxels", [20, 5000])
def test_the_voxelizer_is_spconvs_on_every_device(spconv, dims, most_voxels, device):
    from spconv.pytorch.utils import PointToVoxel

    points = torch.from_numpy(np.random.default_rng(0).normal(0, 0.7, (3000, 5)).round(2).astype(np.float32))
    settings = [0.1, 0.3, 0.7, 0.5][:dims], [-1.5] * dims + [1.4] * dims, 5, most_voxels, 3
    theirs, ours = PointToVoxel(*settings), sp.PointToVoxel(*settings, torch.device(device))
    assert (ours.grid_size, ours.vsize, ours.coors_range) == (
        theirs.grid_size,
        theirs.vsize,
        theirs.coors_range,
    )
    found = ours.generate_voxel_with_id(points.to(device))
    for mine, expected in zip(found, theirs.generate_voxel_with_id(points), strict=True):
        torch.testing.assert_close(mine.cpu(), expected, rtol=0, atol=0)
