"""When to trace a model again. A trace takes as long as hundreds of calls that run step by step."""

from dataclasses import dataclass

from voxtool.torch.graphing.room import PATIENCE

_WORTHWHILE_CALLS = 100
_FREE_TRACES = 4
"""The traces in a row that may be given up after fewer calls than those, before the patience grows."""


@dataclass
class Pacing:
    """For one mode of a model. Each `call` is the number of a call."""

    _last_change: int = 0
    _short_lived: int = 0
    _next_try: int = 0
    _refusals: int = 0

    def gives_up(self, unsuited: int, call: int) -> bool:
        """Whether to replace a trace that has not suited so many calls in a row, which were all alike.

        Without the growing patience, a model that changes after every few calls would be traced without end.
        """
        if unsuited < PATIENCE << max(0, self._short_lived - _FREE_TRACES):
            return False
        was_worthwhile = call - unsuited - self._last_change >= _WORTHWHILE_CALLS
        self._short_lived = 0 if was_worthwhile else self._short_lived + 1
        self._last_change = call
        return True

    def note_refusal(self, call: int) -> None:
        """The cause may pass, as a hook does, so a later call tries again."""
        self._next_try = call + (_WORTHWHILE_CALLS << self._refusals)
        self._refusals += 1

    def is_waiting(self, call: int) -> bool:
        """Whether it is too soon after a refusal to trace."""
        return call < self._next_try
