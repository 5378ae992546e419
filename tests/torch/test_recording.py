"""`record` writes a network file whose rulebooks are the model's."""

import warnings

import pytest

import voxtool
from tests.helpers.optional import OnFirstUse, installed

torch, sp, layers = (
    OnFirstUse("torch"),
    OnFirstUse("voxtool.torch"),
    OnFirstUse("tests.helpers.sparse_layers"),
)
pytestmark = installed("torch")


def test_the_file_gives_the_models_rulebooks_and_the_model_is_unchanged(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, x = layers.unet().to(device), layers.sparse(layers.voxels(), 4, device)
    path = sp.record(model, x)
    assert (model.training, model.stem[1].training, model.stem[1].num_batches_tracked) == (True, True, 0)
    network, books = voxtool.network(layers.voxels(), config=path, layout="table"), model(x).indice_dict
    assert list(network.layers) == ["fine", "down", "coarse", "down_inverse"]
    for key, book in books.items():
        assert torch.equal(book.pair_fwd.cpu(), torch.from_numpy(network.layers[key].pair_fwd))
    with pytest.raises(voxtool.FileError, match="force=True"):
        sp.record(model, x)


def test_a_first_layer_that_runs_again_does_not_end_the_file(tmp_path):
    shared, down = sp.SubMConv3d(4, 4, 3), sp.SparseConv3d(4, 4, 3, 2, indice_key="down")
    x = layers.sparse(layers.voxels(), 4)
    path = sp.record(lambda x: shared(down(shared(shared(x)))), x, tmp_path / "net.toml")
    assert list(voxtool.network(layers.voxels(), config=path).layers) == ["layer1", "down", "layer2"]


def test_levels_that_only_the_example_makes_equal_stay_apart(tmp_path):
    grow, after, beside = (
        sp.SparseConv3d(4, 4, 3, 1, 1, indice_key="grow"),
        sp.SubMConv3d(4, 4, 3, indice_key="after"),
        sp.SubMConv3d(4, 4, 3, indice_key="beside"),
    )

    def model(x):
        grown = grow(x)
        return beside(x), after(grown)

    full = sp.SparseConvTensor.from_dense(torch.ones(1, *layers.SHAPE, 4))
    network = voxtool.network(layers.voxels(), config=sp.record(model, full, tmp_path / "net.toml"))
    for key, y in zip(("beside", "after"), model(layers.sparse(layers.voxels(), 4)), strict=True):
        assert network.layers[key].num_inputs == len(y.indices)


def test_an_inverse_layer_undoes_its_own_branch(tmp_path):
    left, right = (sp.SparseConv3d(4, 4, kernel, 2, indice_key="down") for kernel in (3, 2))
    up, x = sp.SparseInverseConv3d(4, 4, 3, "down"), layers.sparse(layers.voxels(), 4)
    path = sp.record(lambda x: up([left(x), right(x)][0]), x, tmp_path / "net.toml")
    assert list(voxtool.network(layers.voxels(), config=path).layers) == ["down", "down_2", "down_inverse"]
    with pytest.raises(voxtool.DataError, match=r"'down'.* ran before the recording"):
        sp.record(up, left(x), tmp_path / "half.toml")


def test_the_example_is_not_counted_among_the_most_voxels(tmp_path):
    layer, x = sp.SparseConv3d(4, 4, 3, record_voxel_count=True), layers.sparse(layers.voxels(), 4)
    sp.record(layer, x, tmp_path / "net.toml")
    assert layer.get_max_num_voxels() == 0
    assert len(layer(x).features) == layer.get_max_num_voxels()


@pytest.mark.peer
def test_the_file_is_the_adapters(spconv, tmp_path):
    from voxtool.adapters.spconv import use_voxtool

    if not spconv.conv.CPU_ONLY_BUILD:
        pytest.skip("needs spconv's CPU build")
    with use_voxtool(record=tmp_path / "theirs.toml"):
        layers.unet(spconv)(layers.sparse(layers.voxels(), 4, library=spconv))
    ours = sp.record(layers.unet(), layers.sparse(layers.voxels(), 4), tmp_path / "ours.toml")
    assert ours.read_text() == (tmp_path / "theirs.toml").read_text()


def test_an_example_may_bring_rulebooks_and_a_model_may_have_scripted_parts(tmp_path):
    keyed, plain = sp.SubMConv3d(4, 4, 3, indice_key="a"), sp.SubMConv3d(4, 4, 5)
    with warnings.catch_warnings(action="ignore"):
        model = sp.SparseSequential(keyed, torch.jit.script(torch.nn.ReLU()), plain)
    used = model(layers.sparse(layers.voxels(), 4))
    path = sp.record(lambda batch: model(batch["x"]), {"x": used}, tmp_path / "net.toml")
    assert list(voxtool.network(layers.voxels(), config=path).layers) == ["a", "layer1"]
