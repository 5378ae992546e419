"""`spconv.debug_utils`."""

import pickle
import sys
from pathlib import Path

from . import constants


def spconv_save_debug_data(data: object) -> None:
    """Pickle `data` to `$SPCONV_DEBUG_SAVE_PATH`. Callers are handling an error, so this raises none."""
    if not (path := constants.SPCONV_DEBUG_SAVE_PATH):
        print("Set SPCONV_DEBUG_SAVE_PATH to a file's name to keep the debugging data.", file=sys.stderr)
        return
    try:
        Path(path).write_bytes(pickle.dumps(data))
    except Exception as error:
        print(f"Cannot save the debugging data to {path}: {error}", file=sys.stderr)
    else:
        print(f"The debugging data is in {path}.", file=sys.stderr)
