"""Small input files, made in the working folder."""

from pathlib import Path

import h5py
import numpy as np
import pytest

from voxtool.core.errors import VoxtoolError
from voxtool.core.warnings import collecting
from voxtool.inputs import ReadOptions, read_coordinates

VOXELS = np.array(
    [[0, 1, 2, 3], [0, 4, 5, 6], [1, 7, 8, 9], [1, 0, 0, 2], [1, 3, 3, 3], [1, 2, 1, 0]], np.int32
)
POINTS = (np.arange(280, dtype=np.float32).reshape(70, 4) + 0.5) / 4


def hdf5(contents, name="in.h5"):
    """Keys are dataset paths, or `path@attribute`."""
    with h5py.File(name, "w") as file:
        for key, value in contents.items():
            path, _, attribute = key.partition("@")
            if attribute:
                (file.get(path or "/") or file.require_group(path)).attrs[attribute] = value
            else:
                file[path] = value
    return name


def ragged(frames, dtype=None):
    array = np.empty(len(frames), h5py.vlen_dtype(dtype or frames[0].dtype))
    for index, frame in enumerate(frames):
        array[index] = frame
    return array


def text(contents, name="in.csv"):
    Path(name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return name


def read(address, as_points=False, per_axis=None, preset=None, **options):
    return read_coordinates(
        address, ReadOptions(**options), as_points=as_points, per_axis=per_axis, preset=preset
    )


def read_with_warnings(address, *arguments, **options):
    """What `read` gives, and its warnings in a command's words."""
    with collecting() as found:
        return read(address, *arguments, **options), "\n".join(each.command_message for each in found)


def refusal(address, *arguments, reader=read, **options):
    """The command's message, which names the file once and is a few lines."""
    with pytest.raises(VoxtoolError) as caught:
        reader(address, *arguments, **options)
    message, file = caught.value.command_message, str(address).partition("::")[0]
    assert message.startswith(f"{file}: ")
    assert not message.startswith(f"{file}: {file}")
    assert len(message.splitlines()) == 2
    assert " --" not in caught.value.remedy
    return message


def same(actual, expected):
    np.testing.assert_array_equal(actual, expected)
    assert np.shape(actual) == np.shape(expected)


def one_frame(cells):
    return np.insert(np.asarray(cells), 0, 0, axis=1)


def save_frames(frames, order, name):
    """A worker's job. It is here so that a spawned process can import it."""
    np.save(name, [frames[index].points for index in order])
