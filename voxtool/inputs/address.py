"""`FILE` or `FILE::/path`: a file, and optionally a dataset or group in it."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from voxtool.core.errors import OptionError
from voxtool.core.urls import is_url
from voxtool.remote.paths import as_path


@dataclass(frozen=True)
class Address:
    """Where an input is, or where an output goes."""

    file: Path
    path: str = "/"
    """Absolute and normalised. The root means that nothing in the file was named."""

    @classmethod
    def parse(cls, text: "AddressLike") -> "Address":
        """Split at the first `::`, unless an existing file has that in its own name."""
        if isinstance(text, Address):
            return text
        if not isinstance(text, str | bytes | os.PathLike):
            raise OptionError(f"A {type(text).__name__} does not name a file.", "Give a path, or its text.")
        at = len(text := os.fsdecode(text))
        if "::" in text and is_url(text):  # An IPv6 host and a chain of schemes have `::` too.
            at = len(re.split(r"::(?![\w:.]*\]|[\w+.-]+://)", text, maxsplit=1)[0])
        elif "::" in text:
            splits = [at for at in range(len(text)) if text.startswith("::", at)] + [len(text)]
            at = next((at for at in splits if os.path.isfile(text[:at])), splits[0])
        if not at or "\0" in text:
            raise OptionError(f"{text!r} does not name a file.", "Write FILE or FILE::/path.")
        parts = [part for part in text[at + 2 :].split("/") if part not in ("", ".")]
        return cls(as_path(text[:at]), "/" + "/".join(parts))

    def __str__(self) -> str:
        return str(self.file) if self.path == "/" else f"{self.file}::{self.path}"


AddressLike = str | os.PathLike[str] | Address
