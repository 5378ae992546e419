"""Compiling and launching CUDA kernels. Each folder here is a primitive that operations share."""

import os
import sys

from voxtool.backends.cuda.nvrtc_library import load_own_nvrtc
from voxtool.core.extras import require
from voxtool.host.cache import cache_folder

# `import cupy` fails if it cannot make its cache folder, as under an arbitrary user in a container.
if "cupy" not in sys.modules and not os.access(os.path.expanduser("~"), os.W_OK):
    os.environ.setdefault("CUPY_CACHE_DIR", str(cache_folder() / "cupy"))

load_own_nvrtc()
require("cupy", "cuda13", "Work on a GPU (with a CUDA 12 driver, use the extra 'cuda12' instead)")
