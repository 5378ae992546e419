"""The array type of `spconv.utils`' voxelizers, as a holder for a NumPy array."""

from types import SimpleNamespace
from typing import Self

import numpy as np

from voxtool.torch.activation import Activation

gemm = SimpleNamespace(Activation=Activation)


class Tensor:
    """An array. It stays on the host, since a GPU voxelizer makes its own copies."""

    def __init__(self, array: np.ndarray) -> None:
        self._array, self.shape, self.ndim = array, list(array.shape), array.ndim

    def numpy(self) -> np.ndarray:
        """A copy of the array."""
        return self._array.copy()

    def numpy_view(self) -> np.ndarray:
        """The array itself."""
        return self._array

    def dim(self, axis: int) -> int:
        """The length of an axis."""
        return self.shape[axis]

    def cpu(self) -> Self:
        """This tensor."""
        return self

    cuda = cpu


from_numpy = Tensor
