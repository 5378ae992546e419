"""`utils`, the package's names, and standing in for MinkowskiEngine."""

import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import voxtool
from tests.helpers.optional import OnFirstUse, installed
from voxtool.core.errors import DataError, LimitError, OptionError

torch, ME, sp = map(OnFirstUse, ("torch", "voxtool.minkowski", "voxtool.torch"))
pytestmark = installed("torch")


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("size", [0.5, [0.5, 1, 2]])
def test_sparse_quantize(library, size):
    random = np.random.default_rng(0)
    points, labels = (
        random.normal(size=(200, 3)).astype(np.float32),
        random.integers(0, 2, 200).astype(np.uint8),
    )
    cell_of = [tuple(row) for row in np.floor(points / size).astype(int).tolist()]
    cells = list(dict.fromkeys(cell_of))
    first = [cell_of.index(cell) for cell in cells]
    votes = [
        {int(label) for label, each in zip(labels, cell_of, strict=True) if each == cell} for cell in cells
    ]
    given = [each if library == "numpy" else torch.from_numpy(each) for each in (points, points, labels)]
    found = ME.utils.sparse_quantize(*given, -100, True, True, quantization_size=size)
    assert {type(each) for each in found} == {type(given[0])}
    assert [each.tolist() for each in found] == [
        [list(cell) for cell in cells],
        points[first].tolist(),
        [min(each) if len(each) == 1 else -100 for each in votes],
        first,
        [cells.index(cell) for cell in cell_of],
    ]
    assert ME.utils.sparse_quantize(given[0], quantization_size=size).dtype == torch.int32
    assert ME.utils.sparse_quantize(given[0], return_maps_only=True, quantization_size=size).tolist() == first


def test_sparse_quantize_at_its_limits():
    wide = np.array([[-(2**29)] * 5, [2**29 - 1] * 5, [-(2**29)] * 5, [0, 0, 0, 0, 1]])
    assert ME.utils.sparse_quantize(wide, return_maps_only=True).tolist() == [0, 1, 3]
    assert ME.utils.sparse_quantize(np.zeros((0, 3))).shape == (0, 3)
    with pytest.raises(LimitError, match="not finite"):
        ME.utils.sparse_quantize(np.array([[0, np.nan]]))
    with pytest.raises(OptionError, match="quantization_size"):
        ME.utils.sparse_quantize(wide, quantization_size=0)


@pytest.mark.parametrize("layout", ["flipped", "field", "big-endian", "read-only"])
def test_arrays_of_any_layout(layout):
    values, records = np.array([[-0.5, 1.5], [2, 3]], "f4"), np.zeros(2, [("xy", "f4", 2), ("red", "u1")])
    records["xy"] = values
    points = {
        "flipped": values[:, ::-1].copy()[:, ::-1],
        "field": records["xy"],
        "big-endian": values.astype(">f4"),
        "read-only": np.broadcast_to(values, (2, 2)),
    }[layout]
    found = ME.utils.sparse_collate([points], [points], [points[:, 1]])
    assert [each.tolist() for each in found] == [[[0, -1, 1], [0, 2, 3]], values.tolist(), [1.5, 3]]
    found = ME.utils.sparse_quantize(points, labels=points[:, 1])
    assert [each.tolist() for each in found] == [[[-1, 1], [2, 3]], [1.5, 3]]


def test_one_row_with_a_stride_that_torch_refuses():
    for points in (np.ones((1, 2), "f4")[::-1], np.ones(1, [("red", "u1"), ("xy", "f4", 2)])["xy"]):
        found = ME.utils.sparse_collate([points], [points])
        assert [each.tolist() for each in found] == [[[0, 1, 1]], [[1, 1]]]


def test_collation():
    frames = [
        (np.array([[-0.5, 1.5]]), np.ones((1, 2), "f4"), np.array([7])),
        (torch.ones(2, 2), torch.zeros(2, 2), torch.arange(2)),
    ]
    coordinates, features, labels = ME.utils.batch_sparse_collate(frames)
    assert (coordinates.dtype, coordinates.tolist()) == (torch.int32, [[0, -1, 1], [1, 1, 1], [1, 1, 1]])
    assert (features[:, 0].tolist(), labels.tolist()) == ([1, 0, 0], [7, 0, 1])
    assert ME.utils.batched_coordinates([frames[0][0]], torch.float32).tolist() == [[0, -0.5, 1.5]]
    with pytest.warns(UserWarning, match="1 of a batch's 2"):
        assert len(ME.utils.SparseCollation(2)(frames)[0]) == 1
    with pytest.raises(DataError, match="differ in length"):
        ME.utils.sparse_collate([torch.ones(1, 2), torch.ones(2, 2)], [torch.ones(2, 2), torch.ones(1, 2)])


@pytest.mark.parametrize(
    ("limit", "kept"), [(-1, 4), (0, 4), (False, 4), (11, 4), (10, 3), (9, 2), (5, 2), (3, 1)]
)
def test_a_limit_on_points_keeps_the_first_whole_frames_and_says_so(limit, kept):
    sizes = 3, 2, 5, 1
    frames = [(np.full((n, 2), n), np.full((n, 1), n, "f4"), np.full(n, n)) for n in sizes]
    with warnings.catch_warnings(record=True, action="always") as said:
        coordinates, features, labels = ME.utils.SparseCollation(limit_numpoints=limit)(frames)
    rows = [[number, n, n] for number, n in enumerate(sizes[:kept]) for _ in range(n)]
    assert coordinates.tolist() == rows
    assert features[:, 0].tolist() == labels.tolist() == [row[1] for row in rows]
    assert [str(each.message) for each in said] == [
        f"limit_numpoints keeps {kept} of a batch's 4 frames."
    ] * (kept < 4)


def test_a_first_frame_over_the_limit_on_points_is_refused():
    with pytest.raises(DataError, match="first frame has 3 points, but limit_numpoints is 2"):
        ME.utils.SparseCollation(2)([(np.zeros((n, 2)), np.zeros((n, 1))) for n in (3, 1)])


def test_hashes():
    rows, expected = np.array([[3, -2], [0, 7]]), []
    for row in rows.tolist():
        value = 14695981039346656037
        for each in row:
            value = (value * 1099511628211 ^ each) % 2**64
        expected.append(value)
    assert (
        ME.utils.fnv_hash_vec(rows).tolist() == ME.utils.fnv_hash_vec(rows.astype(float)).tolist() == expected
    )
    assert ME.utils.ravel_hash_vec(rows).tolist() == [30, 9]


@pytest.mark.parametrize(("mode", "fan"), [("fan_in", 27 * 16), ("fan_out", 27 * 64)])
def test_kaiming_normal(mode, fan):
    torch.manual_seed(0)
    kernel = ME.utils.kaiming_normal_(torch.empty(27, 16, 64), mode=mode, nonlinearity="relu")
    assert kernel.std().item() == pytest.approx((2 / fan) ** 0.5, rel=0.02)


def test_every_wrapper_runs_torchs_own():
    x = ME.TensorField(torch.linspace(-3, 3, 8).view(4, 2), torch.zeros(4, 3))
    needs = {"Threshold": (0.5, 2), **dict.fromkeys(("Softmin", "Softmax", "LogSoftmax"), (1,))}
    for kind in ME.MinkowskiNonlinearityBase.__subclasses__():
        name = kind.__name__.removeprefix("Minkowski")
        assert getattr(ME, kind.__name__) is kind
        ours, theirs = (each(*needs.get(name, ())).eval() for each in (kind, getattr(torch.nn, name)))
        assert torch.equal(ours(x).F, theirs(x.F))
    assert torch.equal(ME.MinkowskiFunctional.leaky_relu(x, 0.5).F, x.F.where(x.F > 0, x.F / 2))
    assert ME.MinkowskiFunctional.l1_loss(x, x.F + 2) == 2
    assert torch.allclose(ME.var(x, x * 3).F, x.F**2)


@pytest.mark.parametrize("name", ["spmm", "MinkowskiConvolutionFunction", "set_gpu_allocator"])
def test_a_name_that_is_left_out_says_so(name):
    with pytest.raises(AttributeError, match=f"{name} is not supported by voxtool"):
        getattr(ME, name)


IMPORTS = """
import MinkowskiEngine as ME, MinkowskiEngine.MinkowskiOps as me, MinkowskiEngine.MinkowskiFunctional as MEF
from MinkowskiEngine.modules.resnet_block import BasicBlock
from MinkowskiEngine.MinkowskiPooling import MinkowskiAvgPooling
from MinkowskiEngine.MinkowskiConvolution import MinkowskiConvolution
from MinkowskiEngine.utils.quantization import sparse_quantize
import voxtool.minkowski as ours, voxtool.torch
assert ME is ours and me.SparseTensor is ours.SparseTensor and MEF.relu is ours.MinkowskiFunctional.relu
assert BasicBlock is ours.modules.resnet_block.BasicBlock and ME.MinkowskiConvolution is MinkowskiConvolution
voxtool.torch.install()
"""


def test_the_switch(tmp_path, monkeypatch):
    (tmp_path / "MinkowskiEngine.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("PYTHONPATH", str(Path(voxtool.__file__).parents[1]), prepend=":")
    (script := tmp_path / "own" / "script.py").parent.mkdir()
    script.write_text(IMPORTS)
    subprocess.run([sys.executable, "-m", "voxtool.torch", sys.executable, script], check=True)
    monkeypatch.delitem(sys.modules, "spconv", raising=False)
    monkeypatch.setitem(sys.modules, "MinkowskiEngine", pytest)
    with pytest.raises(voxtool.VoxtoolError, match="MinkowskiEngine was imported before"):
        sp.install()
