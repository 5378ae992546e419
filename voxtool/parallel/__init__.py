"""Doing one piece of `Work` on many items: `InProcess`, in worker `Processes`, or on a Dask `Cluster`."""

from voxtool.parallel.cluster import Cluster, cluster_for
from voxtool.parallel.executor import Executor, InProcess, Work
from voxtool.parallel.processes import Processes

__all__ = ["Cluster", "Executor", "InProcess", "Processes", "Work", "cluster_for"]
