"""`record` writes a network file whose rulebooks are the model's."""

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


@pytest.mark.peer
def test_the_file_is_the_adapters(spconv, tmp_path):
    from voxtool.adapters.spconv import use_voxtool

    if not spconv.conv.CPU_ONLY_BUILD:
        pytest.skip("needs spconv's CPU build")
    with use_voxtool(record=tmp_path / "theirs.toml"):
        layers.unet(spconv)(layers.sparse(layers.voxels(), 4, library=spconv))
    ours = sp.record(layers.unet(), layers.sparse(layers.voxels(), 4), tmp_path / "ours.toml")
    assert ours.read_text() == (tmp_path / "theirs.toml").read_text()
