"""The overwrite rule, for whole files and for groups."""

import os
import re
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest

import voxtool
from tests.helpers.examples import example
from tests.helpers.running import refuse, succeed
from voxtool import FileError
from voxtool.inputs.address import Address
from voxtool.store import frame_index, schema
from voxtool.store.identity import Identity, options_text, read_identity, source_name
from voxtool.store.results import write_result


def job(name="regular-pairs", source="in.h5::/coords", checksum="1", **options):
    attrs = {"source": source, "source_checksum": checksum, "options": options_text({"kernel": 3, **options})}
    return replace(example(name), attrs=attrs)


@pytest.fixture(params=["/", "/a/b"])
def output(request, tmp_path):
    address = Address(tmp_path / "out.h5", request.param)
    write_result(job(), address)
    return address


def assert_refused(result, output, words, **options):
    before = output.file.read_bytes()
    with pytest.raises(FileError, match=words):
        write_result(result, output, **options)
    assert output.file.read_bytes() == before
    assert len(list(output.file.parent.glob(".*"))) == 0


def test_the_same_job_is_rewritten(output):
    before = output.file.read_bytes()
    write_result(job(), output)
    assert output.file.read_bytes() == before
    write_result(job(), output, compress="gzip")
    assert read_identity(output) == Identity("rulebook", "in.h5::/coords", '{"kernel":3}', "1", "gzip")


@pytest.mark.parametrize(
    ("change", "words", "batch_redoes"),
    [
        ({"kernel": 5, "subm": True}, r"other options \(kernel 3, subm unset\)", True),
        ({"source": "other.h5::/coords"}, "made from in.h5::/coords", False),
        ({"checksum": "2"}, "made from other data", True),
        ({"name": "coalesce"}, "result of `rulebook`", False),
    ],
)
def test_another_job_needs_force(output, change, words, batch_redoes):
    result = job(**change)
    assert_refused(result, output, f"{words}.*\n.*force=True")
    if not batch_redoes:
        assert_refused(result, output, words, overwrite="same-source")
    write_result(result, output, overwrite="same-source" if batch_redoes else "always")
    assert read_identity(output) == Identity.of({**result.attrs, "kind": result.kind, "compression": "none"})


def test_what_was_added_to_a_result_is_not_lost(output):
    write_result(job("network-pairs"), output, overwrite="always")
    write_result(job("network-pairs"), output)
    with h5py.File(output.file, "r+") as file:
        file[output.path]["layers/down/labels"] = [1, 2]
    assert_refused(job("network-pairs"), output, "more than the result: layers/down/labels")


def test_a_result_from_python_replaces_only_its_own_values(output):
    voxtool.save(example("regular-pairs"), str(output), force=True)
    voxtool.save(example("regular-pairs"), str(output))
    assert_refused(example("submanifold-pairs"), output, "holds other values", overwrite="same-values")


def test_an_edited_result_does_not_replace_the_one_that_was_loaded(output):
    loaded, before = voxtool.load(str(output)), output.file.read_bytes()
    voxtool.save(loaded, str(output))
    with pytest.raises(FileError, match="holds other values"):
        voxtool.save(replace(loaded, coords=loaded.coords + 1), str(output))
    assert output.file.read_bytes() == before


@pytest.mark.parametrize("part", ["coords", "layers", "layers/down", "layers/down/counter"])
def test_part_of_a_result_is_never_replaced(output, part):
    write_result(job("network-pairs"), output, overwrite="always")
    assert_refused(
        job(), Address.parse(f"{output.file}::{output.path}/{part}"), "part of", overwrite="always"
    )
    for _ in range(2):
        write_result(job(), f"{output.file}::{output.path}/layer", overwrite="always")


def test_a_newer_format_is_not_replaced(output):
    with h5py.File(output.file, "r+") as file:
        file[output.path].attrs["format_version"] = 3
    assert read_identity(output) is None
    assert_refused(job(), output, "this voxtool")


@pytest.mark.parametrize("content", [b"", b"notes", None])
def test_other_files_need_force(tmp_path, content):
    output = Address(tmp_path / "out.h5")
    assert read_identity(output) is None
    h5py.File(output.file, "w").close() if content is None else output.file.write_bytes(content)
    assert read_identity(output) is None
    assert_refused(job(), output, "force=True")
    write_result(job(), output, overwrite="always")
    assert read_identity(output)


def test_the_input_is_never_replaced(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["scan/coords"] = file["features"] = np.zeros((1, 4))
    (tmp_path / "link.h5").symlink_to("in.h5")
    inputs = [Address(tmp_path / "in.h5", "/scan/coords")]
    for path in "/", "/scan", "/scan/coords", "/features":
        assert_refused(
            job(), Address(tmp_path / "link.h5", path), "the input", inputs=inputs, overwrite="always"
        )
    write_result(job(), Address(tmp_path / "link.h5", "/scan/coords2"), inputs=inputs)


def test_a_name_that_is_not_utf8_is_still_the_same_source(tmp_path):
    for _ in range(2):
        write_result(job(source=source_name("folder/\udce9.bin")), tmp_path / "out.h5")
    assert read_identity(tmp_path / "out.h5").source == "\udce9.bin"


def test_options_text_is_canonical():
    assert options_text({"b": (1, 2), "a": np.int32(3), "c": None}) == options_text({"a": 3, "b": [1, 2]})


def test_a_result_replaces_itself_whether_or_not_its_frames_had_an_index(tmp_path, monkeypatch):
    result = voxtool.network(np.random.default_rng(0).random((64, 40, 4)), preset="second-kitti")
    with monkeypatch.context() as patch:
        patch.setattr(frame_index, "PARTS", ())
        patch.setattr(schema, "SMALL", 2**31)
        voxtool.save(result, path := tmp_path / "out.h5")
    with pytest.raises(FileError, match="holds other values"):
        voxtool.save(replace(result, features=result.features + 1), path)
    voxtool.save(result, path)
    with h5py.File(path) as file:
        assert {"frame_starts", "block_checksums"} < set(file)


@pytest.mark.parametrize("output", ["out.h5", "out.h5::/group"])
@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("voxelize --voxel-size 1", "scan.npy"),
        ("voxelize --voxel-size 1", "scene/coord.npy"),
        ("nonzero", "a.npy"),
    ],
)
def test_a_namesake_needs_force_and_an_edited_input_does_not(tmp_path, monkeypatch, line, name, output):
    def job(folder, x):
        (tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / folder / name, [[x, 0, 0]])
        return line, Path(folder, name.removesuffix("/coord.npy")), "--device cpu -o", output

    monkeypatch.chdir(tmp_path)
    succeed(*job("training", 0.5))
    assert re.search("other data, which was also called .*\n.*--force", refuse(*job("testing", 1.5)))
    succeed(*job("copy", 0.5))
    succeed(*job("testing", 1.5), "--force")
    assert "--force" in refuse(*job("training", 0.5))
    if os.listxattr("out.h5"):
        succeed(*job("testing", 2.5))
    monkeypatch.delattr(os, "getxattr")
    assert "--force" in refuse(*job("testing", 3.5))


@pytest.mark.parametrize("output", ["", "-o {}/scan.h5::/voxels", "-o {}/out/a.h5"])
@pytest.mark.parametrize("has_attributes", [True, False])
def test_an_input_that_moved_with_its_result_may_be_edited(tmp_path, monkeypatch, output, has_attributes):
    def job(folder, x):
        with h5py.File(f"{folder}/scan.h5", "a") as file:
            file.require_dataset("points", (1, 3), float)[:] = x
        return f"voxelize {folder}/scan.h5 --voxel-size 1 --device cpu {output.format(folder)}".strip()

    monkeypatch.chdir(tmp_path)
    if not has_attributes:
        monkeypatch.delattr(os, "setxattr")
    os.makedirs("before/out")
    succeed(job("before", 0.5))
    os.rename("before", "after")
    if "/out/" in output and not os.listxattr("after/out/a.h5"):
        assert "--force" in refuse(job("after", 1.5))
    else:
        succeed(job("after", 1.5))


def test_a_result_that_moved_alone_is_not_replaced_by_a_namesake(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for x, folder in enumerate("ab"):
        os.mkdir(folder)
        np.save(f"{folder}/scan.npy", [[x + 0.5, 0, 0]])
    succeed("voxelize a/scan.npy --voxel-size 1 --device cpu -o a/out.h5")
    os.rename("a/out.h5", "b/out.h5")
    assert "--force" in refuse("voxelize b/scan.npy --voxel-size 1 --device cpu -o b/out.h5")


def test_the_name_of_another_format_needs_force(tmp_path):
    with pytest.raises(voxtool.OptionError, match=r"ends in .PLY.\n.*force=True"):
        voxtool.save(example("conv"), tmp_path / "out.PLY")
    assert not os.listdir(tmp_path)
    voxtool.save(example("conv"), tmp_path / "out.PLY", force=True)
    assert voxtool.load(tmp_path / "out.PLY").kind == "conv"
