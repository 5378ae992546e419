"""Text from outside, such as a file's name, made safe to show."""

import re

# Control characters, line separators, direction overrides, and the bytes of a name that is not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class Lines(str):
    """Text whose line breaks are ours, and are printed as such."""


def printable(text: object) -> str:
    """`text` as typed, but for characters that would steer a terminal or start a line, which are escaped."""
    if isinstance(text, Lines):
        return "\n".join(map(printable, text.split("\n")))
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))
