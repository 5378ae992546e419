"""`spconv.pytorch.constants`."""

import re

import torch

PYTORCH_VERSION = [int(number) for number in re.findall(r"\d+", torch.__version__)[:3]]
TORCH_HAS_AMP = True
is_amp_enabled = torch.is_autocast_enabled
