"""Which files a result was made from, so that an edited input can be told from another of the same name.

A result's bytes hold no folder. So hashes of where the inputs lie are kept beside them, in an extended
attribute, or on S3 in the object's metadata. Where there is neither, or a copy has lost it, only the result's
own place can tell.
"""

import os
from collections.abc import Sequence
from contextlib import suppress

from xxhash import xxh3_64_hexdigest, xxh3_128_digest

from voxtool.core.urls import is_url
from voxtool.inputs import stem_of
from voxtool.inputs.address import Address
from voxtool.remote import client, paths
from voxtool.store.safe import Temporary

_BESIDE = b"beside its input"


def _name(output: Address) -> str:
    return f"user.voxtool.origin.{xxh3_64_hexdigest(os.fsencode(output.path))}"


def _is_beside(output: Address, inputs: Sequence[Address]) -> bool:
    """Whether the output is a group in the input's file, or lies beside the input and is named after it."""
    target = paths.abspath(output.file)
    folder, name = os.path.split(target)
    files = [paths.abspath(given.file) for given in inputs[:1]]
    return target in files or any(
        os.path.dirname(file) == folder and name.rsplit(".", 2)[0] == stem_of(file) for file in files
    )


def _marks(output: Address, inputs: Sequence[Address]) -> list[bytes]:
    """Any one of these shows that the inputs are the same files.

    The second outlasts moving or mounting them together with the output, which keeps their folder's inode.
    """
    files = sorted(map(paths.realpath, {given.file for given in inputs}))
    start = os.path.dirname(paths.realpath(output.file))
    moved = files
    if not any(map(is_url, [start, *files])):
        moved = [f"{os.stat(os.path.dirname(file)).st_ino} {os.path.relpath(file, start)}" for file in files]
    hashes = [xxh3_128_digest(os.fsencode("\0".join(each))) for each in (files, moved)]
    return hashes + [_BESIDE] * _is_beside(output, inputs)


def record_origin(out: Temporary, output: Address, inputs: Sequence[Address]) -> None:
    """Note the `inputs` on the open file that is about to become `output`'s."""
    with suppress(OSError, AttributeError):
        marks = b"".join(_marks(output, inputs))
        if is_url(out.target):
            out.metadata[_name(output)] = marks.hex()
        else:
            os.setxattr(out.descriptor, _name(output), marks)


def has_origin(output: Address, inputs: Sequence[Address]) -> bool:
    """Whether the result at `output` is known to have been made from the files of `inputs`."""
    with suppress(OSError, AttributeError, KeyError):
        if is_url(output.file):
            recorded = bytes.fromhex(client.metadata(paths.abspath(output.file))[_name(output)])
        else:
            recorded = os.getxattr(output.file, _name(output))
        return any(mark in recorded for mark in _marks(output, inputs))
    return _is_beside(output, inputs)
