"""Starting many processes for the price of one process's imports.

Forking is unsafe once CUDA or a thread is in use, so this process never forks. It starts a fresh interpreter,
the leader, which imports and forks. The leader kills and reaps its children when told to, and ends with us.

multiprocessing's forkserver would make the caller wait for those imports, where we go on to open the GPU. It
also costs more for each child, and runs the main script of a program that uses voxtool again in every one.
"""

import gc
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import NamedTuple

from voxtool.host.signals import shielding_children

_MAY_FORK = sys.platform == "linux"
"""Some of macOS's system libraries do not survive a fork."""
_MESSAGE_BYTES, _MOST_DESCRIPTORS = 32, 16
_SETTINGS = {
    "OPENBLAS_NUM_THREADS": "1",  # Else NumPy starts a thread for every core, in every process.
    # One file's memory is reused for the next, not returned to the system and faulted in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}


def _launch(role: str, modules: Sequence[str], descriptors: Sequence[int]) -> "subprocess.Popen[bytes]":
    code = f"import gc; gc.disable(); from {__name__} import main; main()"
    with shielding_children():
        return subprocess.Popen(
            [sys.executable, "-Pc", code, role, ",".join(modules), *map(str, descriptors)],
            env=os.environ | _SETTINGS | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            pass_fds=descriptors,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
        )


class _Leader:
    """Our handle on a leader, which lasts until its last child has been waited for."""

    def __init__(self, modules: Sequence[str]) -> None:
        _reserve_standard_streams()
        self.main_module, self._children = modules[0], 0
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        for end in (self._socket, theirs):
            end.setblocking(True)
        with theirs:
            self._process = _launch("leader", modules, [theirs.fileno()])

    def tell(self, verb: str, number: int, descriptors: Sequence[int] = ()) -> None:
        with suppress(OSError):  # A child that could not be started looks like one that has died.
            socket.send_fds(self._socket, [f"{verb} {number}".encode()], descriptors)

    def fork(self, descriptors: Sequence[int]) -> "_Forked":
        self._children += 1
        self.tell("fork", self._children, descriptors)
        return _Forked(self, self._children)

    def wait(self, number: int) -> int:
        try:
            self.tell("wait", number)
            return int(self._socket.recv(_MESSAGE_BYTES))
        except (OSError, ValueError):
            return self._process.wait()
        finally:
            self._children -= 1
            if not self._children:
                self.close()

    def close(self) -> None:
        self._socket.close()
        self._process.kill()
        self._process.wait()


class _Forked(NamedTuple):
    leader: _Leader
    number: int

    def kill(self) -> None:
        self.leader.tell("kill", self.number)

    def wait(self) -> int:
        return self.leader.wait(self.number)


Child = _Forked | subprocess.Popen[bytes]
"""It has `kill`, and `wait`, which must be called once."""
_waiting: list[_Leader] = []


def start(modules: Sequence[str], groups: Sequence[Sequence[int]]) -> list[Child]:
    """A process for each group of descriptors, without waiting for any.

    Each has `modules` imported, and calls `main(descriptors)` in the first of them.
    """
    if _waiting and _waiting[-1].main_module == modules[0]:
        leader = _waiting.pop()
    elif _MAY_FORK and len(groups) > 1:
        leader = _Leader(modules)
    else:
        return [_launch("alone", modules, group) for group in groups]
    return [leader.fork(group) for group in groups]


def _reserve_standard_streams() -> None:
    """Fill those that are closed. Else a descriptor could take the number of one, which a child replaces."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


@contextmanager
def anticipating(modules: Sequence[str]) -> Iterator[None]:
    """Have `modules` imported in the background, in case the block comes to `start` processes."""
    with suppress(OSError):
        if _MAY_FORK:
            _waiting.append(_Leader(modules))
    try:
        yield
    finally:
        while _waiting:
            _waiting.pop().close()


def main() -> None:
    """A new interpreter's side."""
    role, names, *numbers = sys.argv[1:]
    first, *_ = map(import_module, names.split(","))
    gc.freeze()  # A search for garbage among the imports would copy their pages into every child.
    gc.enable()
    descriptors = list(map(int, numbers))
    if role == "alone" or (descriptors := _lead(*descriptors)):
        first.main(descriptors)


def _lead(descriptor: int) -> list[int]:
    """Returns in each child, with its descriptors; and in the leader, with none, once the parent has gone.

    A child is reaped only when the parent asks, so until then its id cannot pass to another process.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, children are reaped at once.
    pids: dict[bytes, int] = {}
    with suppress(ConnectionError), socket.socket(fileno=descriptor) as parent:
        while True:
            message, descriptors, *_ = socket.recv_fds(parent, _MESSAGE_BYTES, _MOST_DESCRIPTORS)
            if not message:
                break
            verb, number = message.split()
            if verb == b"fork":
                with suppress(OSError):
                    if not (pid := os.fork()):
                        return descriptors
                    pids[number] = pid
                for each in descriptors:
                    os.close(each)
            elif verb == b"wait":
                code = os.waitstatus_to_exitcode(os.waitpid(pids.pop(number), 0)[1]) if number in pids else 1
                parent.send(b"%d" % code)
            elif number in pids:
                os.kill(pids[number], signal.SIGKILL)
    return []
