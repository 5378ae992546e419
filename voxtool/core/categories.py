"""Which columns hold classes, instance numbers or flags, whose mean or sum would mean nothing."""

import re

import numpy as np

StoredColumns = tuple[tuple[str, np.dtype], ...]
"""Each column's name, and the type that its file stores it in."""

_CATEGORIES = (
    "label|labels|class|classes|classification|cls|category|categories|semantic|semantics|sem|segment|segments"
    "|segmentation|seg|instance|instances|inst|panoptic|cluster|id|ids|flag|flags|mask|valid|ring|tag"
    "|ins|pred|preds|prediction|predictions|gt"
)
_OF_SENSORS = (
    "return_number|number_of_returns|num_returns|edge_of_flight_line|synthetic|key_point|withheld|overlap"
    "|user_data|scanner_channel|laser_number|return_num|scan_direction|obj_idx|object_idx|object_index"
)
"""LAS's fields, and those of other LiDAR formats, that `_CATEGORIES` does not cover."""
_NAME = re.compile(rf"(.*_)?({_CATEGORIES}|{_OF_SENSORS})(_?(id|idx|index|number|no|code))?_?\d*|(is|has)_.+")
_WORD_BREAK = re.compile(r"[^A-Za-z0-9]+|(?<=[a-z])(?=[A-Z])")


def is_categorical(name: str, stored: np.dtype, values: np.ndarray) -> bool:
    """Whether a column was stored as bools, or is named like a category and holds whole numbers."""
    if stored.kind == "b":
        return True
    if stored.kind == "c" or not _NAME.fullmatch(_WORD_BREAK.sub("_", name).strip("_").lower()):
        return False
    return stored.kind in "iu" or not (values > np.floor(values)).any()
