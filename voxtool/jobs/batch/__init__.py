"""One job over many files: find the `inputs`, `run` a `task` for each that needs one, and keep a `report`."""
