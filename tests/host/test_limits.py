"""Limits that a scheduler, a container or `ulimit` sets."""

import os
import resource
import threading

import pytest

from tests.helpers.running import start, voxtool, write
from voxtool.host import cgroups
from voxtool.host.cores import usable_cores
from voxtool.host.memory import available_host_bytes
from voxtool.host.threads import Threads

MIB = 1 << 20
JOB = "slurm/job_7"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """`machine(groups, mounts, files)` stands in for /proc/self and /sys/fs/cgroup."""

    def forget():
        cgroups.limiting_groups.cache_clear()
        usable_cores.cache_clear()

    def lay_out(groups, mounts, files):
        lines = (f"1 2 0:3 {root} {tmp_path / at} rw shared:4 - {kind}" for root, at, kind in mounts)
        for name, text in {"cgroup": groups, "mountinfo": "\n".join(lines), **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        forget()

    monkeypatch.setattr(cgroups, "PROC", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    yield lay_out
    forget()


@pytest.mark.parametrize(("root", "job"), [("/", f"fs/{JOB}"), ("/slurm", "fs/job_7"), (f"/{JOB}", "fs")])
def test_the_limits_of_a_group_above_ours_count(machine, root, job):
    files = {"memory.max": 50 * MIB, "memory.stat": f"anon {10 * MIB}\nfile 999", "cpu.max": "250000 100000"}
    files |= {"step/memory.max": "max", "step/memory.stat": "anon 1", "step/cpu.max": "max 100000"}
    files = {f"{job}/{name}": text for name, text in files.items()}
    machine(f"0::/{JOB}/step", [(root, "fs", "cgroup2 cgroup2 rw")], files)
    assert (available_host_bytes(), usable_cores()) == (40 * MIB, 3)


def test_version_1_groups_count_and_other_jobs_do_not(machine):
    files = {
        f"mem/{JOB}/memory.limit_in_bytes": 50 * MIB,
        f"mem/{JOB}/memory.stat": f"total_rss {20 * MIB}",
        "mem/slurm/job_8/memory.limit_in_bytes": MIB,
        "mem/slurm/job_8/memory.stat": "total_rss 0",
        "cpu/unit/cpu.cfs_quota_us": 400,
        "cpu/unit/cpu.cfs_period_us": 100,
        "cpu/cpu.cfs_quota_us": -1,
        "cpu/cpu.cfs_period_us": 100,
    }
    mounts = [("/", "mem", "cgroup cgroup rw,memory"), ("/", "cpu", "cgroup cgroup rw,cpu,cpuacct")]
    machine(f"5:memory:/{JOB}/step\n4:cpu,cpuacct:/unit\n3:cpuset:/\n0::/", mounts, files)
    assert (available_host_bytes(), usable_cores()) == (30 * MIB, 4)


def refuse_threads(monkeypatch, after=0):
    real, started = threading.Thread.start, []

    def start_thread(thread):
        if len(started) >= after:
            raise RuntimeError("can't start new thread")
        started.append(real(thread))

    monkeypatch.setattr(threading.Thread, "start", start_thread)


@pytest.mark.parametrize("threads", [0, 1])
def test_each_call_runs_once_however_few_threads_start(monkeypatch, threads):
    refuse_threads(monkeypatch, threads)
    calls = []
    with Threads(8) as pool:
        futures = [pool.submit(calls.append, number) for number in range(200)]
        assert isinstance(pool.submit(divmod, 1, 0).exception(), ZeroDivisionError)
    assert all(future.done() for future in futures)
    assert sorted(calls) == list(range(200))


@pytest.mark.parametrize("line", ["coalesce in.h5 -o in.h5::/new", "batch coalesce in.h5 -o out"])
def test_commands_work_without_threads(tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    write("in.h5", coords=[[4, 4, 4]])
    refuse_threads(monkeypatch)
    done = voxtool(line, "--compress gzip --device cpu -q")
    assert (done.code, done.err) == (0, "")


def test_a_librarys_thread_that_cannot_start_is_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("voxtool.cli.single.run_job", lambda *_: threading.Thread().start())
    refuse_threads(monkeypatch)
    done = voxtool("coalesce", tmp_path / "in.h5")
    assert (done.code, "ulimit -v" in done.err, "fault" in done.err) == (1, True, False)


def test_a_real_limit_that_leaves_no_room_for_a_threads_stack(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_STACK, (8 << 30, resource.getrlimit(resource.RLIMIT_STACK)[1]))
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30,) * 2)

    if resource.getrlimit(resource.RLIMIT_STACK)[1] != resource.RLIM_INFINITY:
        pytest.skip("the stack's size cannot be raised here")
    source = write(tmp_path / "in.h5", coords=[[4, 4, 4]])
    process = start(
        "coalesce", source, "-o", f"{source}::/new", "--compress gzip --device cpu -q", preexec_fn=limit
    )
    assert (process.communicate(timeout=60)[1], process.returncode) == ("", 0)
