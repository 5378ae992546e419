"""A regular package, so that worker processes find these tests before any installed `tests`."""
