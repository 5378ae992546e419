"""Which files a result was made from, so that an edited input can be told from another of the same name.

A result's bytes hold no folder. So hashes of where the inputs lie are kept beside them, in an extended
attribute. Where the file system has none, or a copy has lost it, only the result's own place can tell.
"""

import os
from collections.abc import Sequence
from contextlib import suppress

from xxhash import xxh3_64_hexdigest, xxh3_128_digest

from voxtool.inputs.address import Address
from voxtool.inputs.names import split_name

_BESIDE = b"beside its input"


def _name(output: Address) -> str:
    return f"user.voxtool.origin.{xxh3_64_hexdigest(os.fsencode(output.path))}"


def _is_beside(output: Address, inputs: Sequence[Address]) -> bool:
    """Whether the output is a group in the input's file, or lies beside the input and is named after it."""
    target = os.path.abspath(output.file)
    folder, name = os.path.split(target)
    files = [os.path.abspath(given.file) for given in inputs[:1]]
    return target in files or any(
        os.path.dirname(file) == folder and name.rsplit(".", 2)[0] == split_name(file)[0] for file in files
    )


def _marks(output: Address, inputs: Sequence[Address]) -> list[bytes]:
    """Any one of these shows that the inputs are the same files.

    The second outlasts moving or mounting them together with the output, which keeps their folder's inode.
    """
    files = sorted(map(os.path.realpath, {given.file for given in inputs}))
    start = os.path.dirname(os.path.realpath(output.file))
    moved = [f"{os.stat(os.path.dirname(file)).st_ino} {os.path.relpath(file, start)}" for file in files]
    hashes = [xxh3_128_digest(os.fsencode("\0".join(each))) for each in (files, moved)]
    return hashes + [_BESIDE] * _is_beside(output, inputs)


def record_origin(descriptor: int, output: Address, inputs: Sequence[Address]) -> None:
    """Note the `inputs` on the open file that is about to become `output`'s."""
    with suppress(OSError, AttributeError):
        os.setxattr(descriptor, _name(output), b"".join(_marks(output, inputs)))


def has_origin(output: Address, inputs: Sequence[Address]) -> bool:
    """Whether the result at `output` is known to have been made from the files of `inputs`."""
    with suppress(OSError, AttributeError):
        recorded = os.getxattr(output.file, _name(output))
        return any(mark in recorded for mark in _marks(output, inputs))
    return _is_beside(output, inputs)
