"""Scenes that are larger than memory: cropping one as it is read, and cutting one into tiles."""
