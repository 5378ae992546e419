"""`spconv.tools`."""

from contextlib import AbstractContextManager, nullcontext

from voxtool.core.errors import OptionError


class CUDAKernelTimer:
    """A timer that is switched off, as spconv's functions take and its pickled tensors hold."""

    def __init__(self, enable: bool = True) -> None:
        if enable:
            raise OptionError("spconv's kernel timer is not supported.", "Use torch.profiler.")
        self.enable = False

    def record(self, name: str, stream: int = 0) -> AbstractContextManager[None]:
        """A block that is not timed."""
        return nullcontext()

    namespace = record

    def get_all_pair_time(self) -> dict[str, float]:
        """No times."""
        return {}
