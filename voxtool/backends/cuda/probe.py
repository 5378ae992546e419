"""Whether a GPU can run our kernels."""

from cupy.cuda import driver, nvrtc, runtime as cudart

from voxtool.backends.cuda.runtime import architecture
from voxtool.core.errors import DeviceError, or_use_cpu

OLDEST_ARCHITECTURE = 75


def cupy_cuda_version() -> tuple[int, int]:
    """The CUDA that CuPy was built for."""
    version = driver.get_build_version()
    return version // 1000, version % 1000 // 10


def nvrtc_version() -> tuple[int, int]:
    """The version of the compiler that CuPy has loaded."""
    return nvrtc.getVersion()


def device_count() -> int:
    """How many GPUs this process sees."""
    try:
        return cudart.getDeviceCount()
    except cudart.CUDARuntimeError as error:
        if "cudaErrorNoDevice" in str(error):
            return 0
        raise


def probe(index: int) -> str:
    """The model name of GPU `index`, after checking that it exists and is new enough."""
    count = device_count()
    if index >= count:
        cause = f"There is no cuda:{index} among the {count} visible GPUs." if count else "No GPU is visible."
        raise DeviceError(cause, or_use_cpu("Check CUDA_VISIBLE_DEVICES and nvidia-smi"))
    model = cudart.getDeviceProperties(index)["name"].decode()
    if architecture(index) < OLDEST_ARCHITECTURE:
        raise DeviceError(
            f"{model} is sm_{architecture(index)}, older than sm_{OLDEST_ARCHITECTURE}.",
            or_use_cpu("Use a newer GPU"),
        )
    return model
