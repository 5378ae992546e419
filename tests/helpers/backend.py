"""One test body for both backends."""

import numpy as np

from voxtool.backends.arrays import on_gpu, to_host
from voxtool.backends.device import choose_device


class Backend:
    """Moves a test's arrays to the device under test, and results back."""

    def __init__(self, name):
        self.name = name

    def put(self, array, dtype=None):
        return choose_device(self.name).put(np.asarray(array, dtype))

    def get(self, value):
        """An array or a whole result on the host, after checking that it was on this device."""
        if hasattr(value, "map_arrays"):
            return value.map_arrays(self.get)
        assert on_gpu(value) == (self.name == "cuda")
        return to_host(value)
