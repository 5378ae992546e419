"""A dataset's arrays, as tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def as_tensor(array: Any) -> Tensor:
    """torch refuses some NumPy arrays as they are: flipped views, fields of records, and big-endian ones."""
    if isinstance(array, np.ndarray):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return torch.as_tensor(array)
