"""Inputs on a plain web server."""

import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

import voxtool
from tests.helpers.running import succeed
from voxtool.remote import client

aiohttp = pytest.importorskip("aiohttp")
SCAN = "scans/a/0.npy"


class Handler(BaseHTTPRequestHandler):
    """It gives no version of a file, and sends it in four parts, each after the server's `pause`."""

    def do_HEAD(self):
        self.send_response(200)
        self.send_header("Content-Length", str(Path(self.path[1:]).stat().st_size))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        for part in np.array_split(np.fromfile(self.path[1:], np.uint8), 4):
            time.sleep(self.server.pause)
            self.wfile.write(part.tobytes())

    def log_message(self, *_):
        pass


@pytest.fixture
def web():
    pytest.importorskip("fsspec.implementations.http").HTTPFileSystem.clear_instance_cache()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.pause, server.url = 0, f"http://127.0.0.1:{server.server_port}"
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_file_with_no_version_is_tiled_and_looked_at_again_in_each_run(web):
    line = f"batch voxelize {web.url}/{SCAN} -o out --voxel-size 1 --tile 16 --device cpu"
    assert [succeed(line)["written"] for _ in range(2)] == [8, 0]
    np.save(SCAN, np.load("scans/a/1.npy"))
    assert succeed(line)["written"] == 8


def test_frames_of_a_result_with_no_version(web):
    parts = [voxtool.voxelize(np.load(f"scans/a/{n}.npy"), 1, range=[0, 0, 0, 20, 20, 20]) for n in (0, 1)]
    voxtool.save(voxtool.collate(parts), "both.h5")
    assert np.array_equal(voxtool.frames(f"{web.url}/both.h5")[1].coords, parts[1].coords)


def test_a_download_may_take_as_long_as_bytes_keep_coming(web, monkeypatch):
    monkeypatch.setattr(aiohttp.client, "DEFAULT_TIMEOUT", aiohttp.ClientTimeout(total=0.2))
    web.pause = 0.1
    assert np.array_equal(voxtool.read(f"{web.url}/{SCAN}").points, np.load(SCAN))
    monkeypatch.setattr(client, "_SILENT_SECONDS", 0.1)
    web.pause = 2
    with pytest.raises(voxtool.StorageError):
        voxtool.read(f"{web.url}/{SCAN}")
