"""`voxtool batch` from bucket to bucket, with 50 ms added to each request, beside the same on a disk."""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.harness import Table, against
from tests.helpers.object_store import Proxy, client_settings, s3_client, seaweed
from tests.helpers.scenes import lidar_points

DELAY = 0.05
JOB = ["network", "--preset", "centerpoint-waymo", "--compress", "zstd"]


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _batch(top: str, device: str, count: int) -> tuple[float, float]:
    """The whole command's seconds, on the clock and of the CPU."""
    command = [sys.executable, "-m", "voxtool", "batch", *JOB, f"{top}/scans", "-o", f"{top}/out"]
    start, cpu = time.perf_counter(), _cpu_seconds()
    done = subprocess.run([*command, "--device", device, "--json"], capture_output=True, text=True)
    if done.returncode or json.loads(done.stdout)["written"] != count:
        raise SystemExit(f"The batch failed: {done.stderr}")
    return time.perf_counter() - start, _cpu_seconds() - cpu


def run(args: argparse.Namespace) -> Iterator[Table]:
    if not shutil.which("weed"):
        raise SystemExit("This suite needs SeaweedFS's `weed` on PATH.")
    count = 8 if args.quick else 150 * len(os.sched_getaffinity(0))
    with (
        tempfile.TemporaryDirectory() as top,
        seaweed(Path(top)) as port,
        closing(Proxy(port, DELAY)) as proxy,
        mock.patch.dict(os.environ, client_settings(proxy.port), clear=True),
    ):
        (client := s3_client(port)).mkdir("lidar")
        os.mkdir(f"{top}/scans")
        scans = [np.pad(lidar_points(seed), [(0, 0), (0, 1)]).astype(np.float32) for seed in range(4)]
        for number in range(count):
            scans[number % 4][number:].tofile(file := f"{top}/scans/{number:06}.bin")
            client.put_file(file, f"lidar/scans/{number:06}.bin")
        local, remote = (_batch(place, args.device.name, count) for place in (top, "s3://lidar"))
        outputs = list(Path(top, "out").glob("*.h5"))
        is_same = all(client.cat_file(f"lidar/out/{file.name}") == file.read_bytes() for file in outputs)
    rows = [
        {"place": place, "scans/s": count / seconds, "CPU ms a scan": 1e3 * cpu / count}
        for place, (seconds, cpu) in (("disk", local), (f"S3, {1e3 * DELAY:.0f} ms a request", remote))
    ]
    rows[1] |= {"requests a scan": len(proxy.requests) / count, "same bytes": is_same}
    rows[1] |= against(local[0] / remote[0], None if args.quick else 0.7)
    yield Table(f"batch {' '.join(JOB)}, {count:,} scans", rows)
