"""Running one job over many files.

`inputs` finds the files and `run` decides which need work. A `pipeline` does that work on one machine, in
`worker` processes that share its GPU, and a `cluster` runs a pipeline on each Dask worker. The `report`
records what became of every file.
"""
