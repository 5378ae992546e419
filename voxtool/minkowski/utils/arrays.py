"""A dataset's arrays, as tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from voxtool.torch.sparse.stored import on_host


def as_tensor(array: Any) -> Tensor:
    """torch refuses some NumPy arrays as they are: flipped views, fields of records, and big-endian ones."""
    return on_host(array) if isinstance(array, np.ndarray) else torch.as_tensor(array)
