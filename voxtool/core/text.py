"""Text from outside, such as a file's name, made safe to show."""

import re

# Control characters, line separators, direction overrides, and the bytes of a name that is not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
LOGIN = re.compile(
    r"(?P<scheme>\b(?:(?P<web>https?)|[a-z][a-z0-9+.-]{1,30}))://?"
    # A secret key may have slashes. Off the web, a name without a password is a container's or a user's.
    r"(?P<login>(?:[^/:@\s]*:(?!\d+/|:)[^@\s]*|(?(web)|(?!)))[^/?\s]*)@(?P<host>[^/@?\s]*)",
    re.IGNORECASE,
)
QUERY = re.compile(r"(?P<url>\bhttps?://?[^?\n]*)\?(?P<query>(?:(?!::|,\w+://)\S)*)", re.IGNORECASE)
"""The two parts of a URL that may hold credentials."""


class Lines(str):
    """Text whose line breaks are ours, and are printed as such."""


def printable(text: object) -> str:
    """`text` as typed, but for characters that would steer a terminal or start a line, which are escaped.

    URLs lose their credentials.
    """
    if isinstance(text, Lines):
        return "\n".join(map(printable, text.split("\n")))
    if ":/" in (shown := str(text)):
        shown = QUERY.sub(r"\g<url>", LOGIN.sub(r"\g<scheme>://\g<host>", shown))
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], shown)
