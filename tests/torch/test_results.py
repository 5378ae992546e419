"""`voxtool.torch.tensor`: results as sparse tensors, whose layers use the rulebooks that came with them."""

from dataclasses import replace

import numpy as np
import pytest

import voxtool
from tests.helpers.optional import OnFirstUse, installed

torch, sp, layers = (
    OnFirstUse("torch"),
    OnFirstUse("voxtool.torch"),
    OnFirstUse("tests.helpers.sparse_layers"),
)
pytestmark = installed("torch")


@pytest.fixture
def built(monkeypatch):
    """The geometries of the rulebooks that layers build."""
    from voxtool.torch.sparse.cells import Cells

    found, build = [], Cells._build
    monkeypatch.setattr(Cells, "_build", lambda cells, *given: found.append(given[0]) or build(cells, *given))
    return found


def network(tmp_path, seed=0, layout="pairs"):
    x = layers.sparse(layers.voxels(seed), 4)
    config = sp.record(layers.unet(), x, tmp_path / "net.toml", force=True)
    return voxtool.network(x.indices.numpy(), x.features.detach().numpy(), config=config, layout=layout)


def plain(result, device):
    features, coords = (torch.tensor(each, device=device) for each in (result.features, result.coords))
    return sp.SparseConvTensor(features.requires_grad_(), coords, result.spatial_shape, result.batch_size)


@pytest.mark.parametrize("layout", ["pairs", "paddle", "spconv", "table"])
@pytest.mark.parametrize("source", ["fresh", "stored", "collated"])
def test_a_model_builds_no_rulebook_that_its_input_brought(source, layout, device, tmp_path, built):
    result = network(tmp_path, layout=layout)
    if source == "stored":
        voxtool.save(result, tmp_path / "net.h5")
        result = voxtool.load(tmp_path / "net.h5")
    elif source == "collated":
        result = voxtool.collate([result, network(tmp_path, 1, layout)])
    expected = layers.step(layers.unet().to(device), plain(result, device))
    x = sp.tensor(result, device=device)
    x.features.requires_grad_()
    built.clear()
    layers.assert_all_close(layers.step(layers.unet().to(device), x), expected, 1e-5)
    assert [each for each in built if each.volume > 1] == []  # A 1x1 layer only checks the rows.


def test_another_geometry_grid_or_rows_get_their_own_rulebook(device, tmp_path, built):
    result, layer = network(tmp_path), sp.SubMConv3d(4, 4, 3).to(device)

    def edit(x):
        x.indices[:, 1] = 8 - x.indices[:, 1]

    dilated = sp.SubMConv3d(4, 4, 3, dilation=2).to(device)
    for run, change in (
        (dilated, id),
        (layer, edit),
        (layer, lambda x: setattr(x, "spatial_shape", [12] * 3)),
    ):
        x, twin = sp.tensor(result, device=device), plain(result, device)
        change(x), change(twin), built.clear()
        assert torch.equal(run(x).features, run(twin).features)
        assert len(built) == 2
    assert np.array_equal(result.coords, layers.voxels())


@pytest.mark.parametrize("kind", ["cross", "parents", "onto"])
def test_a_rulebook_with_other_outputs_or_offsets_is_not_taken_for_a_regular_one(kind, device):
    coords, layer = layers.voxels().numpy(), sp.SparseConv3d(4, 4, 3, 2, 1).to(device)
    options = {kind: coords[:3] if kind == "onto" else True}
    book = voxtool.rulebook(coords, layers.SHAPE, kernel=3, stride=2, padding=1, **options)
    book = replace(book, features=np.ones((len(coords), 4), np.float32))
    assert torch.equal(layer(sp.tensor(book, device=device)).features, layer(plain(book, device)).features)


@pytest.mark.parametrize("damage", ["too large", "negative", "twice"])
def test_pairs_that_no_builder_could_have_made_are_refused(damage, device):
    book = voxtool.rulebook(layers.voxels().numpy(), layers.SHAPE, kernel=3, stride=2)
    pairs = book.rulebook.copy()
    pairs[1, 0] = {"too large": book.num_outputs, "negative": -1, "twice": pairs[1, 1]}[damage]
    with pytest.raises(voxtool.DataError, match="names pairs or rows that do not exist"):
        sp.SparseConv3d(1, 4, 3, 2).to(device)(sp.tensor(replace(book, rulebook=pairs), device=device))


def test_voxels_keep_their_grid_and_float_type(backend):
    if backend.name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    points = np.random.default_rng(0).random((500, 4))
    voxels = voxtool.voxelize(backend.put(points), 0.25, range=(0, 0, 0, 1, 1, 2))
    x, expected = sp.tensor(voxels), voxtool.voxelize(points, 0.25, range=(0, 0, 0, 1, 1, 2))
    assert (x.spatial_shape, x.batch_size, x.features.device.type) == ([8, 4, 4], 1, backend.name)
    assert np.array_equal(x.indices.cpu(), expected.coords)
    assert np.array_equal(x.features.cpu(), expected.features)
    assert sp.tensor(voxels, dtype=torch.float16).features.dtype == torch.float16


def test_other_features_become_floats_and_none_become_ones():
    rows = layers.voxels().numpy()
    assert sp.tensor(voxtool.coalesce(rows, np.arange(len(rows)))).features.shape == (len(rows), 1)
    assert sp.tensor(voxtool.coalesce(rows, rows)).features.dtype == torch.float32
    assert sp.tensor(voxtool.coalesce(rows)).features.tolist() == [[1]] * len(rows)
    for other in (
        rows,
        torch.eye(3).to_sparse(),
        layers.sparse(layers.voxels(), 4),
    ):
        with pytest.raises(voxtool.DataError, match="not a result with voxels"):
            sp.tensor(other)
    with pytest.raises(voxtool.DataError, match="complex"):
        sp.tensor(voxtool.coalesce(rows, rows * 1j))
