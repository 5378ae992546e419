"""Processes that share one process's imports."""

import os
import signal
import subprocess
import sys
from multiprocessing.connection import Pipe

import pytest

from tests.helpers.batches import children, started, wait_until, write_frames
from tests.helpers.running import COMMAND
from voxtool.host import forking

ECHO = ["tests.helpers.echo"]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks only on Linux")


@pytest.fixture(autouse=True)
def others():
    """The processes that were there before. A test may leave no more."""
    before = set(children(os.getpid()))
    yield before
    assert set(children(os.getpid())) <= before


def start(count):
    """The processes, our connection to each, and what each says of itself."""
    ours, theirs = zip(*(Pipe() for _ in range(count)), strict=True)
    processes = forking.start(ECHO, [[end.fileno()] for end in theirs])
    for end in theirs:
        end.close()
    return processes, ours, [end.recv() for end in ours]


def stop(processes):
    for process in processes:
        process.kill()
    return [process.wait() for process in processes]


@pytest.mark.parametrize(("may_fork", "importers"), [(True, 1), (False, 3)])
def test_each_ends_by_itself_and_says_how(monkeypatch, may_fork, importers):
    monkeypatch.setattr(forking, "_MAY_FORK", may_fork)
    processes, connections, facts = start(3)
    assert len({each["pid"] for each in facts}) == 3
    assert len({each["importer"] for each in facts} - {os.getpid()}) == importers
    assert all(each["collects"] for each in facts)
    connections[1].send(7)
    with pytest.raises(EOFError):  # No other process holds its end.
        connections[1].recv()
    assert processes.pop(1).wait() == 7
    assert stop(processes) == [-signal.SIGKILL] * 2
    assert not any(os.path.exists(f"/proc/{each['pid']}") for each in facts)


def test_signals_for_the_whole_group_are_left_to_the_parent():
    processes, connections, facts = start(2)
    for pid in (facts[0]["pid"], facts[0]["importer"]):
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            os.kill(pid, number)
    connections[0].send(3)
    assert processes.pop(0).wait() == 3
    stop(processes)


def test_a_dead_leader_holds_nothing_up():
    processes, connections, facts = start(2)
    os.kill(facts[0]["importer"], signal.SIGKILL)
    for connection in connections:
        connection.send(0)
    assert stop(processes) == [-signal.SIGKILL] * 2


def test_a_leader_that_was_started_early_is_used_or_else_ended(others):
    with forking.anticipating(ECHO):
        (leader,) = set(children(os.getpid())) - others
        processes, _connections, facts = start(2)
        stop(processes)
    assert facts[0]["importer"] == leader
    with forking.anticipating(ECHO):
        pass


def test_the_command_starts_its_leader_before_it_has_any_input(tmp_path):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    frames = write_frames(tmp_path / "in", 3)
    os.mkfifo(listing := tmp_path / "list")
    with started("voxtool", "batch", "rulebook", f"@{listing}", "--kernel=3", "-qo", tmp_path / "out") as run:
        wait_until(lambda: children(run.pid))
        listing.write_text("\n".join(map(str, frames)))
        assert (run.communicate(timeout=60), run.returncode) == (("", ""), 0)
    assert len(list((tmp_path / "out").rglob("*.h5"))) == 3


def test_a_batch_works_with_stdin_and_stdout_closed(tmp_path):
    write_frames(tmp_path / "in", 3)
    words = [*COMMAND, "batch", "rulebook", tmp_path / "in", "--kernel=3", "-qo", tmp_path / "out"]
    done = subprocess.run(["sh", "-c", 'exec "$@" <&- >&-', "sh", *words], stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (0, b"")
