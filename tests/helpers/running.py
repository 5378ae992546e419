"""Running the command inside the test's process, or in one of its own."""

import io
import json
import signal
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

from voxtool.cli import main

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "sample_data"
COMMAND = [sys.executable, "-m", "voxtool"]


@dataclass
class Run:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def _words(arguments):
    """A string is split at its spaces; a path or a number is one word."""
    return [
        word for item in arguments for word in (item.split(" ") if isinstance(item, str) else [str(item)])
    ]


def voxtool(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        code = main(_words(arguments))
    return Run(code, out.getvalue(), err.getvalue())


def _heed_signals():
    """A test run under nohup, or in the background, would hand down signals that are ignored."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


CHILD_OPTIONS = {
    "stdout": subprocess.PIPE,
    "stderr": subprocess.PIPE,
    "text": True,
    "preexec_fn": _heed_signals,
}


def start(*arguments, **options):
    """The command in a process of its own."""
    return subprocess.Popen([*COMMAND, *_words(arguments)], **CHILD_OPTIONS | options)


def succeed(*arguments):
    """The JSON summary of a command that must succeed."""
    run = voxtool(*arguments, "--json")
    assert run.code == 0, run.err
    return run.json


def refuse(*arguments, code=1):
    """The message of a command that must fail, and leave the working folder as it was."""
    assert Path.cwd() != Path(__file__).parents[2], "Work in tmp_path: other tests write in the checkout."
    before = _contents(Path.cwd())
    run = voxtool(*arguments)
    assert (run.code, run.out) == (code, ""), run.err
    message = run.err[run.err.index("Error: ") :]
    assert 2 <= len(message.splitlines()) <= 4, message  # The cause, then the remedy.
    assert "Unexpected" not in message
    assert _contents(Path.cwd()) == before
    return message


def _contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def write(path, attrs=None, **datasets):
    """A plain HDF5 file, with `attrs` on its first dataset."""
    with h5py.File(path, "w") as file:
        for name, data in datasets.items():
            file[name] = np.asarray(data)
        file[next(iter(datasets))].attrs.update(attrs or {})
    return Path(path)


def read(path, group="/"):
    """A group's datasets and attributes, by plain h5py."""
    with h5py.File(path) as file:
        datasets = {name: item[()] for name, item in file[group].items() if isinstance(item, h5py.Dataset)}
        return {**file[group].attrs, **datasets}


def write_link(path, kind, target, shape):
    """A file whose `coords` is an `external` link to those of `target`, or a `virtual` view of them."""
    with h5py.File(path, "w") as file:
        if kind == "external":
            file["coords"] = h5py.ExternalLink(target, "/coords")
        else:
            layout = h5py.VirtualLayout(shape, np.int64)
            layout[:] = h5py.VirtualSource(target, "coords", shape)
            file.create_virtual_dataset("coords", layout)
