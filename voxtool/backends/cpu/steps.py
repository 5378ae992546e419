"""Working through rows in steps, whose temporaries stay in the cache."""

VALUES_PER_STEP = 1 << 16


def rows_per_step(row_values: int) -> int:
    """For rows of so many values."""
    return max(VALUES_PER_STEP // max(row_values, 1), 1)
