import pytest


@pytest.fixture
def gpu(request, monkeypatch):
    """The device of the CUDA engine. The emulator's memory is the host's, so there CPU tensors stand in."""
    torch = pytest.importorskip("torch")
    if not request.config.getoption("--emulate-gpu"):
        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA build of torch")
        return "cuda"
    from voxtool.torch.engines.cuda import CudaEngine

    monkeypatch.setattr("voxtool.torch.engines._CPU", CudaEngine(torch.device("cpu"), 0))
    return "cpu"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    pytest.importorskip("torch")
    return "cpu" if request.param == "cpu" else request.getfixturevalue("gpu")


@pytest.fixture(autouse=True)
def _one_thread():
    """With more, spconv's CPU code gives wrong rows, and these small tensors take longer."""
    torch = pytest.importorskip("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def spconv():
    return pytest.importorskip("spconv.pytorch")
