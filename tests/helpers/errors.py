"""Expecting an error in both of its wordings."""

import re
from contextlib import contextmanager

import pytest


@contextmanager
def raises_for_a_command(kind, match):
    """The command's message matches, and the Python caller's names no flag."""
    with pytest.raises(kind) as caught:
        yield
    assert re.search(match, caught.value.command_message), caught.value.command_message
    assert not re.search(r"--[a-z]", str(caught.value))
