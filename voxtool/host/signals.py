"""Stopping on Ctrl-C, SIGTERM and SIGHUP, promptly and with every `finally` block run.

An exception raised from a signal handler is lost if it lands in one of h5py's callbacks. So a signal only
sets a flag. The work stops at its next progress report, where `check` raises; failing that, a timer raises
in the main thread, as often as it takes.
"""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_TICK_SECONDS = 0.1
_PATIENCE_SECONDS = 3
"""After this long, another signal kills the process without waiting for its clean-up."""


class Interruption:
    """Whether, and by which signal, this run was asked to stop."""

    def __init__(self) -> None:
        self.signal = 0
        self._since = 0.0
        self._finished = False

    def finish(self) -> bool:
        """Raise no more, since the work has ended, and say whether it was interrupted."""
        self._finished = True
        return bool(self.signal)

    def check(self) -> None:
        """Raise `KeyboardInterrupt` if a signal came, unless it is already on its way up the stack."""
        error = sys.exception()
        while error and not isinstance(error, KeyboardInterrupt):
            error = error.__context__
        if self.signal and not self._finished and not error:
            raise KeyboardInterrupt

    def _tick(self, *_: object) -> None:
        if sys.exception() is None:  # Else this may be the clean-up after an error.
            self.check()

    def receive(self, number: int, _frame: object) -> None:
        """Handle a signal."""
        if not self.signal:
            self.signal, self._since = number, time.monotonic()
            signal.signal(signal.SIGALRM, self._tick)
            signal.setitimer(signal.ITIMER_REAL, _TICK_SECONDS, _TICK_SECONDS)
        elif time.monotonic() - self._since > _PATIENCE_SECONDS:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


_current = Interruption()


def check() -> None:
    """A safe point at which to stop: raises `KeyboardInterrupt` if a signal has come."""
    _current.check()


@contextmanager
def handling() -> Iterator[Interruption]:
    """Handle the signals inside the block, and put the earlier handlers back after it."""
    global _current
    interruption = _current = Interruption()
    earlier_hook, earlier_alarm = sys.unraisablehook, signal.getsignal(signal.SIGALRM)

    def unraisable(event: "sys.UnraisableHookArgs") -> None:
        if not interruption.signal:
            earlier_hook(event)

    with ExitStack() as restore:
        with suppress(ValueError):  # Only the main thread may handle signals.
            for number in _STOPPING:
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                    restore.callback(signal.signal, number, signal.signal(number, interruption.receive))
        sys.unraisablehook = unraisable
        try:
            yield interruption
        finally:
            sys.unraisablehook = earlier_hook
            if interruption.finish():
                signal.setitimer(signal.ITIMER_REAL, 0)
                signal.signal(signal.SIGALRM, earlier_alarm)


@contextmanager
def shielding_children(signals: tuple[int, ...] = _STOPPING) -> Iterator[None]:
    """Processes and threads started inside never get these signals, and we get them after the block.

    Ctrl-C reaches the whole process group, but only the parent can stop in good order.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
