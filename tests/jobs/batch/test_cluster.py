"""Real Dask clusters, on loopback."""

import json
import os
import signal
import socket
import ssl
import subprocess
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection

import pytest

from tests.helpers.batches import (
    children,
    contents,
    report,
    started,
    wait_until,
    write_frame,
    write_frames,
)
from tests.helpers.faulty_job import FaultyJob
from tests.helpers.optional import OnFirstUse, installed
from tests.helpers.running import voxtool, write
from voxtool.backends.device import Device
from voxtool.jobs.batch.run import Batch
from voxtool.jobs.batch.task import Recipe
from voxtool.parallel.cluster import Cluster

dask, psutil = OnFirstUse("dask"), OnFirstUse("psutil")
pytestmark = installed("dask", "distributed", "psutil")


def busy_workers(pid):
    """The Dask workers under `pid` that have started processes of their own."""
    return [child for child in children(pid) if children(child)]


def test_a_local_cluster_listens_on_loopback_only_and_survives_losing_a_worker(dataset, tmp_path):
    with ExitStack() as stack:
        with dataset.holding_up(tmp_path):
            process = stack.enter_context(started(*dataset.command(tmp_path, "--workers", 2, "--json", "-q")))
            wait_until(lambda: list(tmp_path.rglob("*.h5")))
            ours = [psutil.Process(pid) for pid in (process.pid, *children(process.pid))]
            sockets = [item for one in ours for item in one.net_connections()]
            os.kill(busy_workers(process.pid)[0], signal.SIGKILL)
        out, err = process.communicate(timeout=120)
    assert {item.laddr.ip for item in sockets if item.status == "LISTEN"} == {"127.0.0.1"}
    assert (process.returncode, err) == (0, "")
    summary = json.loads(out)
    assert summary["written"] + summary["up_to_date"] == dataset.count
    dataset.check(tmp_path)


def test_a_local_cluster_serves_nobody_without_its_certificate():
    from distributed import Client

    with Cluster(1, device="cpu") as cluster:
        client = cluster._client
        ports = client.run_on_scheduler(lambda dask_scheduler: [dask_scheduler.http_server.port])
        ports += client.run(lambda dask_worker: dask_worker.http_server.port).values()
        for port in ports:
            with closing(HTTPConnection("127.0.0.1", port, timeout=10)) as web:
                for page in ("/health", "/info/main/logs.html", "/metrics"):
                    web.request("GET", page)
                    response = web.getresponse()
                    assert (response.status, response.read()[:6]) == (404, b"<html>")

        ((address, worker),) = client.scheduler_info()["workers"].items()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        for each in (client.scheduler.address, address, worker["nanny"]):
            assert each.startswith("tls://127.0.0.1:")
            plain = socket.create_connection(("127.0.0.1", int(each.rpartition(":")[2])), 10)
            with plain, suppress(ssl.SSLError, ConnectionError), context.wrap_socket(plain) as secure:
                assert secure.recv(1) == b""  # Dask greets a peer that it accepts.
        with pytest.raises(OSError, match=r"closed|Timed out"):
            Client(client.scheduler.address.replace("tls", "tcp"), timeout=0.3, set_as_default=False)
        assert os.stat(os.path.dirname(os.path.dirname(worker["local_directory"]))).st_mode & 0o077 == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_a_local_cluster_quietly(dataset, tmp_path, number):
    with dataset.holding_up(tmp_path), started(*dataset.command(tmp_path, "--workers", 1, "-q")) as process:
        wait_until(lambda: list(tmp_path.rglob("*.h5")))
        os.killpg(process.pid, number)
        assert "".join(process.communicate(timeout=60)).strip() == "Interrupted."
    assert process.returncode == 128 + number
    assert contents(tmp_path).items() < dataset.expected.items()


@pytest.mark.parametrize(
    ("device", "visible", "expected"),
    [("auto", None, "0 1 0"), ("cuda", "5,GPU-a1", "5 GPU-a1 5"), ("cuda:1", "5,7", "7 7 7")],
)
def test_local_workers_take_the_visible_gpus_in_turn(monkeypatch, device, visible, expected):
    monkeypatch.setattr("voxtool.parallel.cluster.choose_device", lambda name: Device(int(name[5:] or 0)))
    monkeypatch.setattr("voxtool.parallel.cluster.gpu_count", lambda: 2)
    monkeypatch.setattr("distributed.SpecCluster", lambda workers, *_, **__: workers)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    workers = Cluster(3, device=device)._local_cluster(3, "unused").values()
    assert [worker["options"]["env"]["CUDA_VISIBLE_DEVICES"] for worker in workers] == expected.split()


@pytest.mark.gpu
def test_a_local_cluster_on_the_gpu_writes_the_same_bytes(dataset, tmp_path):
    done = voxtool(*dataset.command(tmp_path, "--device", "cuda", "--workers", 2, "--json")[1:])
    assert (done.code, set(done.json["devices"])) == (0, {"cuda:0"}), done.err
    dataset.check(tmp_path)


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    """The address of a cluster started with `dask scheduler` and `dask worker`."""
    file = tmp_path_factory.mktemp("dask") / "scheduler.json"
    flags = [
        "--scheduler-file",
        file,
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
    ]
    with ExitStack() as stack:
        quiet = {"stderr": subprocess.DEVNULL}
        stack.enter_context(started("dask", "scheduler", *flags, "--port", 0, **quiet))
        stack.enter_context(started("dask", "worker", *flags, "--nthreads", 2, **quiet))
        wait_until(lambda: file.exists() and file.read_text().rstrip().endswith("}"))
        yield json.loads(file.read_text())["address"]


def test_a_running_cluster_is_joined_and_a_bad_file_fails_alone(scheduler, dataset, tmp_path):
    bad = dataset.folder / "missing.h5"
    done = voxtool(*dataset.command(tmp_path, bad, "--scheduler", scheduler, "--json")[1:])
    assert (done.code, done.json["written"], done.json["failed"]) == (1, dataset.count, 1)
    assert str(bad) in done.err
    assert contents(tmp_path) == dataset.expected


def test_the_loss_of_the_only_worker_is_waited_out(scheduler, tmp_path):
    frames = write_frames(tmp_path / "in", 4)
    write_frame(frames[0].with_name("kill-parent-once.h5"), 0)
    batch = Batch(Recipe(FaultyJob(kernel=(3,)), tmp_path / "out"), [str(tmp_path / "in")])
    with Cluster(scheduler=scheduler, device="cpu") as cluster:
        batch.run(cluster)
    assert [line["status"] for line in report(tmp_path / "out")] == ["done"] * 5
    assert frames[0].with_name(".kill-parent-once.h5.seen").exists()


def test_stats_on_a_cluster_equal_those_without(scheduler, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_frames(tmp_path / "in", 9)
    write("extra.h5", colour=[0.5] * 200)
    command = ["stats in --preset second-kitti --features extra.h5::/colour --device cpu --json"]
    alone, spread = voxtool(*command).json, voxtool(*command, "--scheduler", scheduler).json
    assert spread["layers"] == alone["layers"]
    assert spread["files"] == 9


def test_an_unreachable_scheduler_gives_a_short_error(dataset, tmp_path):
    with socket.socket() as closed, dask.config.set({"distributed.comm.timeouts.connect": "200ms"}):
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        done = voxtool(*dataset.command(tmp_path, "--scheduler", address, "-q")[1:])
    assert done.code == 1
    assert address in done.err
    assert len(done.err.splitlines()) == 2
