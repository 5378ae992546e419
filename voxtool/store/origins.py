"""Which files a result was made from, so that an edited input can be told from another of the same name.

A result's bytes hold no folder. So a hash of the inputs' real paths is kept beside them, in an extended
attribute. Where the file system has none, or a copy has lost it, the origin is simply not known.
"""

import os
from collections.abc import Iterable
from contextlib import suppress

from xxhash import xxh3_64_hexdigest, xxh3_128_digest

from voxtool.inputs.address import Address


def _name(output: Address) -> str:
    return f"user.voxtool.origin.{xxh3_64_hexdigest(os.fsencode(output.path))}"


def _origin(inputs: Iterable[Address]) -> bytes:
    paths = sorted(map(os.path.realpath, {given.file for given in inputs}))
    return xxh3_128_digest(os.fsencode("\0".join(paths)))


def record_origin(descriptor: int, output: Address, inputs: Iterable[Address]) -> None:
    """Note the `inputs` on the open file that is about to become `output`'s."""
    with suppress(OSError, AttributeError):
        os.setxattr(descriptor, _name(output), _origin(inputs))


def has_origin(output: Address, inputs: Iterable[Address]) -> bool:
    """Whether the result at `output` is known to have been made from the files of `inputs`."""
    with suppress(OSError, AttributeError):
        return os.getxattr(output.file, _name(output)) == _origin(inputs)
    return False
