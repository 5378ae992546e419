"""The home of cumm's compiled classes, which a model that spconv pickled names."""
