"""The CUDA versions of the driver, CuPy, NVRTC and torch, and which of them do not go together."""

import runpy
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import packages_distributions
from importlib.util import find_spec
from pathlib import Path

from voxtool.backends.device import cuda_hint, nvrtc_too_new
from voxtool.backends.driver import driver_version
from voxtool.core.extras import install_hint

Version = tuple[int, int]
OLDEST_TORCH = (2, 11)


@dataclass(frozen=True)
class Toolchain:
    """What is installed. A version is None for what is missing, or cannot be loaded."""

    driver: Version | None = None
    """The newest CUDA that the driver supports."""
    cupy_packages: tuple[str, ...] = ()
    cupy: Version | None = None
    """The CUDA that CuPy was built for."""
    nvrtc: Version | None = None
    torch: Version | None = None
    """torch's own version."""
    torch_cuda: Version | None = None
    """The CUDA that torch was built for."""

    @classmethod
    def installed(cls) -> "Toolchain":
        """This machine's. Finding it needs no GPU."""
        cupy = nvrtc = None
        with suppress(Exception):  # Trying the GPU will say why CuPy or NVRTC does not load.
            from voxtool.backends.cuda import probe

            cupy = probe.cupy_cuda_version()
            nvrtc = probe.nvrtc_version()
        packages = tuple(sorted(set(packages_distributions().get("cupy", ()))))
        return cls(driver_version(), packages, cupy, nvrtc, *_torch_versions())

    def mismatches(self) -> list[str]:
        """Each thing that does not fit, with its remedy."""
        found = []
        if len(self.cupy_packages) > 1:
            names = " and ".join(self.cupy_packages)
            found.append(f"{names} overwrite each other's files. Uninstall them all. {cuda_hint()}")
        if self.driver and self.cupy and self.cupy[0] > self.driver[0]:
            found.append(f"{self._too_new('CuPy', self.cupy)} Uninstall it. {cuda_hint()}")
        elif self.driver and self.nvrtc and (error := nvrtc_too_new(self.nvrtc, self.driver)):
            found.append(f"{error.cause} {error.remedy}")
        elif self.cupy and self.nvrtc and self.cupy[0] != self.nvrtc[0]:
            found.append(
                f"CuPy is built for CUDA {self.cupy[0]}, but NVRTC is {dotted(self.nvrtc)}. {cuda_hint()}"
            )
        return found + self._of_torch()

    def _of_torch(self) -> list[str]:
        if not self.torch:
            return []
        found = []
        if self.torch < OLDEST_TORCH:
            found.append(
                f"torch is {dotted(self.torch)}, but voxtool.torch needs {dotted(OLDEST_TORCH)}. Upgrade it."
            )
        if self.driver and not self.torch_cuda:
            found.append(
                f"torch is built for the CPU alone. For the GPU, install its build for CUDA {self.driver[0]}."
            )
        elif self.driver and self.torch_cuda and self.torch_cuda[0] > self.driver[0]:
            found.append(
                f"{self._too_new('torch', self.torch_cuda)} Install its build for CUDA {self.driver[0]}."
            )
        elif self.cupy and self.torch_cuda and self.cupy[0] < self.torch_cuda[0]:
            found.append(
                f"torch is built for CUDA {self.torch_cuda[0]} and brings its NVRTC, but CuPy is for CUDA "
                f"{self.cupy[0]}. Uninstall CuPy. {install_hint(f'cuda{self.torch_cuda[0]}')}"
            )
        return found

    def _too_new(self, package: str, cuda: Version) -> str:
        assert self.driver
        return (
            f"{package} is built for CUDA {cuda[0]}, but the driver supports only CUDA {dotted(self.driver)}."
        )


def dotted(version: Version) -> str:
    """Such as `12.4`."""
    return f"{version[0]}.{version[1]}"


def _torch_versions() -> tuple[Version | None, Version | None]:
    """From torch's `version.py` alone, since importing torch takes seconds and loads its own NVRTC."""
    if not (spec := find_spec("torch")) or not spec.origin:
        return None, None
    facts = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    return _parsed(facts["__version__"]), _parsed(facts["cuda"]) if facts.get("cuda") else None


def _parsed(text: str) -> Version:
    major, minor, *_ = text.split(".")
    return int(major), int(minor)
