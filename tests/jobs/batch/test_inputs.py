from pathlib import Path

import pytest

from voxtool.core.errors import FileError, OptionError
from voxtool.jobs.batch.inputs import Search, find_inputs, mirror


@pytest.fixture(autouse=True)
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = "train/0.h5 train/deep/1.PLY val/0.h5 val/notes.md val/.hidden.h5 val/.git/2.h5 [x]/a[1].npy"
    for name in names.split():
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).touch()


def mirrored(*arguments, folder="out"):
    outputs = mirror(Search(arguments, excluded=Path(folder)), Path(folder), "k")
    return {name: str(address) for name, address in outputs.items()}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["data/train"], {"0.k.h5": "data/train/0.h5", "deep/1.k.h5": "data/train/deep/1.PLY"}),
        (["data/val/0.h5"], {"0.k.h5": "data/val/0.h5"}),
        (["data/val/notes.md"], {"notes.k.h5": "data/val/notes.md"}),
        (["data/val", "data/train/0.h5"], {"train/0.k.h5": "data/train/0.h5", "val/0.k.h5": "data/val/0.h5"}),
        (["data/**/*.PLY"], {"train/deep/1.k.h5": "data/train/deep/1.PLY"}),
        (["data/v*"], {"val/0.k.h5": "data/val/0.h5"}),
        (["data/val::/a/b"], {"0.k.h5": "data/val/0.h5::/a/b"}),
        (["data/val/*.h5::/a"], {"0.k.h5": "data/val/0.h5::/a"}),
        (["data/[x]/a[1].npy"], {"a[1].k.h5": "data/[x]/a[1].npy"}),
        (["data/[x]/*.npy"], {"a[1].k.h5": "data/[x]/a[1].npy"}),
        (["data/val", "data/val/0.h5", "./data/train/../val"], {"0.k.h5": "data/val/0.h5"}),
        (["data/missing.h5"], {"missing.k.h5": "data/missing.h5"}),
    ],
)
def test_outputs_mirror_the_inputs(arguments, expected):
    assert mirrored(*arguments) == expected


def test_a_list_may_be_saved_by_any_editor_and_is_not_itself_an_input():
    Path("data/val/list.txt").write_bytes(b"\xef\xbb\xbf# frames\r\ndata/val\r\n\r\ndata/train/*.h5 \r\n")
    assert list(map(str, find_inputs(["@data/val/list.txt"]))) == ["data/train/0.h5", "data/val/0.h5"]


def test_a_folder_gives_results_only_where_their_inputs_are_not_beside_them():
    for name in ("0.rulebook.h5", "0.other.h5", "1.voxelize.h5"):
        Path("data/val", name).touch()
    assert list(mirrored("data/val")) == ["0.k.h5", "0.other.k.h5", "1.voxelize.k.h5"]
    assert list(mirrored("data/val/*.rulebook.h5")) == ["0.rulebook.k.h5"]


def test_links_are_followed_but_not_in_circles():
    Path("data/val/again").symlink_to("..")
    Path("data/val/self.h5").symlink_to("self.h5")
    assert list(mirrored("data/val")) == [
        "0.k.h5",
        "again/[x]/a[1].k.h5",
        "again/train/0.k.h5",
        "again/train/deep/1.k.h5",
        "self.k.h5",
    ]


@pytest.mark.parametrize("arguments", [["data/val"], ["data/val/0.h5::/a", "data/val/0.h5::/b"]])
def test_inputs_that_would_share_an_output_are_refused(arguments):
    Path("data/val/0.npy").touch()
    with pytest.raises(OptionError, match=r"data/val/0.* and data/val/0.* both .*out/0\.k\.h5"):
        mirrored(*arguments)


@pytest.mark.parametrize("arguments", [["data"], ["data/**/*.h5"], ["data/val", "data/train/0.h5"]])
def test_files_under_the_output_folder_are_not_inputs_by_any_route(arguments):
    Path("alias").symlink_to("data/train")
    Path("data/val/link.h5").symlink_to("../train/0.h5")
    Path("data/val/folder").symlink_to("../train")
    found = set(mirrored(*arguments, folder="alias").values())
    assert found - {"data/[x]/a[1].npy"} == {"data/val/0.h5"}


def test_a_folder_whose_name_only_starts_like_the_output_folder_is_read():
    assert mirrored("data/val", folder="data/va")


def test_nothing_to_do_is_an_error_that_says_why():
    Path("empty").mkdir()
    Path("binary").write_bytes(b"\0")
    with pytest.raises(OptionError, match="under the output folder"):
        mirrored("data", folder=".")
    cases = {"empty": "No input", "data/*.las": "No file matches", "@none": "none", "@binary": "not a text"}
    for argument, message in cases.items():
        with pytest.raises(FileError, match=message):
            find_inputs([argument])


def test_lost_and_found_is_not_searched():
    Path("data/val/lost+found").mkdir()
    Path("data/val/lost+found/1.h5").touch()
    assert mirrored("data/val") == {"0.k.h5": "data/val/0.h5"}
