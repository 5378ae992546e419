"""A real S3 server on loopback, and a proxy in front of it that can be slow, or die."""

import json
import os
import re
import shutil
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

KEY, SECRET = "dummy-key", "dummy/Secret+0123"
_PORTS = [f"-{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


def client_settings(port):
    """The environment in which an S3 client knows nothing but this port and the dummy keys."""
    return {name: value for name, value in os.environ.items() if not _is_client_setting(name)} | {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",
        "FSSPEC_CONFIG_DIR": os.devnull,
    }


def _is_client_setting(name):
    return name.upper().startswith(("AWS_", "FSSPEC_")) or name.upper().endswith("_PROXY")


def s3_client(port, **options):
    """A client of the test's own. It is called with `client_settings` in force."""
    import s3fs

    assert os.environ["AWS_EC2_METADATA_DISABLED"] == "true"
    place = f"http://127.0.0.1:{port}"
    return s3fs.S3FileSystem(
        key=KEY,
        secret=SECRET,
        endpoint_url=place,
        use_listings_cache=False,
        skip_instance_cache=True,
        **options,
    )


def _free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def seaweed(folder):
    """SeaweedFS with its data in `folder`. Gives the S3 port, once that is open."""
    identity = {
        "name": "test",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = dict(zip(_PORTS, _free_ports(len(_PORTS)), strict=True))
    command = [
        shutil.which("weed"),
        *["server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"],
        *["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-s3.iam=false", "-volume.max=1000"],
        *["-master.volumeSizeLimitMB=20000", "-volume.minFreeSpace=0"],
        *["-master.raftHashicorp", "-master.electionTimeout=100ms", "-master.heartbeatInterval=50ms"],
        *["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"],
        *(f"{flag}={port}" for flag, port in ports.items()),
    ]
    # In its first seconds, the server would wait between making one volume and the next.
    settings = {"HOME": str(folder), "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
    with open(log := folder / "log", "wb") as output:
        server = subprocess.Popen(command, cwd=folder, env=settings, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 120
        while not _is_open(ports["-s3.port"]):
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        yield ports["-s3.port"]
    finally:
        server.kill()
        server.wait()
        for port in ports.values():  # It puts these in a place that cannot be chosen.
            for leftover in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                leftover.unlink()


def _is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Proxy:
    """Passes connections on to a port of this machine, and holds each request back for `delay` seconds."""

    def __init__(self, target, delay=0.0):
        self.target, self.delay, self.requests = target, delay, []
        self.before = lambda request: None
        """Called with each request, such as `PUT /bucket/key`, before the server sees it."""
        self.dies_in = None
        """A pattern. Part of the way through a request that matches, or its answer, the proxy dies."""
        self._open, self.port = [], 0
        self.start()

    def start(self):
        self._listener = socket.create_server(("127.0.0.1", self.port))
        self.port, self.dies_in = self._listener.getsockname()[1], None
        threading.Thread(target=self._accept, args=[self._listener], daemon=True).start()

    def close(self):
        """Cut every connection, and refuse new ones."""
        self._cut(self._listener, *self._open)

    @staticmethod
    def _cut(*ends):
        for end in ends:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()

    def _accept(self, listener):
        with suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection(("127.0.0.1", self.target))
                self._open += ends
                state = {"bytes left": float("inf")}
                for source, sink in (ends, ends[::-1]):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pass_on, args=[source, sink, state], daemon=True).start()

    def _pass_on(self, source, sink, state):
        with suppress(OSError):
            while data := source.recv(1 << 20):
                if found := re.match(rb"([A-Z]+ /\S*) HTTP/1\.1\r\n", data):
                    self.requests.append(request := found[1].decode())
                    self.before(request)
                    time.sleep(self.delay)
                    if self.dies_in and re.search(self.dies_in, request):
                        state["bytes left"] = 4096
                if len(data) > state["bytes left"]:
                    sink.sendall(data[: state["bytes left"]])
                    self.close()
                    break
                state["bytes left"] -= len(data)
                sink.sendall(data)
        self._cut(source, sink)
