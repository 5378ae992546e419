"""Whether this installation can use a GPU, and which extras it has."""

import platform
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np

from voxtool.backends.arrays import to_host
from voxtool.backends.device import Device, choose_device, cuda_hint
from voxtool.backends.toolchain import Toolchain, dotted
from voxtool.core.errors import DeviceError, OptionError
from voxtool.core.failures import as_voxtool_error
from voxtool.core.version import __version__
from voxtool.host.cache import cache_folder
from voxtool.ops.rulebook import rulebook

_EXTRAS = {
    "compress": (("zstandard", "hdf5plugin"), "--compress zstd, and inputs with plugin filters"),
    "formats": (("laspy", "lazrs", "pyarrow"), "LAS, LAZ, Feather and Parquet input"),
    "cloud": (("fsspec", "s3fs"), "inputs and outputs at URLs"),
    "ros": (("rosbags",), "ROS bags and MCAP"),
    "cluster": (("distributed", "cryptography"), "--workers and --scheduler"),
    "plot": (("matplotlib",), "voxtool plot"),
    "bfloat16": (("ml_dtypes",), "bfloat16 features"),
    "torch": (("torch",), "voxtool.torch"),
}


@dataclass(frozen=True)
class Extra:
    """An optional group of dependencies."""

    name: str
    installed: bool
    purpose: str


@dataclass(frozen=True)
class Diagnosis:
    """What `doctor` found. `dataclasses.asdict` of it is ready for JSON."""

    versions: dict[str, str]
    driver: str | None
    """The newest CUDA version that the NVIDIA driver supports."""
    gpu_usable: bool
    gpu: str | None
    problem: str | None
    """Why the GPU is unusable, then what to do about it."""
    mismatches: list[str]
    """What does not fit among the driver, CuPy, NVRTC and torch, each with its remedy."""
    cache: str
    """Where compiled kernels are kept."""
    extras: list[Extra]


def diagnose(device_name: str = "auto") -> Diagnosis:
    """Build a small rulebook on the named GPU, or the first, and look for each extra."""
    gpu = problem = None
    try:
        device = choose_device("cuda" if device_name in ("auto", "cpu") else device_name)
        _try_rulebook(device)
        gpu = f"{device.name}, {device.model}"
    except OptionError:
        raise
    except Exception as error:
        problem = (failure := as_voxtool_error(error)).command_message
        if not find_spec("cupy") and failure.remedy != cuda_hint():
            problem += f"\n{cuda_hint()}"
    tools = Toolchain.installed()
    extras = [Extra(name, all(map(find_spec, modules)), use) for name, (modules, use) in _EXTRAS.items()]
    return Diagnosis(
        _versions(tools),
        tools.driver and dotted(tools.driver),
        bool(gpu),
        gpu,
        problem,
        tools.mismatches(),
        str(cache_folder()),
        extras,
    )


def _try_rulebook(device: Device) -> None:
    coords = np.argwhere(np.arange(125).reshape(1, 5, 5, 5) % 3).astype(np.int32)
    with device.current():
        pairs = to_host(rulebook(device.put(coords), kernel=3, subm=True).rulebook)
    if not np.array_equal(pairs, to_host(rulebook(coords, kernel=3, subm=True).rulebook)):
        raise DeviceError(f"{device.model} gave a wrong rulebook.", "Use --device cpu, and check the card.")


def _versions(tools: Toolchain) -> dict[str, str]:
    from importlib.metadata import PackageNotFoundError, version

    found = {"voxtool": __version__, "python": platform.python_version()}
    for package in ("numpy", "h5py", "cupy", "cupy-cuda12x", "cupy-cuda13x", "torch"):
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found | ({"nvrtc": dotted(tools.nvrtc)} if tools.nvrtc else {})
