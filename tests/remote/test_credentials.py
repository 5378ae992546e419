"""Credentials reach the server, and nothing else."""

import pickle
import traceback
from pathlib import Path
from urllib.parse import parse_qs

import numpy as np
import pytest

import voxtool
from tests.helpers.object_store import KEY, SECRET, s3_client
from tests.helpers.running import refuse, voxtool as run
from voxtool.core.text import printable
from voxtool.core.urls import CREDENTIALS, without_credentials

SCAN = "scans/a/0.npy"


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ("ftp://me:pa@ss@host:21/a@b.ply", "ftp://host:21/a@b.ply"),
        ("s3://KEY:se/cr+et@bucket/a.h5::/x", "s3://bucket/a.h5::/x"),
        ("https://token@host/a.h5?sig=a%2F&se=1::/points", "https://host/a.h5::/points"),
        (
            "--features=https://h/a b.npy?sig=1,https://h/c.npy?sig=2",
            "--features=https://h/a b.npy,https://h/c.npy",
        ),
        ("http://host:8080/a@b.ply", None),
        ("abfs://container@account.example/a.ply", None),
        ("s3://bucket/a?.h5::/b@c", None),
        ("data/a:b@c?.ply", None),
    ],
)
def test_what_counts_as_credentials(text, clean):
    assert without_credentials(text) == printable(text) == (clean or text)


def test_queries_that_name_two_files_are_not_confused():
    without_credentials("https://host/get.ply?id=1&X-Amz-Signature=a")
    without_credentials("https://host/get.ply?id=1&X-Amz-Signature=b")
    with pytest.raises(voxtool.OptionError, match="two queries"):
        without_credentials("https://host/get.ply?id=2&X-Amz-Signature=b")


def everything_from(*runs):
    files = (file.read_bytes().decode("latin-1") for file in Path("out").rglob("*") if file.is_file())
    return "".join([*(each.out + each.err for each in runs), *files])


def test_keys_inside_a_url(bucket, monkeypatch):
    bucket.upload("scans")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    assert "refuses access" in (message := refuse(f"voxelize {bucket}/{SCAN} --voxel-size 1 -o a.h5"))
    assert "wrong-secret" not in message
    url = bucket.url.replace("://", f"://{KEY}:{SECRET}@")
    runs = [
        run(f"batch voxelize {url}/scans {url}/no.npy -o out --voxel-size 1 --json"),
        run(f"verify {url}/{SCAN} --json"),
        run(f"voxelize {SCAN} {url}/too-many"),
    ]
    assert (runs[0].json["written"], runs[0].json["failed"]) == (3, 1)
    assert "Secret" not in (text := everything_from(*runs))
    assert KEY not in text


def test_signed_addresses(bucket):
    bucket.upload("scans")
    bucket["a b.toml"] = run("presets second-kitti").out.encode()
    signer = s3_client(bucket.proxy.port, config_kwargs={"signature_version": "s3v4"})
    scan, config, missing = (signer.sign(f"{bucket}/{name}") for name in (SCAN, "a b.toml", "no.npy"))
    Path("list.txt").write_text(f"{scan}\n{missing}\n")
    runs = [run(f"batch network @list.txt -o out --config {config} --json"), run(f"info {scan}")]
    assert runs[0].out, runs[0].err
    assert (runs[0].json["written"], runs[0].json["failed"], runs[1].code) == (1, 1, 0)
    assert "read-only" in refuse(f"voxelize {scan} --voxel-size 1")
    CREDENTIALS.clear()
    voxtool.save(voxtool.network(np.load(SCAN), config=config), "out/python.h5")
    frames = pickle.dumps(voxtool.frames(scan))
    CREDENTIALS.clear()
    assert np.array_equal(pickle.loads(frames)[0].points, np.load(SCAN))
    bucket.proxy.close()
    with pytest.raises(voxtool.StorageError) as caught:
        voxtool.read(scan)
    text = everything_from(*runs) + "".join(traceback.format_exception(caught.value))
    for url in (scan, config, missing):
        (signature,) = (values[0] for name, values in parse_qs(url).items() if name.endswith("Signature"))
        assert signature not in text
    assert "Signature" not in text
    assert KEY not in text
