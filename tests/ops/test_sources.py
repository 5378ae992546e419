"""Results and other libraries' sparse tensors as coordinates, and `rulebook`'s merge and shift."""

import numpy as np
import pytest

import voxtool
from tests.helpers.optional import OnFirstUse
from tests.helpers.oracle import random_voxels
from tests.helpers.reference import assert_same_bits
from tests.helpers.results import BOX, assert_same_result, cloud

torch, paddle, sparse = map(OnFirstUse, ("torch", "paddle", "scipy.sparse"))
pytestmark = pytest.mark.filterwarnings("error::voxtool.VoxtoolWarning")

SHAPE = (5, 7, 9)
COORDS = random_voxels(np.random.default_rng(0), 60, 2, (4, 6, 7)).astype(np.int64)
FEATURES = np.random.default_rng(1).normal(size=(len(COORDS), 2)).astype(np.float32)
STRIDED = {"kernel": 3, "stride": 2, "padding": 1}


def assert_reads_as_the_arrays(tensor, host=lambda result: result):
    book = host(voxtool.rulebook(tensor, **STRIDED))
    assert_same_result(book, voxtool.rulebook(COORDS, SHAPE, batch_size=3, **STRIDED), ("attrs", "features"))
    assert_same_bits(book.features, FEATURES)
    assert_same_result(host(voxtool.coalesce(tensor)), voxtool.coalesce(COORDS, FEATURES, shape=(3, *SHAPE)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.real_gpu)])
def test_a_torch_tensor(device):
    tensor = torch.sparse_coo_tensor(COORDS.T, FEATURES, (3, *SHAPE, 2), device=device, check_invariants=True)
    host = (
        (lambda result: result.map_arrays(lambda array: array.get()))
        if device == "cuda"
        else lambda same: same
    )
    assert_reads_as_the_arrays(tensor.requires_grad_(), host)
    repeated = torch.sparse_coo_tensor(
        [[0, 0], [1, 1], [2, 2]], [1.0, 2], device=device, check_invariants=True
    )
    assert host(voxtool.rulebook(repeated, kernel=1, merge=True)).features.tolist() == [3]


@pytest.mark.peer
def test_a_paddle_tensor():
    assert_reads_as_the_arrays(tensor := paddle.sparse.sparse_coo_tensor(COORDS.T, FEATURES, (3, *SHAPE, 2)))
    by_rows = voxtool.rulebook(COORDS, SHAPE, **STRIDED)
    assert_same_result(voxtool.rulebook(tensor.indices(), SHAPE, by_column=True, **STRIDED), by_rows)
    matrix = paddle.to_tensor([[0, 2.0], [3, 0]]).to_sparse_csr()
    assert voxtool.coalesce(matrix).coords.tolist() == [[0, 1], [1, 0]]
    for misuse in (
        voxtool.nonzero,
        lambda points: voxtool.voxelize(points, 1),
        lambda rows: voxtool.gather(rows, [0]),
    ):
        with pytest.raises(voxtool.DataError, match="sparse tensor"):
            misuse(tensor)


@pytest.mark.peer
def test_a_spconv_tensor():
    spconv = pytest.importorskip("spconv.pytorch")
    book = voxtool.rulebook(
        spconv.SparseConvTensor(torch.tensor(FEATURES), torch.tensor(COORDS).int(), SHAPE, 3), **STRIDED
    )
    assert (book.spatial_shape, book.batch_size, book.coords.tolist()) == (SHAPE, 3, COORDS.tolist())


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
@pytest.mark.parametrize("form", ["csr_array", "coo_matrix", "dok_array", "torch"])
def test_a_matrix_is_one_frame_of_two_axes(form):
    dense = np.float32([[0, 1, 0, 0], [2, 0, 3, 0], [0, 0, 0, 0]])
    matrix = torch.tensor(dense).to_sparse_csr() if form == "torch" else getattr(sparse, form)(dense)
    book = voxtool.rulebook(matrix, kernel=3, subm=True)
    assert (book.coords.tolist(), book.spatial_shape) == ([[0, 0, 1], [0, 1, 0], [0, 1, 2]], (3, 4))
    assert (book.features.tolist(), book.num_pairs) == ([1, 2, 3], 7)
    assert voxtool.rulebook(matrix, kernel=(3,)).batch_size == 3
    assert voxtool.coalesce(matrix).shape == (3, 4)


def test_our_own_results(backend):
    points, labels = cloud(0)
    voxels = voxtool.voxelize(
        backend.put(points), 0.25, BOX, shape=(9, 16, 16), labels=backend.put(labels), max_points=2
    )
    book, host = backend.get(voxtool.rulebook(voxels, **STRIDED)), backend.get(voxels)
    plain = voxtool.rulebook(host.coords, (9, 16, 16), **STRIDED)
    assert_same_result(book, plain, ("attrs", "features", "labels", "input_inverse", "point_voxels"))
    assert_same_bits(book.to_points(book.labels), host.to_points(host.labels))
    assert (book.attrs["origin"], book.features.tobytes()) == (host.origin, host.features.tobytes())
    merged = backend.get(voxtool.coalesce(voxels))
    assert (merged.spatial_shape, merged.batch_size, merged.features.tobytes()) == (
        (9, 16, 16),
        1,
        host.features.tobytes(),
    )
    volume = voxtool.nonzero(backend.put(np.eye(12).reshape(12, 3, 4)))
    assert voxtool.rulebook(volume, kernel=3, subm=True).spatial_shape == (12, 3, 4)
    rows = voxtool.coalesce(backend.put(COORDS.T), by_column=True, shape=(3, *SHAPE))
    assert voxtool.rulebook(rows, kernel=1).spatial_shape == SHAPE
    with pytest.raises(voxtool.DataError, match="no coordinates"):
        voxtool.rulebook(voxtool.triu_indices(3), kernel=1)


def test_merge_and_shift(backend):
    rows = np.concatenate([COORDS, COORDS[:9]]) + np.array([0, -(2**40), 5, -3])
    book = backend.get(
        voxtool.rulebook(backend.put(rows), merge=True, shift=True, layout="paddle", **STRIDED)
    )
    expected = voxtool.rulebook(np.unique(COORDS, axis=0), layout="paddle", **STRIDED)
    assert_same_result(book, expected, ("attrs", "input_inverse"))
    assert book.attrs["shift"] == [-(2**40), 5, -3]
    assert (book.coords[book.input_inverse] + [0, *book.attrs["shift"]] == rows).all()
    assert voxtool.rulebook(
        backend.put([[0, -100], [0, 100]], "int8"), kernel=1, shift=True
    ).spatial_shape == (201,)
    with pytest.raises(voxtool.DataError, match="merge=True"):
        voxtool.rulebook(backend.put(rows), shift=True, **STRIDED)
    with pytest.raises(voxtool.DataError, match="shift=True"):
        voxtool.rulebook(backend.put(-COORDS[:, 1:]), merge=True, **STRIDED)


@pytest.mark.parametrize("options", [{}, {"shape": 9}, {"merge": True}, {"by_column": True}], ids=str)
def test_three_columns_in_several_frames_need_an_argument_that_settles_them(backend, options):
    cube = np.argwhere(np.ones((5, 5, 5)))
    rows = backend.put(cube.T if "by_column" in options else cube)
    with pytest.raises(voxtool.DataError, match=r"(?s)3-D voxels, or 2-D ones in 5 frames.*batch_size"):
        voxtool.rulebook(rows, kernel=3, subm=True, **options)
    for settling in ({"batch_size": 5}, {"kernel": (3, 3)}, {"dilation": [1, 1]}, {"shape": (5, 5)}):
        book = voxtool.rulebook(rows, **{"kernel": 3, "subm": True} | options | settling)
        assert book.num_pairs == 5 * 13**2


def test_three_columns_of_a_result_or_for_a_network_need_one_too(backend, tmp_path):
    cube = backend.put(np.argwhere(np.ones((5, 5, 5))))
    (config := tmp_path / "net.toml").write_text('[[layers]]\nname = "a"\nmode = "submanifold"\nkernel = 3')
    for rows in (cube, voxtool.coalesce(cube)):
        with pytest.raises(voxtool.DataError, match="3 columns"):
            voxtool.rulebook(rows, kernel=3, subm=True)
        with pytest.raises(voxtool.DataError, match="3 columns"):
            voxtool.network(rows, config=config)
        assert voxtool.network(rows, config=config, batch_size=5).layers["a"].num_pairs == 5 * 13**2
    assert voxtool.rulebook(cube[:25], kernel=3, subm=True).num_pairs == 13**2  # One frame is not ambiguous.
