"""spconv's constants that projects read or set. Most choose among its kernels, and have no effect here."""

import os

ALL_WEIGHT_IS_KRSC = True
FILTER_HWIO = False
SPCONV_DEBUG_SAVE_PATH = os.environ.get("SPCONV_DEBUG_SAVE_PATH", "")
SPCONV_DO_SORT = True
SPCONV_FX_TRACE_MODE = os.environ.get("SPCONV_FX_TRACE_MODE") == "1"
SPCONV_USE_DIRECT_TABLE = True
