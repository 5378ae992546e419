"""Runs one command many times, each in a child process that meets a fault, and prints what each left behind.

Usage: faults.py FAULT TEMPLATE FOLDER ARGUMENTS...  FOLDER becomes a fresh copy of TEMPLATE for each run.
Children are forked from here, where everything is imported and no GPU is open.
"""

import errno
import hashlib
import itertools
import json
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

from voxtool.cli import main
from voxtool.store.encoder import file

CHANGING_CALLS = "pwritev", "ftruncate", "fsync", "replace"
PAGE = 4096


def before_call(number, action):
    calls = itertools.count()

    def wrap(function):
        def wrapped(*arguments):
            if next(calls) == number:
                action()
            return function(*arguments)

        return wrapped

    for name in CHANGING_CALLS:
        setattr(os, name, wrap(getattr(os, name)))


def no_space():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def fill_disk(leave):
    disk = os.statvfs(".")
    Path("filler").write_bytes(bytes(max(disk.f_bavail * disk.f_frsize - leave, 0)))


FAULTS = {
    "kill": lambda step: before_call(step, lambda: os.kill(os.getpid(), signal.SIGKILL)),
    "terminate": lambda step: before_call(step, lambda: os.kill(os.getpid(), signal.SIGTERM)),
    "no-space": lambda step: before_call(step, no_space),
    "size-limit": lambda step: resource.setrlimit(resource.RLIMIT_FSIZE, (step * 1500 + 1,) * 2),
    "full-disk": lambda step: fill_disk(step * PAGE),
}


def run(arguments, prepare=lambda: None):
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            os.dup2(writer, sys.stderr.fileno())
            prepare()
            code = main(arguments)
            sys.stderr.flush()
            os._exit(code)
        finally:
            os._exit(99)
    os.close(writer)
    with open(reader) as stream:
        message = stream.read()
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    Path("filler").unlink(missing_ok=True)
    files = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in Path().iterdir()}
    return {"code": code, "message": message, "files": files}


def reset(template):
    for path in Path().iterdir():
        path.unlink()
    shutil.copytree(template, ".", dirs_exist_ok=True)


if __name__ == "__main__":
    fault, template, folder, *arguments = sys.argv[1:]
    os.chdir(folder)
    file._MOST_BUFFERS = 3  # A small result then takes several writes, as a large one does.
    reset(template)
    assert main(arguments) == 0
    for step in itertools.count():
        reset(template)
        outcome = run(arguments, lambda: FAULTS[fault](step))  # noqa: B023
        if fault == "kill":
            outcome["rerun"] = run(arguments)
        print(json.dumps(outcome), flush=True)
        if outcome["code"] == 0:
            break
