"""spconv's `indices`: a tensor that a model may edit, in front of cells that never change."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from voxtool.core.errors import DataError
from voxtool.torch.engines import engine_for
from voxtool.torch.sparse import operators
from voxtool.torch.sparse.cells import Cells
from voxtool.torch.sparse.functions import is_traced


class _Loan:
    """Whether the model has asked for a tensor, which it may then edit without torch counting."""

    given = False


class Indices:
    """A model's `tensor`, and any `cells` that it held when a layer last looked.

    A strided layer's output has only `cells`. Most models never ask for the tensor, so it is made on demand.
    """

    def __init__(self, tensor: Tensor | None, cells: Cells | None = None, loan: _Loan | None = None) -> None:
        self.tensor, self.cells, self._loan = tensor, cells, _Loan() if loan is None else loan
        self._version = 0 if tensor is None or cells is None else _version(tensor)

    def holding(self, cells: Cells) -> "Indices":
        """New indices with the same tensor, which is known to hold `cells` now."""
        tensor = self.tensor
        if tensor is None or (not torch.compiler.is_dynamo_compiling() and tensor.is_inference()):
            return Indices(None, cells)  # A tensor from inference mode does not count its changes.
        if self.cells is not None:
            return Indices(tensor, cells, None if is_traced() else self._loan)
        if self._loan.given:
            self._loan = _Loan()
        return Indices(tensor, cells, self._loan)

    def rows(self) -> Tensor:
        """The rows as they are now, for voxtool to read and never to hand out."""
        if self.tensor is not None:
            return self.tensor
        assert self.cells is not None
        return self.cells.coords if is_traced() else self.cells.readable()

    def own_tensor(self) -> Tensor:
        """The model's tensor."""
        if self.tensor is None:
            if is_traced():
                self.tensor = self.rows().clone()
            else:
                with torch.inference_mode(False):  # So that it counts its changes.
                    self.tensor = self.rows().clone()
            self._version = _version(self.tensor)
        return self.tensor

    def lend(self) -> Tensor:
        """The model's tensor, for a model that has asked for it."""
        self._loan.given = True
        return self.own_tensor()

    def is_unedited(self) -> bool:
        """Whether the tensor is known to hold `cells` still.

        torch does not count a change through NumPy or `.data`, so the rows themselves are compared. On a GPU
        that is a wait, which is spent only once the model has asked for the tensor.
        """
        tensor, cells = self.tensor, self.cells
        if tensor is None or cells is None:
            return cells is not None
        if is_traced():
            return not self._loan.given and _version(tensor) == self._version
        untouched = tensor.is_inference() or tensor._version == self._version
        if tensor.is_cuda and untouched and (not self._loan.given or engine_for(tensor).is_capturing()):
            return True
        return torch.equal(tensor.to(cells.coords.device), cells.readable())

    def unedited(self) -> "Indices":
        """These indices, without any edit to the tensor."""
        return self if self.is_unedited() else Indices(None, self.cells)

    def __getstate__(self) -> dict[str, Any]:
        """A copy's tensor starts a new count of its changes."""
        return vars(self) | ({"tensor": None} if self.is_unedited() else {"_version": -1})


def _version(tensor: Tensor) -> int:
    if torch.compiler.is_dynamo_compiling():
        return operators.version(tensor).shape[0]
    return 0 if tensor.is_inference() else tensor._version


def check_indices(indices: Tensor, shape: Sequence[int]) -> None:
    """Refuse a tensor that cannot be the `indices` of this `spatial_shape`."""
    if indices.dim() != 2 or indices.shape[1] != len(shape) + 1:
        raise DataError(
            f"indices has the shape {list(indices.shape)}, but spatial_shape has {len(shape)} axes.",
            f"Give [N, {len(shape) + 1}]: one row per voxel, with the batch number first.",
        )
    if indices.dtype != torch.int32:
        raise DataError(f"indices is {indices.dtype}, not torch.int32.", "Pass indices.int().")
