"""Work on whole frames, and pools of every width, against torch's own operations in float64."""

import pytest

from tests.helpers.optional import OnFirstUse, installed

torch, sp, layers = (
    OnFirstUse("torch"),
    OnFirstUse("voxtool.torch"),
    OnFirstUse("tests.helpers.sparse_layers"),
)
pytestmark = installed("torch")
WIDTHS = [("float16", 24), ("bfloat16", 3), ("float32", 20), ("float64", 2)]


def small_integers(x):
    """Sums of these are exact in every type, and maxima tie."""
    return x.replace_feature((2 * x.features.detach()).round().requires_grad_())


@pytest.mark.parametrize(("dtype", "channels"), WIDTHS)
@pytest.mark.parametrize("channels_first", [False, True])
def test_dense_and_a_strided_gradient(dtype, channels, channels_first, device):
    x = layers.sparse(layers.voxels(repeats=30), channels, device, getattr(torch, dtype))
    rows = x.indices.tolist()
    first = torch.tensor([rows.index(row) == place for place, row in enumerate(rows)], device=device)
    expected = x.features.new_zeros(2, *layers.SHAPE, channels)
    expected = expected.index_put(x.indices[first].unbind(1), x.features[first])
    found, expected = x.dense(channels_first), expected.movedim(-1, 1) if channels_first else expected
    assert torch.equal(found, expected)
    strided = torch.randn(found.shape[::-1]).to(found).permute(4, 3, 2, 1, 0)
    for dy in (strided, found.new_ones(()).expand_as(found)):
        ours, theirs = (torch.autograd.grad(y, x.features, dy, retain_graph=True) for y in (found, expected))
        assert torch.equal(*ours, *theirs)


def test_dense_and_global_pools_have_second_derivatives(device):
    x = layers.sparse(layers.voxels(0, 6, (3, 3), 2), 2, device, torch.float64, (3, 3))
    for layer in (sp.ToDense(), sp.SparseGlobalAvgPool()):
        (slope,) = torch.autograd.grad(layer(x).square().sum(), x.features, create_graph=True)
        (curvature,) = torch.autograd.grad((slope * x.features.detach()).sum(), x.features)
        layers.assert_close(curvature, slope, torch.float64)  # The loss is quadratic.


@pytest.mark.parametrize(("dtype", "channels"), [*WIDTHS, ("float32", 300)])
@pytest.mark.parametrize(("used", "frames"), [(1, 1), (3, 4), (260, 300)])
def test_global_pools(dtype, channels, used, frames, device):
    if channels > 100 and frames > 4:
        frames = used = 5
    indices, dtype = layers.voxels(0, 700, repeats=20, batch=used), getattr(torch, dtype)
    x = small_integers(layers.sparse(indices, channels, device, dtype, batch=frames))
    (exact,) = layers.exact(x.features)
    for layer, reduce in ((sp.SparseGlobalAvgPool(), torch.mean), (sp.SparseGlobalMaxPool(), torch.amax)):
        found, members = layer(x), [exact[indices[:, 0] == frame] for frame in range(frames)]
        expected = torch.stack([reduce(rows, 0) if len(rows) else rows.sum(0) for rows in members])
        assert found.dtype == dtype
        layers.assert_close(found, expected, dtype)
        layers.assert_close(*layers.gradients(found, x.features), *layers.gradients(expected, exact), dtype)


def test_a_global_maximum_keeps_nan_and_negative_values(device):
    x = layers.sparse(layers.voxels(), 2, device)
    features = -1 - x.features.detach().abs()
    features[(x.indices[:, 0] == 1).nonzero()[7], 0] = torch.nan
    found = sp.SparseGlobalMaxPool()(x.replace_feature(features))
    assert found.isnan().tolist() == [[False, False], [True, False]]
    assert (found[0] <= -1).all()


@pytest.mark.parametrize(("dtype", "channels"), WIDTHS)
@pytest.mark.parametrize("counts", [(300,), (300, 0), (0, 300), (300, 200), (100, 200, 300)])
def test_sums_of_any_number_of_tensors(dtype, channels, counts, device):
    parts = [layers.voxels(seed, 300, repeats=9)[:count] for seed, count in enumerate(counts)]
    tensors = [small_integers(layers.sparse(part, channels, device, getattr(torch, dtype))) for part in parts]
    cells, cell_of = torch.cat(parts).unique(dim=0, return_inverse=True)
    values = torch.cat([x.features.detach().cpu().double() for x in tensors])
    found = sp.functional.sparse_add(*tensors)
    assert torch.equal(found.indices.cpu(), cells)
    assert torch.equal(
        found.features.cpu().double(), values.new_zeros(len(cells), channels).index_add(0, cell_of, values)
    )


def test_a_sum_promotes_types_and_refuses_rows_off_the_grid(device):
    a, b = (layers.sparse(layers.voxels(), 8, device, dtype) for dtype in (torch.float16, torch.float32))
    assert torch.equal(sp.functional.sparse_add(a, b).dense(), a.dense() + b.dense())
    b.indices[5, 2] = -1
    with pytest.raises(ValueError, match="The first is row 5"):
        sp.functional.sparse_add(a, b)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("kind", ["SparseMaxPool3d", "SparseAvgPool3d"])
def test_pools_give_the_same_bits_in_pieces_as_channel_by_channel(kind, dtype, device):
    x = small_integers(layers.sparse(layers.voxels(), 16, device, getattr(torch, dtype)))
    pool = getattr(sp, kind)(3, 2, 1)
    whole = pool(x).features
    split = torch.cat([pool(x.replace_feature(part)).features for part in x.features.split([5, 11], 1)], 1)
    layers.assert_all_equal(
        [whole, *layers.gradients(whole, x.features)], [split, *layers.gradients(split, x.features)]
    )


@pytest.mark.real_gpu
def test_every_run_gives_the_same_bits_in_torchs_memory(gpu):
    import cupy

    a, b = (
        layers.sparse(layers.voxels(seed, 50_000, (40,) * 3, 99), 32, gpu, shape=(40,) * 3)
        for seed in range(2)
    )

    def run():
        results = [sp.functional.sparse_add(a, b).features, sp.SparseGlobalAvgPool()(a), a.dense()]
        return [*results, *(layers.gradients(each, a.features)[0] for each in results)]

    with cupy.cuda.using_allocator(lambda nbytes: pytest.fail("CuPy's pool was used")):
        layers.assert_all_equal(run(), run())
