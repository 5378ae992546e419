"""Looking cells up, unions and pruning, against dictionaries."""

from dataclasses import replace

import numpy as np
import pytest

import voxtool
from tests.helpers.oracle import random_voxels
from tests.helpers.running import succeed
from voxtool.backends.arrays import to_host
from voxtool.store.verify import verify

BOX = (0, 0, 0, 1, 1, 1)


@pytest.mark.parametrize("shape", [(200,), (9, 70), (4, 5, 60), (3, 4, 3, 30)], ids=str)
@pytest.mark.parametrize("grid", ["inferred", "huge"])
def test_lookup(backend, shape, grid):
    rng = np.random.default_rng(len(shape))
    options = {"shape": (2**14,) * len(shape), "batch_size": 2} if grid == "huge" else {}
    for rows, count in ((500, 900), (0, 9), (9, 0)):
        coords = random_voxels(rng, rows, 2, shape)
        cells = rng.integers(-1, (3, *np.add(shape, 2)), (count, 1 + len(shape)))
        cells[:2, -1] += 2**32
        for ordered in (coords, np.unique(coords, axis=0)):
            row_of = {tuple(cell): row for row, cell in enumerate(ordered.tolist())}
            expected = np.int32([row_of.get(tuple(cell), -1) for cell in cells.tolist()])
            found = voxtool.lookup(backend.put(ordered), backend.put(cells), **options)
            np.testing.assert_array_equal(backend.get(found), expected, strict=True)


@pytest.mark.parametrize(("coords", "message"), [([[0, 1], [0, 1]], "duplicate"), ([[0, -1]], "negative")])
def test_lookup_refuses_bad_voxels(backend, coords, message):
    with pytest.raises(voxtool.DataError, match=message):
        voxtool.lookup(backend.put(coords), backend.put([[0, 1]]))


@pytest.mark.parametrize("dims", [2, 3, 4])
def test_union_and_its_gradient(backend, dims):
    rng = np.random.default_rng(dims)
    cells = [random_voxels(rng, rows, 2, (4,) * dims) for rows in (90, 0, 40)]
    parts = [(rows, rng.integers(-9, 9, (len(rows), 3)).astype(np.float32)) for rows in cells]
    sums = {}
    for coords, features in parts:
        for cell, row in zip(map(tuple, coords.tolist()), features, strict=True):
            sums[cell] = sums.get(cell, 0) + row
    found = backend.get(voxtool.union(*(tuple(map(backend.put, part)) for part in parts)))
    assert list(map(tuple, found.coords.tolist())) == sorted(sums)
    np.testing.assert_array_equal(found.features, [sums[cell] for cell in sorted(sums)], strict=True)
    np.testing.assert_array_equal(found.coords[found.inverse], np.concatenate(cells))
    assert backend.get(voxtool.union(*map(backend.put, cells))).features is None


def test_results_keep_their_grid_through_a_union_and_pruning(backend, tmp_path):
    rng = np.random.default_rng(0)
    clouds = [backend.put(rng.random((40, 4)), "f4") for _ in range(2)]
    one, other = (
        voxtool.voxelize(each, 0.25, range=BOX, labels=backend.put(np.arange(40))) for each in clouds
    )
    joined = voxtool.union(one, other)
    assert (joined.spatial_shape, joined.batch_size, joined.attrs["origin"]) == ((4, 4, 4), 1, one.origin)
    np.testing.assert_array_equal(
        backend.get(voxtool.lookup(joined, other)), backend.get(joined.inverse)[len(one.coords) :]
    )

    keep = rng.random(len(one.coords)) < 0.5
    pruned = voxtool.prune(one, backend.put(keep))
    for name in ("coords", "features", "labels"):
        np.testing.assert_array_equal(
            backend.get(getattr(pruned, name)), backend.get(getattr(one, name))[keep], strict=True
        )
    assert voxtool.rulebook(pruned, kernel=3, subm=True).spatial_shape == (4, 4, 4)
    for result in (joined, pruned):
        voxtool.save(result, path := tmp_path / f"{result.kind}.h5")
        assert verify(path).problems == ()
        np.testing.assert_array_equal(voxtool.read(path).coords, backend.get(result.coords))
    np.testing.assert_array_equal(voxtool.load(path).rows, np.flatnonzero(keep), strict=True)


def labelled(backend, seed, is_tile=True):
    rng = np.random.default_rng(seed)
    points, labels = rng.random((40, 4), np.float32), rng.integers(0, 3, 40).astype(f"i{1 << seed}")
    voxels = voxtool.voxelize(backend.put(points), 0.25, range=BOX, labels=backend.put(labels))
    return replace(voxels, core=backend.put(rng.random(len(voxels.coords)) < 0.5) if is_tile else None)


def test_a_union_votes_on_labels_and_keeps_the_core(backend, tmp_path):
    parts, votes, own = [labelled(backend, seed, seed != 1) for seed in range(4)], {}, set()
    for part in map(backend.get, parts):
        for row, cell in enumerate(map(tuple, part.coords.tolist())):
            votes.setdefault(cell, []).append(part.labels[row])
            own |= {cell} if part.core is not None and part.core[row] else set()
    found, cells = backend.get(joined := voxtool.union(*parts)), sorted(votes)
    assert found.labels.tolist() == [max(sorted(votes[cell]), key=votes[cell].count) for cell in cells]
    assert found.core.tolist() == [cell in own for cell in cells]
    voxtool.save(joined, path := tmp_path / "joined.h5")
    assert verify(path).problems == ()
    for again in (voxtool.load(path), voxtool.read(path), voxtool.collate([found])):
        np.testing.assert_array_equal(again.core, found.core, strict=True)
    np.testing.assert_array_equal(voxtool.load(path).labels, found.labels, strict=True)
    assert voxtool.union(parts[1], parts[1]).core is None

    plain = parts[0].coords, parts[0].features
    with pytest.raises(voxtool.DataError, match=r"Only 1 of the 2 parts have labels(.|\n)*labels=False"):
        voxtool.union(parts[0], plain)
    assert voxtool.union(parts[0], plain, labels=False).labels is None


def test_an_ignored_label_loses_the_vote_in_a_union(backend):
    def part(label, ignored):
        point, labels = backend.put(np.full((1, 3), 0.5, np.float32)), backend.put(np.array([label]))
        return voxtool.voxelize(point, 0.25, range=BOX, labels=labels, ignore_label=ignored)

    kept = voxtool.coalesce(voxtool.prune(voxtool.union(part(0, 0)), backend.put(np.ones(1, bool))))
    assert backend.get(voxtool.union(kept, kept, part(7, None))).labels.tolist() == [7]
    with pytest.raises(voxtool.DataError, match=r"ignore different labels, \[0, 255\]"):
        voxtool.union(part(0, 0), part(7, 255))


def test_an_ignored_label_loses_the_vote_in_files_that_were_read(tmp_path):
    paths = [tmp_path / f"{label}.h5" for label in (0, 7)]
    for path in paths:
        labels = np.array([int(path.stem)])
        voxtool.save(voxtool.voxelize(POINTS[:1], 0.25, range=BOX, labels=labels, ignore_label=0), path)
    assert voxtool.union(*map(voxtool.read, paths)).labels.tolist() == [7]
    assert voxtool.read(paths[0], labels="counts").ignore_label is None

    for flags, ignored in (((), 0), (("--merge", "--ignore-label", 7), 7)):
        book = tmp_path / f"book{ignored}.h5"
        succeed("rulebook", paths[0], "--kernel", 1, "--subm", "-o", book, "--device", "cpu", *flags)
        assert voxtool.load(book).attrs["ignore_label"] == ignored


def test_an_ignored_label_loses_the_vote_when_stored_rows_are_merged(tmp_path):
    pillar = np.array([[0.1, 0.1, height] for height in (0.1, 0.3, 0.6)], np.float32)
    voxels = voxtool.voxelize(pillar, 0.25, labels=np.array([0, 0, 7]), ignore_label=0)
    voxtool.save(voxels, path := tmp_path / "voxels.h5")
    flat = replace(voxtool.read(path), coords=voxels.coords * np.int32([1, 0, 1, 1]))
    assert voxtool.coalesce(flat).labels.tolist() == [7]
    assert voxtool.rulebook(flat, kernel=1, merge=True).labels.tolist() == [7]

    merging = "--columns 0,2,3 --kernel 1 1 --subm --merge --device cpu"
    for flags, label in (((), 7), (("--ignore-label", 7), 0)):
        succeed("rulebook", path, merging, *flags, "-o", book := tmp_path / f"book{label}.h5")
        assert voxtool.load(book).labels.tolist() == [label]


@pytest.mark.parametrize("rows", [0, 5])
def test_coalescing_a_result_keeps_its_labels_and_its_core(rows, backend):
    voxels = labelled(backend, 0)
    coords = np.array([[0, 1, 1, 1], [0, 0, 0, 2], [0, 1, 1, 1], [0, 1, 1, 1], [0, 0, 0, 2]], np.int32)
    given = {"coords": coords, "labels": np.array([4, 9, 6, 6, 8]), "core": np.arange(5) == 2}
    voxels = replace(
        voxels, features=None, **{name: backend.put(each[:rows]) for name, each in given.items()}
    )
    found = backend.get(voxtool.coalesce(voxels))
    assert (found.labels.tolist(), found.core.tolist()) == (([8, 6], [False, True]) if rows else ([], []))


@pytest.mark.parametrize("columns", [None, [0, 1, 2]])
def test_the_coalesce_command_keeps_a_stored_results_labels_and_core(columns, backend, tmp_path):
    voxtool.save(voxels := backend.get(labelled(backend, 0)), path := tmp_path / "tile.h5")
    flags = () if columns is None else ("--columns", ",".join(map(str, columns)))
    succeed("coalesce", path, "-o", merged := tmp_path / "merged.h5", "--device", backend.name, *flags)
    assert verify(merged).problems == ()
    found, cells = voxtool.load(merged), voxels.coords[:, columns or slice(None)]
    members = [(cells == cell).all(axis=1) for cell in found.coords]
    assert found.labels.tolist() == [np.bincount(voxels.labels[rows]).argmax() for rows in members]
    assert found.core.tolist() == [voxels.core[rows].any() for rows in members]


def test_tiles_that_are_pruned_to_their_cores_make_the_scene(backend, tmp_path):
    points = np.random.default_rng(0).random((300, 3), np.float32)
    np.save(scene := tmp_path / "scene.npy", points)
    flags = "--voxel-size", 0.125, "--range", *BOX, "--tile", 4, "--halo", 1, "--device", "cpu"
    succeed("batch", "voxelize", scene, "-o", tmp_path / "tiles", *flags)
    tiles = [tile.map_arrays(backend.put) for tile in voxtool.frames(tmp_path / "tiles")]
    found = backend.get(voxtool.union(*(voxtool.prune(tile, tile.core) for tile in tiles)))
    whole = voxtool.voxelize(points, 0.125, range=BOX)
    np.testing.assert_array_equal(found.coords, whole.coords)
    np.testing.assert_array_equal(found.features, whole.features)
    assert found.core.all()
    assert (found.attrs["tile"], "tile_index" in found.attrs, "halo" in found.attrs) == (4, False, False)
    assert voxtool.prune(tiles[0], tiles[0].core).attrs["halo"] == (0, 0, 0)

    keep = np.arange(len(tiles[0].coords)) % 3 > 0
    voxtool.save(pruned := voxtool.prune(tiles[0], backend.put(keep)), path := tmp_path / "pruned.h5")
    assert verify(path).problems == ()
    for result in (backend.get(pruned), voxtool.load(path), voxtool.rulebook(pruned, kernel=3, subm=True)):
        np.testing.assert_array_equal(to_host(result.core), backend.get(tiles[0].core)[keep], strict=True)
        assert tuple(result.attrs["halo"]) == (1, 1, 1)


def test_pruned_frames_are_joined_and_cut_apart_without_their_old_rows(tmp_path):
    voxels = voxtool.voxelize(POINTS, 0.25, range=BOX)
    parts = [voxtool.prune(voxels, keep) for keep in ([False, True], [True, True])]
    voxtool.save(joined := voxtool.collate(parts), tmp_path / "joined.h5")
    voxtool.save(voxtool.prune(joined, [True] * 3), tmp_path / "again.h5")
    assert (joined.rows, verify(tmp_path / "joined.h5").problems) == (None, ())
    for cut, part in zip(voxtool.frames(tmp_path / "again.h5"), parts, strict=True):
        assert (cut.coords.tolist(), cut.features.tolist(), cut.rows) == (
            part.coords.tolist(),
            part.features.tolist(),
            None,
        )


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_pruning_keeps_the_order_and_its_gradient_goes_back(backend, share):
    rng = np.random.default_rng(1)
    coords, x, keep = (
        rng.integers(-9, 9, (300, 4)),
        np.float32(rng.normal(size=(300, 8))),
        rng.random(300) < share,
    )
    found = voxtool.prune(*map(backend.put, (coords, keep, x)))
    np.testing.assert_array_equal(backend.get(found.coords), coords[keep], strict=True)
    np.testing.assert_array_equal(
        backend.get(voxtool.to_voxels(found.features, found.rows, 300)), x * keep[:, None]
    )


POINTS = np.float32([[0.1, 0.1, 0.1], [0.9, 0.9, 0.9]])
ROWS = np.zeros((2, 3), int)
SLIPS = {
    "no parts": (voxtool.union, "at least one"),
    "columns": (lambda: voxtool.union(ROWS, ROWS[:, :2]), "part 1 have the shape"),
    "some features": (lambda: voxtool.union((ROWS, ROWS), ROWS), "Part 1 has 2 rows and the features none"),
    "origins": (
        lambda: voxtool.union(*(voxtool.voxelize(POINTS + by, 0.25) for by in (0, 1))),
        "their origin",
    ),
    "sizes": (
        lambda: voxtool.lookup(*(voxtool.voxelize(POINTS, size, range=BOX) for size in (0.25, 0.5))),
        "voxel_size",
    ),
    "float cells": (lambda: voxtool.lookup(ROWS[:1], POINTS), "integers"),
    "row numbers": (lambda: voxtool.prune(ROWS, [0, 1]), "not 2 bools"),
    "short features": (lambda: voxtool.prune(ROWS, [True, False], ROWS[:1]), "the features have the shape"),
}


@pytest.mark.parametrize("name", SLIPS)
def test_slips_are_refused(name):
    with pytest.raises(voxtool.VoxtoolError, match=SLIPS[name][1]):
        SLIPS[name][0]()
