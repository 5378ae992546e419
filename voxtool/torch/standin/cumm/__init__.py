"""The little of cumm that spconv's users call."""
