"""The names that projects import from spconv and cumm, and those that voxtool leaves out."""

import pickle
import sys
from importlib import import_module

import numpy as np
import pytest

import voxtool
from tests.helpers.optional import OnFirstUse, installed
from tests.helpers.switch import switched

torch = OnFirstUse("torch")
pytestmark = installed("torch")

NAMES = {
    "spconv": "AlgoHint ConvAlgo constants core pytorch utils",
    "spconv.cppconstants": "CPU_ONLY_BUILD",
    "spconv.debug_utils": "spconv_save_debug_data",
    "spconv.pytorch.constants": "PYTORCH_VERSION",
    "spconv.pytorch.cppcore": "torch_tensor_to_tv get_current_stream",
    "spconv.pytorch.hash": "HashTable",
    "spconv.pytorch.spatial": "RemoveDuplicate",
    "spconv.tools": "CUDAKernelTimer",
    "spconv.utils": "Point2VoxelGPU3d nullcontext rbbox_iou",
}


@pytest.mark.parametrize("module", NAMES)
def test_a_module_may_be_the_first_import(module):
    with switched():
        found = import_module(module)
        assert [name for name in NAMES[module].split() if not hasattr(found, name)] == []
        assert hasattr(sys.modules["spconv"], "voxtool_version")


def test_each_module_of_the_layers_is_loaded_once():
    with switched():
        for name in ("conv", "hash", "spatial"):
            assert import_module(f"spconv.pytorch.{name}") is import_module(f"voxtool.torch.{name}")
        from spconv.pytorch import cppcore

        assert cppcore is import_module("spconv.pytorch.cppcore")


def test_what_is_left_out_says_so():
    with switched():
        for module, word in (
            ("spconv.pytorch.quantization.fake_q", "int8"),
            ("spconv.algo", "tunes"),
            ("spconv.core_cc.csrc.sparse.all", "tunes"),
        ):
            with pytest.raises(ImportError, match=f"not supported by voxtool.*{word}"):
                import_module(module)
        with pytest.raises(voxtool.VoxtoolError, match="box IoU"):
            import_module("spconv.utils").rbbox_iou(*np.zeros((3, 1, 4, 2)), 0.0)
        with pytest.raises(voxtool.OptionError, match=r"torch\.profiler"):
            import_module("spconv.tools").CUDAKernelTimer()


def test_a_voxelizer_takes_a_torch_tensor_of_any_float_type():
    with switched():
        points = torch.tensor([3, 2, 1, 0, 0, 0, 3, 2, 1.5], dtype=torch.float64)
        points = import_module("spconv.pytorch.cppcore").torch_tensor_to_tv(points, shape=[3, 3])
        voxelizer = import_module("spconv.utils").Point2VoxelCPU3d([1] * 3, [0, 0, 0, 4, 4, 4], 3, 10, 2)
        voxels = voxelizer.point_to_voxel(points)[0].numpy()
    expected = np.array([[[3, 2, 1], [3, 2, 1.5]], [[0] * 3] * 2], np.float32)
    np.testing.assert_array_equal(voxels, expected, strict=True)


def test_debugging_data_is_saved_and_never_hides_an_error(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SPCONV_DEBUG_SAVE_PATH", str(tmp_path / "data.pickle"))
    with switched():
        save = import_module("spconv.debug_utils").spconv_save_debug_data
        save([1, 2])
        save(lambda: None)
    assert pickle.loads((tmp_path / "data.pickle").read_bytes()) == [1, 2]
    assert "Cannot save" in capsys.readouterr().err


def test_the_assertions_fail_on_values_shapes_and_keys():
    with switched():
        case = import_module("spconv.test_utils").TestCase()
    case.assertAllEqual([1, np.nan], [1, np.nan])
    case.assertAllClose({"a": [1.0]}, {"a": [1.05]}, atol=0.1)
    for a, b in (([1.0], [1.01]), ([1, 1], 1)):
        for check in (
            case.assertAllEqual,
            case.assertAllClose,
            lambda a, b: case.assertAllClose({0: a}, {0: b}),
        ):
            with pytest.raises(AssertionError):
                check(a, b)
    with pytest.raises(AssertionError):
        case.assertAllClose({"a": 1}, {"a": 1, "b": 1})


@pytest.mark.peer
@installed("spconv")
@pytest.mark.parametrize(
    ("shape", "options"),
    [([9], {}), ([5, 6, 7], {}), ([8, 6], {"integer": True, "data_range": (0, 9), "shape_scale": 2})],
)
def test_one_seed_gives_spconvs_test_data(shape, options):
    def made():
        utilities = import_module("spconv.test_utils")
        np.random.seed(0)
        return utilities.generate_sparse_data(shape, [4, 7], 3, **options), utilities.params_grid(
            "ab", [1, 2, 3]
        )

    with switched():
        found = made()
    np.testing.assert_equal(found, made())
