"""Convolution and pooling on signed cells, against their definitions."""

import numpy as np
import pytest

from tests.helpers.optional import OnFirstUse, installed
from voxtool.core.errors import DataError, OptionError

torch, ME, oracle = map(OnFirstUse, ("torch", "voxtool.minkowski", "tests.helpers.minkowski_oracle"))
pytestmark = installed("torch")

KERNELS = {
    # The dimension, kernel, stride, dilation, whether it is a cross, and the input's tensor stride.
    "3": (3, 3, 1, 1, False, 1),
    "2 by 2": (3, 2, 2, 1, False, 2),
    "3 by 2": (2, 3, 2, 1, False, 1),
    "1 by 2": (2, 1, 2, 1, False, 1),
    "4": (2, 4, 1, 1, False, 1),
    "3 by 3, dilated": (2, 3, 3, 2, False, 2),
    "per axis": (4, (3, 1, 2, 3), (2, 1, 2, 1), (1, 1, 1, 2), False, 1),
    "cross": (4, (3, 5, 3, 1), 1, 1, True, 4),
    "cross by 2": (2, 3, 2, 1, True, 1),
    "one axis": (1, 5, 2, 1, False, 1),
}
EVERY_KERNEL = pytest.mark.parametrize("settings", KERNELS.values(), ids=KERNELS)


class Case:
    def __init__(self, settings, device, coordinates=None, channels=4):
        self.dims, *axes, self.cross, unit = settings
        self.size, self.stride, self.dilation, self.unit = (
            np.broadcast_to(each, self.dims) for each in (*axes, unit)
        )
        coordinates = oracle.cells(0, self.dims, unit=unit) if coordinates is None else coordinates
        self.cells, self.device = oracle.listed(coordinates), device
        self.features = oracle.noise(len(coordinates), channels).requires_grad_()
        self.x = ME.SparseTensor(self.features, coordinates, unit, device=device)
        self.steps = oracle.offsets(self.size, self.dilation * self.unit, self.cross)

    def layer(self, name, *channels, **options):
        region = ME.RegionType.HYPER_CROSS if self.cross else ME.RegionType.HYPER_CUBE
        kernel = ME.KernelGenerator(
            self.size, self.stride, self.dilation, region_type=region, dimension=self.dims
        )
        options |= {"kernel_size": self.size, "stride": self.stride, "kernel_generator": kernel}
        return (
            getattr(ME, f"Minkowski{name}")(*channels, dimension=self.dims, **options)
            .double()
            .to(self.device)
        )

    def outputs(self):
        return self.cells if max(self.stride) == 1 else oracle.parents(self.cells, self.unit * self.stride)

    def check(self, layer, x, y, cells, transposed=False):
        assert oracle.listed(y.C) == cells
        rows = oracle.table(oracle.listed(x.C), cells, self.steps, transposed)
        kernel = layer.kernel.cpu().view(len(self.steps), -1, layer.out_channels)
        expected = oracle.convolve(x.F.cpu(), rows, kernel, layer.groups)
        expected = expected if layer.bias is None else expected + layer.bias.cpu()
        oracle.assert_same(y.F, expected, [self.features, *layer.parameters()])


@EVERY_KERNEL
def test_a_convolution_and_its_transpose(settings, device):
    case = Case(settings, device)
    down, up = case.layer("Convolution", 4, 4, bias=True), case.layer("ConvolutionTranspose", 4, 4)
    y = down(case.x)
    case.check(down, case.x, y, case.outputs())
    assert y.tensor_stride == (case.unit * case.stride).tolist()
    z = up(y)
    case.check(up, y, z, case.cells, transposed=True)
    assert z.coordinate_map_key == case.x.coordinate_map_key


@EVERY_KERNEL
def test_layers_that_make_new_cells(settings, device):
    case = Case(settings, device)
    down, stride = case.layer("Convolution", 4, 4, expand_coordinates=True), case.unit * case.stride
    cells = [cell for cell in oracle.reached(case.cells, case.steps) if oracle.parent(cell, stride) == cell]
    case.check(down, case.x, y := down(case.x), cells)
    up = case.layer("GenerativeConvolutionTranspose", 4, 4)
    case.check(up, y, z := up(y), oracle.reached(cells, case.steps), transposed=True)
    assert z.coordinate_map_key != case.x.coordinate_map_key
    assert z.tensor_stride == case.x.tensor_stride


@EVERY_KERNEL
@pytest.mark.parametrize("reduction", ["Avg", "Sum", "Max"])
def test_pooling(settings, reduction, device):
    case = Case(settings, device)
    if (case.size == case.stride).all():  # Each cell goes to its parent.
        case.steps = [tuple(case.unit * each) for each in np.ndindex(*case.size)]
    y = case.layer(f"{reduction}Pooling")(case.x)
    cells = case.outputs()
    assert oracle.listed(y.C) == cells
    expected = oracle.pool(case.features, oracle.table(case.cells, cells, case.steps), reduction)
    oracle.assert_same(y.F, expected, [case.features])
    if reduction != "Max":
        z = case.layer("AvgUnpooling" if reduction == "Avg" else "PoolingTranspose")(y)
        rows = oracle.table(cells, case.cells, case.steps, transposed=True)
        oracle.assert_same(z.F, oracle.pool(expected, rows, reduction), [case.features])


@pytest.mark.parametrize("size", [(2, 2), (3, 3), (1, 2)])
def test_cells_between_the_strides_are_pooled_into_their_parents(size, device):
    case = Case((2, size, size, 1, False, 2), device, oracle.cells(0, 2))
    steps, cells = list(np.ndindex(*(case.unit * size))), case.outputs()
    y = case.layer("SumPooling")(case.x)
    assert oracle.listed(y.C) == cells
    expected = oracle.pool(case.features, oracle.table(case.cells, cells, steps), "Sum")
    oracle.assert_same(y.F, expected, [case.features])
    parents = [cells.index(oracle.parent(cell, case.unit * size)) for cell in case.cells]
    oracle.assert_same(case.layer("PoolingTranspose")(y).F, expected[parents], [case.features])


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("ratio", [(4, 4), (3, 1), (1, 1)])
def test_given_cells_are_parents_by_their_own_tensor_stride(size, ratio, device):
    case = Case((2, size, size, 1, False, 2), device)
    manager, key, stride = case.x.coordinate_manager, case.x.coordinate_map_key, np.multiply(ratio, 2)
    coarse = manager.stride(key, ratio)
    y = case.layer("SumPooling")(case.x, coarse)
    cells = oracle.listed(y.C)
    expected = oracle.pool(case.features, oracle.table(case.cells, cells, list(np.ndindex(*stride))), "Sum")
    oracle.assert_same(y.F, expected, [case.features])
    parents = [cells.index(oracle.parent(cell, stride)) for cell in case.cells]
    oracle.assert_same(case.layer("PoolingTranspose")(y, case.x).F, expected[parents], [case.features])
    (pairs,) = manager.kernel_map(key, coarse, size, size, is_pool=True).values()
    assert sorted(pairs.T.tolist()) == [list(pair) for pair in enumerate(parents)]


def test_pooling_between_parents_and_given_cells(device):
    x = ME.SparseTensor(torch.tensor([[5.0]]), torch.tensor([[0, -4]]), tensor_stride=4, device=device)
    up, down = ME.MinkowskiPoolingTranspose(2, 2, dimension=1), ME.MinkowskiSumPooling(2, 2, dimension=1)
    fine = up(x, torch.tensor([[0, -4], [0, -3], [0, -1], [0, 0]]))
    assert fine.F.flatten().tolist() == [5, 5, 5, 0]
    assert down(fine, x.C).F.tolist() == [[15]]
    with pytest.raises(OptionError, match="cannot be the parents"):
        down(x, fine)


def test_one_row_gets_the_gradient_of_a_tied_maximum(device):
    features = torch.full((3, 1), -2.0, device=device, requires_grad=True)
    x = ME.SparseTensor(features, torch.tensor([[0, -1, -1], [0, -2, -1], [0, -1, -2]]))
    y = ME.MinkowskiMaxPooling(2, 2, dimension=2)(x)
    y.F.sum().backward()
    assert y.F.tolist() == [[-2]]
    assert sorted(features.grad.flatten().tolist()) == [0, 0, 1]


@pytest.mark.parametrize("name", ["3", "3 by 2", "cross"])
def test_groups(name, device):
    case = Case(KERNELS[name], device, channels=8)
    for layer in (
        case.layer("Convolution", 8, 4, groups=2),
        case.layer("ChannelwiseConvolution", 8, bias=True),
    ):
        case.check(layer, case.x, layer(case.x), case.outputs())
    assert layer.kernel.shape == (len(case.steps), 8)


@pytest.mark.parametrize("groups", [1, 2])
def test_kernel_1_is_a_matrix(groups, device):
    case = Case((2, 1, 1, 1, False, 1), device)
    layer = case.layer("Convolution", 4, 6, bias=True, groups=groups)
    assert (layer.kernel.shape, layer.bias.shape) == ((4 // groups, 6), (1, 6))
    case.check(layer, case.x, layer(case.x), case.cells)


@pytest.mark.parametrize("name", ["3", "3 by 2", "4"])
def test_onto_given_cells(name, device):
    case = Case(KERNELS[name], device)
    layer, far = case.layer("Convolution", 4, 4), torch.tensor([[2] + [5000] * case.dims])
    given = torch.cat([oracle.cells(1, case.dims), far.int()])
    other = ME.SparseTensor(
        torch.ones(len(given), 1), given, coordinate_manager=case.x.coordinate_manager, device=device
    )
    for each in (given, other, other.coordinate_map_key):
        case.check(layer, case.x, y := layer(case.x, each), oracle.listed(given))
    assert y.coordinate_map_key == other.coordinate_map_key
    with pytest.raises(OptionError, match="tensor stride is 0"):
        layer(layer(case.x, given))
    expanding = case.layer("Convolution", 4, 4, expand_coordinates=True)
    assert expanding(case.x, given).tensor_stride == [1] * case.dims


@pytest.mark.parametrize("name", ["2 by 2", "3 by 3, dilated"])
@pytest.mark.parametrize("shift", [1, 254, -(2**28), 2**28 + 250])
def test_cells_far_away_or_between_the_strides(name, shift, device):
    coordinates = oracle.cells(0, KERNELS[name][0], unit=2)
    coordinates[::2, 1:] += shift % 2
    coordinates[:, 1:] += shift // 2 * 2
    case = Case(KERNELS[name], device, coordinates)
    down, up = case.layer("Convolution", 4, 4), case.layer("ConvolutionTranspose", 4, 4)
    case.check(down, case.x, y := down(case.x), case.outputs())
    case.check(up, y, up(y), case.cells, transposed=True)


def test_more_strides_than_the_grid_is_aligned_for(device):
    x = ME.SparseTensor(
        torch.ones(3, 1), torch.tensor([[0, -300, 700], [0, -1, 513], [0, 255, 1023]]), device=device
    )
    cells, pool = oracle.listed(x.C), ME.MinkowskiSumPooling(2, 2, dimension=2)
    for level in range(1, 13):
        x = pool(x)
        assert oracle.listed(x.C) == oracle.parents(cells, (2**level,) * 2)
    assert x.F.flatten().tolist() == [2, 1]


def test_a_layers_own_generator_says_whether_it_expands(device):
    x = ME.SparseTensor(torch.ones(1, 1), torch.tensor([[0, 5]]), device=device)
    shared = {"kernel_generator": ME.KernelGenerator(3, dimension=1), "dimension": 1}
    layers = [ME.MinkowskiConvolution(1, 1, expand_coordinates=each, **shared).to(device) for each in (1, 0)]
    assert [(each.kernel_generator.expand_coordinates, len(each(x))) for each in layers] == [(1, 3), (0, 1)]
    layers[1].kernel_generator.expand_coordinates = True
    assert len(layers[1](x)) == 3


def test_a_transposed_layer_generates_cells_only_once(device):
    case = Case((2, 3, 2, 1, False, 4), device)
    case.steps, up = oracle.offsets((3, 3), 2), case.layer("ConvolutionTranspose", 4, 4)
    case.check(up, case.x, y := up(case.x), cells := oracle.reached(case.cells, case.steps), transposed=True)
    fewer = ME.MinkowskiPruning()(case.x, case.x.C[:, 1] < 0)
    case.check(up, fewer, z := up(fewer), cells, transposed=True)
    assert z.coordinate_map_key == y.coordinate_map_key


@pytest.mark.parametrize("name", ["3", "2 by 2", "3 by 2"])
def test_no_cells(name, device):
    case = Case(KERNELS[name], device)
    x = ME.MinkowskiPruning()(case.x, torch.zeros(len(case.x), dtype=torch.bool))
    y = case.layer("MaxPooling")(x), case.layer("Convolution", 4, 4)(x)
    back, generated = (case.layer(f"{kind}ConvolutionTranspose", 4, 4)(y[1]) for kind in ("", "Generative"))
    assert [each.shape for each in (*y, generated)] == [(0, 4)] * 3
    assert back.shape == case.x.shape
    (back.F.sum() + y[0].F.sum()).backward()
    assert not back.F.any()
    assert not case.features.grad.any()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_floats_and_autocast(dtype, device):
    case, dtype = Case(KERNELS["2 by 2"], device, channels=8), getattr(torch, dtype)
    layers = [
        case.layer("Convolution", 8, 8, bias=True),
        ME.MinkowskiInstanceNorm(8),
        case.layer("PoolingTranspose"),
    ]
    model = torch.nn.Sequential(*layers).double().to(device)
    expected = model(case.x).F
    with torch.autocast(device, dtype):
        cast = model.float()(case.x.float()).F
    cast.sum().backward()
    assert layers[0].kernel.grad.dtype == torch.float32
    for found in (cast, model.to(dtype)(case.x.with_features(case.x.F.to(dtype))).F):
        assert found.dtype == dtype
        assert (found - expected).norm() < 4 * torch.finfo(dtype).eps * expected.norm()


@pytest.mark.parametrize("name", ["3", "cross"])
def test_a_users_own_layer_on_the_kernel_map(name, device):
    case = Case(KERNELS[name], device)
    x, layer = case.x, case.layer("ChannelwiseConvolution", 4)
    generator, key, output = layer.kernel_generator, x.coordinate_map_key, torch.zeros_like(x.F)
    region, offsets, volume = generator.get_kernel(x.tensor_stride, False)
    assert volume == len(case.steps)
    pairs = x.coordinate_manager.kernel_map(key, key, 1, generator.kernel_size, 1, region, offsets)
    for offset, (inputs, outputs) in pairs.items():
        output[outputs] += x.F[inputs] * layer.kernel[offset]
    oracle.assert_same(output, layer(x).F, [case.features])


def test_the_managers_kernel_map(device):
    case = Case(KERNELS["3 by 2"], device)
    manager, key = case.x.coordinate_manager, case.x.coordinate_map_key
    coarse, cells = manager.stride(key, 2), case.outputs()
    assert oracle.listed(manager.get_coordinates(coarse)) == cells
    pairs, rows = manager.kernel_map(key, coarse, 2, 3), oracle.table(case.cells, cells, case.steps)
    for offset, line in enumerate(rows):
        (outputs,) = (line >= 0).nonzero(as_tuple=True)
        assert pairs[offset].tolist() == [line[outputs].tolist(), outputs.tolist()]
    parents = [cells.index(oracle.parent(cell, (2, 2))) for cell in case.cells]
    assert manager.stride_map(key, coarse)[1].tolist() == parents
    (pooled,) = manager.kernel_map(key, coarse, 2, 2, is_pool=True).values()
    assert sorted(pooled.T.tolist()) == [list(pair) for pair in enumerate(parents)]


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("dimension", lambda: ME.MinkowskiConvolution(1, 1, 3)),
        ("dimension", lambda: ME.MinkowskiMaxPooling(3, dimension=5)),
        ("kernel_size", lambda: ME.MinkowskiConvolution(1, 1, dimension=3)),
        ("groups", lambda: ME.MinkowskiConvolution(4, 6, 3, dimension=3, groups=4)),
        ("CUSTOM", lambda: ME.KernelGenerator(3, region_type=ME.RegionType.CUSTOM, dimension=3)),
        ("region_offsets", lambda: ME.KernelGenerator(3, region_offsets=torch.ones(2, 3), dimension=3)),
        ("axis_types", lambda: ME.KernelGenerator(3, axis_types=[0, 0, 0], dimension=3)),
        ("HYPER_CROSS", lambda: ME.KernelGenerator(2, region_type=ME.RegionType.HYPER_CROSS, dimension=3)),
        ("stride", lambda: ME.MinkowskiSumPooling(3, 2, 1, ME.KernelGenerator(3, dimension=3), dimension=3)),
        ("allocator_type", lambda: ME.CoordinateManager(3, allocator_type=ME.GPUMemoryAllocatorType.CUDA)),
        ("mode", lambda: ME.MinkowskiGlobalPooling(ME.PoolingMode.LOCAL_AVG_POOLING)),
    ],
)
def test_options_are_refused_by_name(name, make):
    with pytest.raises(OptionError, match=name):
        make()


def test_inputs_that_do_not_fit_a_layer():
    x = Case(KERNELS["3"], "cpu").x.float()
    with pytest.raises(DataError, match=r"MinkowskiConvolution: .* not \[N, 5\]"):
        ME.MinkowskiConvolution(5, 5, 3, dimension=3)(x)
    with pytest.raises(DataError, match="3 spatial axes"):
        ME.MinkowskiConvolution(4, 5, 3, dimension=2)(x)
    with pytest.raises(DataError, match="SparseTensor"):
        ME.MinkowskiReLU()(x.F)
    with pytest.raises(OptionError, match="no multiple"):
        ME.MinkowskiConvolutionTranspose(4, 5, 2, 2, dimension=3)(x)
    x._F = x.F[1:]
    with pytest.raises(DataError, match="rows of features"):
        ME.MinkowskiConvolution(4, 5, 3, dimension=3)(x)
