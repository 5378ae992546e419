from pathlib import Path

import pytest

from voxtool.core.errors import OptionError
from voxtool.inputs.address import Address


@pytest.mark.parametrize(
    ("text", "file", "path"),
    [
        ("a.h5", "a.h5", "/"),
        ("a.h5::", "a.h5", "/"),
        ("d/a.h5::g//x/", "d/a.h5", "/g/x"),
        ("a.h5::/ns::name", "a.h5", "/ns::name"),
        ("a.h5::/[/x]", "a.h5", "/[/x]"),
    ],
)
def test_parts(text, file, path):
    address = Address.parse(text)
    assert address == Address(Path(file), path) == Address.parse(str(address))


def test_an_existing_file_may_have_colons_in_its_name(tmp_path):
    (file := tmp_path / "a::b.h5").touch()
    assert Address.parse(file) == Address(file)
    assert Address.parse(f"{file}::/x") == Address(file, "/x")


@pytest.mark.parametrize("text", ["", "::/x"])
def test_a_file_is_needed(text):
    with pytest.raises(OptionError, match="does not name a file"):
        Address.parse(text)
