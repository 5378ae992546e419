import errno
import fcntl
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.helpers.batches import report
from voxtool.core.errors import FileError
from voxtool.jobs.batch.report import Report, ReportEntry
from voxtool.store.safe import DiskFullError


def test_the_last_line_counts_and_any_name_survives(tmp_path):
    name, book = 'a\n"\udcff\u2028é', Report(tmp_path)
    book.append([ReportEntry(name, name, "pending"), ReportEntry("b", "b", "pending")])
    book.append([done := ReportEntry(name, name, "done")])
    assert book.read()[name] == done
    book.compact()
    assert [(line["input"], line["status"]) for line in report(tmp_path)] == [
        (name, "done"),
        ("b", "pending"),
    ]


@pytest.mark.parametrize("earlier", [[], [ReportEntry("a", "a", "done")]])
@pytest.mark.parametrize("torn", [b'{"inp', b'{"input": "b", "output": "b", "status": "do', bytes(50)])
def test_a_torn_line_spoils_no_other(tmp_path, earlier, torn):
    book = Report(tmp_path)
    book.path.write_bytes(b"".join(entry.line() for entry in earlier) + torn)
    assert list(book.read().values()) == earlier
    book.append([later := ReportEntry("c", "c", "done")])
    assert list(book.read().values()) == [*earlier, later]


@pytest.mark.parametrize("text", ["notes", '{"input": "a prompt", "output": "an answer"}\n', "[1]\n"])
def test_someone_elses_report_is_refused(tmp_path, text):
    (tmp_path / "report.jsonl").write_text(text)
    with pytest.raises(FileError, match="not the report of a batch"):
        Report(tmp_path).read()
    assert Report(tmp_path).read(force=True) == {}


def test_a_full_disk_leaves_whole_lines(tmp_path, monkeypatch):
    real_write = os.write
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", lambda to, data: real_write(to, data[:20] if b"second" in data else data))
        with pytest.raises(DiskFullError):
            Report(tmp_path).append([ReportEntry("first", "a", "done"), ReportEntry("second", "b", "done")])
    assert [line["input"] for line in report(tmp_path)] == ["first"]


def test_no_line_is_lost_while_others_append_and_compact(tmp_path):
    def shard(number):
        for index in range(25):
            Report(tmp_path).append([ReportEntry("in", f"{number}/{index}", "done")])
            if index % 3 == number % 3:
                Report(tmp_path).compact()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(shard, range(4)))
    assert len(report(tmp_path)) == len(Report(tmp_path).read()) == 100


def test_a_file_system_without_locks_keeps_a_report_too(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    book = Report(tmp_path)
    book.append([ReportEntry("a", "a", "pending"), ReportEntry("a", "a", "done")])
    book.compact()
    assert [line["status"] for line in report(tmp_path)] == ["done"]


def test_an_obsolete_line_that_another_shard_has_renewed_stays(tmp_path):
    book, old = Report(tmp_path), [ReportEntry("/old/a.h5", name, "done") for name in "12"]
    book.append([*old, new := ReportEntry("/new/a.h5", "2", "done")])
    book.compact(old)
    assert book.read() == {"2": new}
