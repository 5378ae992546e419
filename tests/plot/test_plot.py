import numpy as np
import pytest

import voxtool
from tests.helpers.chains import toml
from tests.helpers.optional import OnFirstUse, installed
from tests.helpers.oracle import random_voxels
from tests.helpers.running import refuse, succeed

pytestmark = installed("matplotlib")
drawing = OnFirstUse("voxtool.plot.figure")

COORDS = random_voxels(np.random.default_rng(0), 200, 2, (41, 30, 50))


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("layout", ["pairs", "paddle"])
def test_every_level_and_distinct_rulebook_is_drawn(layout):
    network = voxtool.network(COORDS, preset="centerpoint-waymo", layout=layout)
    voxtool.save(network, "net.h5")
    panels = drawing.draw(voxtool.load("net.h5"), "net.h5").axes
    books = list(dict.fromkeys(network.layers.values()))
    levels = [len(COORDS), *(book.num_outputs for book in books if book.mode == "regular")]
    assert [panel.images[0].get_array().sum() for panel in panels[:5]] == levels
    bars = [[bar.get_height() for bar in panel.patches] for panel in panels[5:]]
    assert bars == [book.counter.tolist() for book in books]
    assert panels[5].get_title().startswith("subm1, res1\n")


@pytest.mark.parametrize("axes", ["zyx", "xyz"])
def test_the_view_is_from_above(axes):
    voxels = voxtool.voxelize(np.array([[7.5, 2.5, 20.5]]), 1, (0, 0, 0, 10, 5, 30), axes=axes)
    image = drawing.draw(voxels, "").axes[0].images[0].get_array().filled(0)
    assert (image.shape, np.argwhere(image).tolist()) == ((5, 10), [[2, 7]])


@pytest.mark.parametrize(
    "make",
    [
        lambda: voxtool.rulebook(COORDS[:0], kernel=3),
        lambda: voxtool.rulebook([[0, 2**30]], kernel=81).inverse(),
        lambda: voxtool.rulebook([[0, 1, 2, 3, 4]], kernel=3, subm=True),
        lambda: voxtool.nonzero(np.eye(3)),
        lambda: voxtool.coalesce(COORDS),
    ],
)
def test_any_result_with_coordinates(make, tmp_path):
    voxtool.save(make(), "result.h5")
    succeed("plot result.h5 -o out.png")
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("image", ["out.png", "out.svg", "out.PDF"])
def test_only_its_own_picture_is_replaced_and_the_bytes_repeat(image, tmp_path):
    (tmp_path / "net.toml").write_text(toml([{"name": r"$\nope{$ <b> 名", "kernel": 1}]))
    for name in ("a.h5", "b.h5"):
        voxtool.save(voxtool.network(COORDS, config="net.toml"), name)
    succeed("plot a.h5 -o", image)
    first = (tmp_path / image).read_bytes()
    succeed("plot a.h5 -o", image)
    assert (tmp_path / image).read_bytes() == first
    assert "--force" in refuse("plot b.h5 -o", image)
    succeed("plot b.h5 --force -o", image)
    assert (tmp_path / image).read_bytes() != first


def test_refusals():
    voxtool.save(voxtool.triu_indices(3), "triu.h5")
    voxtool.save(voxtool.coalesce(COORDS), "result.png", force=True)
    assert "no voxels to draw" in refuse("plot triu.h5 -o out.png")
    assert ".png, .svg, .pdf" in refuse("plot triu.h5 -o out.bmp", code=2)
    assert "This is the input" in refuse("plot result.png --force -o result.png")


def test_voxels_are_coloured_by_the_label_on_top():
    points = [[0, 0, 0], [0, 0, 1], [1, 0, 0], [1, 1, 0]]
    (panel,) = drawing.draw(voxtool.voxelize(points, 1, labels=[40, 7, 40, 7]), "scan").axes
    legend, image = panel.get_legend(), panel.images[0].get_array()
    assert [text.get_text() for text in legend.get_texts()] == ["7", "40"]
    seven, forty = (patch.get_facecolor() for patch in legend.get_patches())
    assert seven != forty
    np.testing.assert_allclose(image, [[seven, forty], [(0, 0, 0, 0), seven]])
