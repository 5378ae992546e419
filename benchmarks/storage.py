"""`voxtool batch` from bucket to bucket, with 50 ms added to each request, beside the same on a disk.

A real bucket takes nothing from the batch's cores, so the server first gets half of the cores to itself.
Then it shares them all with the batch.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import psutil

from benchmarks.harness import Table, against
from tests.helpers.object_store import Proxy, client_settings, s3_client, seaweed
from tests.helpers.scenes import lidar_points

DELAY = 0.05
JOB = ["network", "--preset", "centerpoint-waymo", "--compress", "zstd"]


def _cpu_seconds() -> np.ndarray:
    """Of the commands that have ended, and of the storage: the server, and the proxy in this process."""
    usage, servers = resource.getrusage(resource.RUSAGE_CHILDREN), psutil.Process().children()
    storage = time.process_time() + sum(sum(server.cpu_times()[:2]) for server in servers)
    return np.array([usage.ru_utime + usage.ru_stime, storage])


def _batch(scans: str, out: str, device: str, count: int, cores: Sequence[int]) -> dict[str, float]:
    """The whole command's speed, its CPU time, and that of the storage meanwhile."""
    pinned = ["taskset", "--cpu-list", ",".join(map(str, cores))]
    command = [*pinned, sys.executable, "-m", "voxtool", "batch", *JOB, scans, "-o", out]
    start, cpu = time.perf_counter(), _cpu_seconds()
    done = subprocess.run([*command, "--device", device, "--json"], capture_output=True, text=True)
    if done.returncode or json.loads(done.stdout)["written"] != count:
        raise SystemExit(f"The batch failed: {done.stderr}")
    seconds, (ours, storage) = time.perf_counter() - start, (1e3 * (_cpu_seconds() - cpu) / count).tolist()
    return {"scans/s": count / seconds, "CPU ms a scan": ours, "the storage's": storage}


def _rows(args: argparse.Namespace, count: int, cores: Sequence[int]) -> list[dict[str, Any]]:
    """The batch runs on `cores`, and the storage on those of this process."""
    batch = partial(_batch, device=args.device.name, count=count, cores=cores)
    with (
        tempfile.TemporaryDirectory() as top,
        seaweed(Path(top)) as port,
        closing(Proxy(port)) as proxy,
        mock.patch.dict(os.environ, client_settings(proxy.port), clear=True),
    ):
        (client := s3_client(port)).mkdir("lidar")
        os.mkdir(f"{top}/scans")
        scans = [np.pad(lidar_points(seed), [(0, 0), (0, 1)]).astype(np.float32) for seed in range(4)]
        for number in range(count):
            scans[number % 4][number:].tofile(file := f"{top}/scans/{number:06}.bin")
            client.put_file(file, f"lidar/scans/{number:06}.bin")
        rows = [local := {"place": "disk", **batch(f"{top}/scans", f"{top}/out")}]
        # Without a delay, what is left is the cost of the client, the proxy and the server on these cores.
        for delay in (0, DELAY):
            proxy.delay = delay
            proxy.requests.clear()
            out = f"s3://lidar/out-{delay}"
            row = {"place": f"S3, {1e3 * delay:.0f} ms a request"}
            row |= batch("s3://lidar/scans", out)
            row["disk's CPU time over ours"] = local["CPU ms a scan"] / row["CPU ms a scan"]
            row["requests a scan"] = len(proxy.requests) / count
            files = Path(top, "out").glob("*.h5")
            row["same bytes"] = all(
                client.cat_file(f"{out}/{each.name}") == each.read_bytes() for each in files
            )
            target = 0.7 if delay and not args.quick else None
            rows.append(row | against(row["scans/s"] / local["scans/s"], target))
    return rows


def run(args: argparse.Namespace) -> Iterator[Table]:
    if not shutil.which("weed"):
        raise SystemExit("This suite needs SeaweedFS's `weed` on PATH.")
    cores = sorted(os.sched_getaffinity(0))
    count, half = 8 if args.quick else 150 * len(cores), len(cores) // 2
    layouts = [("apart from", cores[:half], cores[half:])] * bool(half) + [("shared with", cores, cores)]
    for name, ours, theirs in layouts:
        os.sched_setaffinity(0, theirs)  # The server and the proxy's threads inherit this.
        title = f"batch {' '.join(JOB)}, {count:,} scans, on cores {name} the storage's"
        yield Table(title, _rows(args, count, ours))
