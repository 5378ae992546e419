"""A model gives on tiles what it gives on the whole scene."""

import errno
import os
from pathlib import Path

import numpy as np
import pytest

import voxtool
from tests.helpers.running import refuse, succeed, voxtool as run, write
from tests.helpers.terrain import CORNER, terrain, write_las

torch = pytest.importorskip("torch")
spconv = pytest.importorskip("voxtool.torch")
laspy = pytest.importorskip("laspy")

INFER = "infer a.laz --features intensity --model model.h5"
BOX = [*(CORNER + 3).tolist(), *(CORNER + 23).tolist()]


class UNet(torch.nn.Module):
    def __init__(self, gives):
        super().__init__()
        self.gives = gives
        self.first, self.again = (spconv.SubMConv3d(inputs, 6, 3, indice_key="a") for inputs in (4, 6))
        self.down = spconv.SparseConv3d(6, 6, 3, 2, 1, indice_key="down")
        self.middle = spconv.SubMConv3d(6, 6, 3, indice_key="b")
        self.up = spconv.SparseInverseConv3d(6, 6, 3, indice_key="down")
        self.pool, self.head = spconv.SparseMaxPool3d(2, 2), torch.nn.Linear(12, 5, bias=False)

    def forward(self, x):
        x = x.replace_feature(x.features * torch.tensor([1, 1, 1, 1e-3]))
        skip = self.again(self.first(x))
        coarse = self.middle(self.down(skip))
        rows = torch.cat([skip.features, 9 * self.up(coarse).features], 1)
        scores = skip.replace_feature(self.head(torch.tanh(9 * rows)))
        if self.gives == "several":
            return {"scores": scores, "coarse": self.pool(coarse)}
        return scores.dense() if self.gives == "dense" else scores


def save(gives="scores", **options):
    torch.manual_seed(0)
    options = {"voxel_size": 1, "xyz": "offset", **options}
    example = spconv.tensor(voxtool.voxelize(terrain()[:, :4].astype("f4"), **options))
    spconv.save_model(UNet(gives).eval(), example, "model.h5", **options)


@pytest.fixture(autouse=True)
def _scan(_small_pieces_in_a_folder, monkeypatch):
    monkeypatch.setattr("voxtool.jobs.scenes.classes.PointClasses.STEP", 700)
    write_las("a.laz", terrain(), withheld=[0, 1500])


def check_equal(command, tile):
    facts = succeed(command, "-o whole.h5")
    summary = succeed(command, f"-o tiled.h5 --tile {tile}")
    assert (summary.get("dropped"), summary["reading"]) == (facts.get("dropped"), facts["reading"])
    succeed("verify whole.h5 tiled.h5")
    whole, tiled = voxtool.load("whole.h5"), voxtool.load("tiled.h5")
    for name, expected in (whole.outputs or {"": whole}).items():
        found = tiled.outputs[name] if name else tiled
        assert expected.features.std() > 0.001
        np.testing.assert_allclose(found.features, expected.features, atol=1e-5)
        for field in ("coords", "inverse", "point_voxels", "point_batch", "spatial_shape", "batch_size"):
            np.testing.assert_array_equal(getattr(found, field), getattr(expected, field), field)
        assert found.attrs.get("origin") == expected.attrs.get("origin")
    return summary


@pytest.mark.parametrize("options", [{}, {"range": BOX, "max_points": 1}])
def test_a_unet(backend, options):
    save(**options)
    summary = check_equal(f"{INFER} --device {backend.name}", 13)
    assert (summary["halo"], summary["points"], summary["dropped"]["not_finite"]) == ([6] * 3, 3000, 2)
    assert summary["tiles"] > 3
    succeed(INFER, "-o seams.h5 --tile 13 --halo 5")
    assert abs(voxtool.load("seams.h5").features - voxtool.load("whole.h5").features).max() > 1e-5


@pytest.mark.parametrize(
    "source", ["a.laz --features intensity", "frames.h5", "voxels.h5", "voxels.h5 --merge --shift"]
)
def test_several_outputs_on_several_levels(source):
    save("several")
    points = terrain()[:, :4]
    points[7] = np.nan
    write("frames.h5", points=points, batch=np.arange(3000) % 2)
    voxels = voxtool.voxelize(points, 1, xyz="offset")
    order = np.random.default_rng(0).permutation(len(voxels.coords))
    write("voxels.h5", coords=voxels.coords[order] + [0, 1, 2, 3], features=voxels.features[order])
    check_equal(f"infer {source} --model model.h5", 15)


@pytest.mark.parametrize(("options", "others"), [({}, "keep"), ({"range": BOX}, 17)])
def test_a_laz_is_classified_into_another(options, others):
    save(**options)
    scores = voxtool.load_model("model.h5", device="cpu")(
        voxtool.read("a.laz", features="intensity"), classes=True
    )
    expected = laspy.read("a.laz")
    classes = scores.to_points(scores.labels, -1)
    old = np.array(expected.classification)
    expected.classification = np.where(classes < 0, old if others == "keep" else others, classes)
    outside = f", {np.count_nonzero(classes < 0) - 2:,} outside the model's range" * bool(options)
    assert len(set(classes)) > 4
    for flags in ("-o whole.laz", "-o tiled.laz --tile 11"):
        assert f"no class: 2 withheld{outside}." in refuse(INFER, "--classes", flags)
        summary = succeed(INFER, "--classes --device cpu --unclassified", others, flags)
        assert laspy.read(summary["output"]).points.array.tobytes() == expected.points.array.tobytes()
        assert summary["voxels_in"] == len(scores.coords)
    assert sorted(os.listdir()) == ["a.laz", "model.h5", "tiled.laz", "whole.laz"]


def test_points_past_max_voxels_need_a_class_too():
    save(max_voxels=100)
    assert "past the model's max_voxels" in refuse(INFER, "--classes --keep-withheld -o out.las")
    Path("model.h5").unlink()
    save(max_points=1)
    succeed(INFER, "--classes --keep-withheld -o out.las")


def test_a_batch_writes_a_result_for_each_tile():
    save()
    succeed(INFER, "-o whole.h5")
    succeed("batch", INFER, "-o tiles --tile 15")
    succeed("verify tiles")
    whole, found = voxtool.load("whole.h5"), np.zeros((3000, 5))
    for tile in voxtool.frames("tiles"):
        own = tile.to_points(tile.core)
        found[tile.source_rows[own]] += tile.to_points(tile.features)[own]
    np.testing.assert_allclose(found, whole.to_points(whole.features), atol=1e-5)
    assert voxtool.collate(voxtool.frames("tiles")).core.sum() == len(whole.coords)


def test_stored_tiles_need_the_models_halo():
    save()
    cut = "batch voxelize a.laz --features intensity --voxel-size 1 --xyz offset --tile 32"
    succeed(cut, "-o narrow --halo 5")
    assert "--halo 6" in refuse("infer narrow/a.tile0_0_0.voxelize.h5 --model model.h5")
    for flags in ("-o seams", "-o cut --tile 64"):
        errors = run("batch infer narrow --model model.h5", flags).err
        assert "narrow/a.tile0_1_1.voxelize.h5: It is a tile with a halo of 5" in errors
    narrow = voxtool.read("narrow/a.tile0_0_0.voxelize.h5")
    voxtool.save(voxtool.prune(narrow, np.ones(len(narrow.coords), bool)), "pruned.h5")
    succeed("rulebook narrow/a.tile0_0_0.voxelize.h5 --kernel 3 --subm -o book.h5")
    for made_from_it in ("pruned.h5", "book.h5"):
        assert "--halo 6" in refuse("infer --model model.h5", made_from_it)
    succeed(cut, "-o wide --halo 6")
    wide = voxtool.load("wide/a.tile0_0_0.voxelize.h5")
    voxtool.save(voxtool.prune(wide, wide.core), "core.h5")
    assert "--halo 6" in refuse("infer core.h5 --model model.h5")
    succeed("batch infer wide --model model.h5 -o tiles")
    succeed(INFER, "-o whole.h5")
    tiles, whole = voxtool.collate(voxtool.frames("tiles")), voxtool.load("whole.h5")
    order = np.lexsort(tiles.coords[tiles.core].T[:0:-1])
    np.testing.assert_allclose(tiles.features[tiles.core][order], whole.features, atol=1e-5)


def test_voxels_must_have_the_models_xyz():
    save()
    succeed("voxelize a.laz --features intensity --voxel-size 1 -o absolute.h5")
    succeed("voxelize a.laz --features intensity --voxel-size 1 --xyz offset -o offset.h5")
    assert "takes offset" in refuse("infer absolute.h5 --model model.h5")
    with pytest.raises(voxtool.DataError, match="takes offset"):
        voxtool.load_model("model.h5")(voxtool.load("absolute.h5"))
    succeed("infer offset.h5 --model model.h5")


def test_an_empty_scene():
    save(range=BOX)
    write_las("a.laz", terrain(side=2))
    succeed(INFER, "--tile 4 -o out.h5")
    assert voxtool.load("out.h5").inverse.tolist() == [-1] * 3000
    succeed(INFER, "--tile 4 --classes --unclassified keep -o out.las")
    assert laspy.read("out.las").points.array.tobytes() == laspy.read("a.laz").points.array.tobytes()


def test_a_full_disk_leaves_nothing(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    save()
    monkeypatch.setattr(os, "pwritev", full)
    assert "No space left" in refuse(INFER, "--tile 11 --classes --keep-withheld -o out.laz")


def test_models_that_tiles_would_get_wrong_are_refused():
    save("dense")
    assert "all of a frame's rows" in refuse(INFER, "--tile 16", code=2)
    assert "all of a frame's rows" in refuse("batch", INFER, "--tile 16 --halo 9 -o out", code=2)
    Path("model.h5").unlink()
    save("several")
    assert "infer --tile" in refuse("batch", INFER, "--tile 16 -o out", code=2)
