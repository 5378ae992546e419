"""`spconv.cppconstants`."""

import torch

CPU_ONLY_BUILD = torch.version.cuda is None
HAS_BOOST = False
