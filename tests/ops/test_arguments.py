"""What the operations share in taking their arguments."""

import numpy as np
import pytest

import voxtool
from tests.helpers.reference import assert_same_bits, dtype_named
from voxtool.backends.arrays import operands

POINTS = np.float32([[0, 0, 0], [1, 1, 1]])
SLIPS = {
    "features as a name": (lambda: voxtool.voxelize(POINTS, 1, features="red"), "True or False"),
    "values as an array": (lambda: voxtool.nonzero(POINTS, values=POINTS), "True or False"),
    "values as text": (lambda: voxtool.nonzero(POINTS, values="no"), "True or False"),
    "a complex voxel size": (lambda: voxtool.voxelize(POINTS, np.complex64(1 + 1j)), "takes numbers"),
    "an absurd count": (lambda: voxtool.nonzero(POINTS, count=10**400), "more than any memory"),
    "no indices, as records": (lambda: voxtool.gather(POINTS, np.zeros(0, "i4,f4")), "integers"),
    "no coordinates": (lambda: voxtool.network(None, preset="second-kitti"), "not None"),
    "masked values": (lambda: voxtool.nonzero(np.ma.masked_equal([1, 9], 9)), "masked"),
}


@pytest.mark.parametrize("name", SLIPS)
def test_slips_are_refused(name):
    call, message = SLIPS[name]
    with pytest.raises(voxtool.VoxtoolError, match=message):
        call()


def test_remembered_options_are_told_apart_by_type_and_by_their_present_values():
    assert voxtool.triu_indices(2).indices.shape == (2, 3)
    with pytest.raises(voxtool.OptionError, match="whole number"):
        voxtool.triu_indices(2.0)
    with pytest.raises(voxtool.OptionError, match="whole number"):
        voxtool.triu_indices(lambda: 2)
    size = [0.1, 1, 1]
    assert voxtool.voxelize(POINTS, size).voxel_size == (0.1, 1, 1)
    size[0] = np.float32(0.3)
    assert voxtool.voxelize(POINTS, size).voxel_size == (0.3, 1, 1)
    size[0] = float(size[0])  # It is equal, but has other decimals.
    assert voxtool.voxelize(POINTS, size).voxel_size == (size[0], 1, 1)


def test_a_masked_array_that_hides_nothing_is_an_array():
    assert voxtool.nonzero(np.ma.masked_equal([0, 1], 9)).coords.tolist() == [[1]]


def test_host_tensors():
    torch = pytest.importorskip("torch")
    conjugate = torch.tensor([1 + 2j], requires_grad=True).conj()
    assert voxtool.gather(conjugate, [0]).tolist() == [1 - 2j]
    assert voxtool.gather(conjugate.imag, [0]).tolist() == [-2]
    for unusable in (torch.ones(2, device="meta"), [torch.ones(2, requires_grad=True)]):
        with pytest.raises(voxtool.DataError, match="cannot be used as an array"):
            voxtool.nonzero(unusable)


@pytest.mark.parametrize(
    ("cause", "kind"),
    [
        ("CUDA_ERROR_OUT_OF_MEMORY: out of memory", voxtool.LimitError),
        ("CUDA_ERROR_LAUNCH_FAILED: unspecified launch failure", voxtool.DeviceError),
    ],
)
def test_failures_of_cuda_become_our_errors(cause, kind):
    error = type("CUDADriverError", (RuntimeError,), {"__module__": "cupy_backends.cuda.api.driver"})
    with pytest.raises(kind, match=cause), operands(POINTS):
        raise error(cause)


@pytest.mark.parametrize("name", ["float16", "float32", "complex64"])
def test_subnormals_survive_the_copy_of_a_view(backend, name):
    """On a GPU these copies are CuPy's kernels, which are compiled to flush subnormals."""
    dtype = dtype_named(name)
    values = np.full((4, 3), np.finfo(dtype).smallest_subnormal, dtype)
    view = backend.put(values).T
    assert_same_bits(backend.get(voxtool.gather(view, [0, 1, 2])), values.T)
    assert len(voxtool.nonzero(view).coords) == values.size
    merged = voxtool.coalesce([[0], [1], [2]], view, dtype="complex64")
    assert_same_bits(backend.get(merged.features), values.T.astype(np.complex64))
