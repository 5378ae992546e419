import os
import shutil
import tempfile
import uuid
from contextlib import closing
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from tests.helpers.object_store import Proxy, client_settings, s3_client, seaweed
from voxtool.core.urls import CREDENTIALS


@pytest.fixture(autouse=True)
def _in_a_folder_of_scans(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", scratch := str(tmp_path_factory.mktemp("scratch")))
    monkeypatch.setattr(tempfile, "tempdir", scratch)
    for number, name in enumerate(["scans/a/0", "scans/a/1", "scans/b/2"]):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        np.save(name, np.random.default_rng(number).random((2000, 4), np.float32) * 20)
    yield
    CREDENTIALS.clear()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The port of an S3 server, and a client for its bucket `data`."""
    pytest.importorskip("s3fs")
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's `weed` on PATH")
    with seaweed(tmp_path_factory.mktemp("seaweed")) as port:
        with mock.patch.dict(os.environ, client_settings(port), clear=True):
            (client := s3_client(port)).mkdir("data")
        yield port, client


class Bucket:
    """A test's own folder in the bucket. voxtool reaches it through `proxy`, and the test directly."""

    def __init__(self, client, proxy):
        self.client, self.proxy, self.url = client, proxy, f"s3://data/{uuid.uuid4().hex}"

    def __str__(self):
        return self.url

    def __setitem__(self, name, content):
        self.client.pipe_file(f"{self}/{name}", content)

    def __getitem__(self, name):
        return self.client.cat_file(f"{self}/{name}")

    def upload(self, *names):
        for name in map(Path, names):
            for file in filter(Path.is_file, [name, *name.rglob("*")]):
                self[str(file)] = file.read_bytes()

    def names(self, folder):
        return sorted(name.split(f"/{folder}/", 1)[1] for name in self.client.find(f"{self}/{folder}"))


@pytest.fixture
def bucket(server, _in_a_folder_of_scans):
    import s3fs

    with (
        closing(Proxy(server[0])) as proxy,
        mock.patch.dict(os.environ, client_settings(proxy.port), clear=True),
    ):
        s3fs.S3FileSystem.clear_instance_cache()  # An earlier test's client has another endpoint.
        yield Bucket(server[1], proxy)
        s3fs.S3FileSystem.clear_instance_cache()
    assert not list(Path().glob("*:")), "A URL was taken for a local path."
