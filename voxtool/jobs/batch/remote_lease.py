"""The leases of the batches that are at work on a folder at a URL, where nothing can be locked.

A lease is a small object called `JOB.BATCH`, which holds the time at which it was last written. The leases
have a folder of their own, so that finding them takes one request however many outputs there are.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from voxtool.core.errors import VoxtoolError
from voxtool.jobs.batch import lease
from voxtool.remote import client
from voxtool.remote.copies import scratch_folder


def _write(url: str) -> None:
    with scratch_folder() as folder:
        (file := folder / "lease").write_text(f"{time.time():.3f}")
        client.upload(str(file), url, None, True, {})


def remove(url: str) -> None:
    """A lease that cannot be removed, as under credentials that may not delete, ends by its age."""
    with suppress(OSError, VoxtoolError):
        client.remove(url)


@contextmanager
def holding(url: str) -> Iterator[None]:
    """Hold a lease during the block. A thread renews it, since one request may take long."""
    ended = threading.Event()

    def renew() -> None:
        while not ended.wait(lease.SECONDS / 4):
            with suppress(OSError, VoxtoolError):  # The batch itself will find that the server has gone.
                _write(url)

    _write(url)
    (thread := threading.Thread(target=renew, name="voxtool-lease", daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        remove(url)


def running_jobs(folder: str) -> set[str]:
    """The jobs that hold a lease. Those leases that have ended are removed."""
    jobs = set()
    for each in client.list_folder(folder, False):
        with suppress(FileNotFoundError, ValueError):
            if abs(time.time() - float(client.read_small(each.url))) <= lease.SECONDS:
                jobs.add(os.path.basename(each.url).partition(".")[0])
            else:
                remove(each.url)
    return jobs
