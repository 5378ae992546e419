import json
import os
import sys
from dataclasses import asdict, replace

import h5py
import numpy as np
import pytest
import xxhash

import voxtool
from tests.helpers.examples import GRID, NAMES, assert_same, example, flip, needs, small_network, stored_bytes
from voxtool import DataError, FileError, MissingExtraError, OptionError
from voxtool.core.dtypes import DTYPE_NAMES, parse_dtype
from voxtool.store import compression as compression_module
from voxtool.store.results import write_result
from voxtool.store.summary import summarize


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.h5"


@pytest.mark.parametrize("compress", ["none", "gzip", "zstd"])
@pytest.mark.parametrize("name", NAMES)
def test_load_returns_what_was_saved(path, name, compress):
    needs(compress)
    write_result(example(name), path, compress=compress, sync=False)
    loaded = voxtool.load(path)
    assert_same(loaded, example(name))
    write_result(loaded, again := path.with_name("again.h5"), compress=compress, sync=False)
    assert again.read_bytes() == path.read_bytes()


@pytest.mark.parametrize("dtype", DTYPE_NAMES)
def test_features_of_every_dtype(path, backend, dtype):
    if dtype == "bfloat16":
        pytest.importorskip("ml_dtypes")
    result = example("coalesce")
    result = replace(
        result, features=np.arange(len(result.coords) * 6).reshape(-1, 2, 3).astype(parse_dtype(dtype))
    )
    voxtool.save(result.map_arrays(backend.put), path)
    assert_same(voxtool.load(path), result)
    with h5py.File(path) as file:
        expected = ("uint16", {"dtype": "bfloat16"}) if dtype == "bfloat16" else (dtype, {})
        assert (file["features"].dtype, dict(file["features"].attrs)) == expected


def test_text_batch_ids(path):
    result = replace(example("conv"), batch_ids=np.array(["ü", "two"]))
    voxtool.save(result, path)
    assert voxtool.load(path).batch_ids.tolist() == ["ü", "two"]


@pytest.mark.parametrize("compress", ["none", "gzip"])
@pytest.mark.parametrize("layout", ["pairs", "paddle", "spconv", "table"])
def test_bytes_do_not_depend_on_device_or_sharing(tmp_path, backend, layout, compress):
    network = small_network(backend.put(example("network-pairs").coords), layout)
    voxtool.save(network, tmp_path / "a.h5", compress=compress)
    host = example(f"network-{layout}")
    copies = {layer: layer.map_arrays(lambda array: array.copy("F")) for layer in host.layers.values()}
    unshared = replace(host, layers={name: copies[layer] for name, layer in host.layers.items()})
    write_result(unshared, tmp_path / "b.h5", compress=compress, threads=1)
    assert (tmp_path / "a.h5").read_bytes() == (tmp_path / "b.h5").read_bytes()


def test_a_rulebook_as_plain_h5py_sees_it(path):
    book = example("rulebook-with-all")
    voxtool.save(replace(book, attrs={"source": "in.h5::/coords", "skipped": None}), path)
    with h5py.File(path) as file:
        attrs = {name: np.asarray(value).tolist() for name, value in file.attrs.items()}
        of_attributes = json.loads(attrs.pop("attribute_checksums"))
        texts = {
            name: value if isinstance(value, str) else json.dumps(value) for name, value in attrs.items()
        }
        assert of_attributes["."] == {
            name: xxhash.xxh3_64_hexdigest(text.encode()) for name, text in texts.items()
        }
        checksums = json.loads(attrs.pop("checksums"))
        assert attrs == {
            **{"format": "voxtool", "format_version": 1, "kind": "rulebook", "compression": "none"},
            **{
                "generator": f"voxtool {voxtool.__version__}",
                "source": "in.h5::/coords",
                "source_checksum": "",
            },
            **{"kernel": [3, 3, 3], "stride": [2, 1, 2], "padding": [1, 1, 1], "dilation": [1, 1, 1]},
            **{"output_padding": [0, 0, 0], "mode": "regular", "layout": "pairs"},
        }
        names = {
            "coords",
            "out_indices",
            "rulebook",
            "counter",
            "offsets",
            "features",
            "inverse",
            "batch_ids",
        }
        assert set(file) == names
        assert checksums == {name: xxhash.xxh3_64_hexdigest(file[name][:].tobytes()) for name in names}
        for name, grid in ("coords", GRID), ("out_indices", book.out_shape):
            assert (tuple(file[name].attrs["spatial_shape"]), file[name].attrs["batch_size"]) == (grid, 2)


def test_repeated_arrays_are_hard_links_and_load_shared(path):
    voxtool.save(example("network-pairs"), path)
    with h5py.File(path) as file:
        assert list(file.attrs["layers"]) == ["subm", "down", "down_inverse", "again"]
        for name in "subm/coords", "subm/out_indices", "down/coords", "down_inverse/out_indices":
            assert file[f"layers/{name}"] == file["coords"]
        assert file["layers/down_inverse/coords"] == file["layers/down/out_indices"] != file["coords"]
    loaded = voxtool.load(path)
    assert loaded.layers["again"] is loaded.layers["subm"]
    assert loaded.layers["subm"].out_indices is loaded.coords
    assert_same(voxtool.load(f"{path}::/layers/down"), loaded.layers["down"])


def test_equal_rows_on_different_grids_are_not_linked(path):
    book = voxtool.rulebook(np.int32([[0, 0], [0, 1]]), 9, kernel=2)
    assert np.array_equal(book.coords, book.out_indices)
    voxtool.save(book, path)
    assert_same(voxtool.load(path), book)


def test_a_group_in_a_new_file_is_found(path):
    voxtool.save(example("conv"), f"{path}::/deep/er")
    assert_same(voxtool.load(path), example("conv"))
    voxtool.save(example("triu"), f"{path}::/other")
    with pytest.raises(FileError, match="2 results: /deep/er, /other"):
        voxtool.load(path)
    with pytest.raises(FileError, match="no /absent"):
        voxtool.load(f"{path}::/absent")
    with pytest.raises(FileError, match="holds no voxtool result"):
        voxtool.load(f"{path}::/other/indices")


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda file: file.attrs.modify("format_version", 3), "format version 3.*\nUpgrade"),
        (lambda file: file.attrs.modify("kind", "octree"), "'octree'.*\nUpgrade"),
        (lambda file: file.attrs.modify("format", "other"), "no voxtool result"),
        (lambda file: file.attrs.modify("checksums", "[1"), "no valid checksums"),
        (lambda file: file.attrs.modify("layout", "new"), "lacks a known layout"),
        (lambda file: file.attrs.create("layout", [1, 2]), "lacks a known layout"),
        (lambda file: file.attrs.pop("kernel"), "lacks kernel"),
        (lambda file: file["coords"].attrs.pop("batch_size"), "lacks batch_size"),
        (lambda file: file.__delitem__("rulebook"), "lacks the dataset rulebook"),
    ],
)
def test_load_explains_an_edited_file(path, edit, words):
    voxtool.save(example("regular-pairs"), path)
    with h5py.File(path, "r+") as file:
        edit(file)
    with pytest.raises(FileError, match=rf"out\.h5: .*{words}"):
        voxtool.load(path)


def test_load_notices_a_flipped_bit(path):
    voxtool.save(example("regular-pairs"), path)
    flip(path, stored_bytes(path)["rulebook"][-1])
    with pytest.raises(FileError, match="/rulebook does not match its checksum"):
        voxtool.load(path)


def test_what_cannot_be_saved_leaves_no_file(path, monkeypatch):
    book, network = example("regular-pairs"), example("network-pairs")
    for bad in (
        book.coords,
        replace(book, features=[1, 2]),
        replace(book, features=np.array([None])),
        replace(book, attrs={"ragged": [1, [2]]}),
        replace(book, attrs={"mixed": [1, "a"]}),
        replace(book, attrs={1: 1}),
        replace(network, layers={"a/b": book}),
    ):
        with pytest.raises(DataError):
            voxtool.save(bad, path)
    with pytest.raises(OptionError, match="none, gzip, zstd"):
        voxtool.save(book, path, compress="lzf")
    monkeypatch.setitem(sys.modules, "zstandard", None)
    monkeypatch.delattr(compression_module._per_thread, "zstd", raising=False)
    with pytest.raises(MissingExtraError, match="'compress' extra"):
        voxtool.save(book, path, compress="zstd")
    assert not os.listdir(path.parent)


def test_summary(path):
    network = example("network-table")
    voxtool.save(network, f"{path}::/net", compress="gzip")
    (summary,) = summarize(path)
    assert (summary.path, summary.kind, list(summary.layers)) == ("/net", "network", list(network.layers))
    layer, book = summary.layers["down"], network.layers["down"]
    assert (layer.num_pairs, layer.attrs["kernel"]) == (book.num_pairs, [2, 2, 2])
    table = next(dataset for dataset in layer.datasets if dataset.name == "pair_fwd")
    assert (table.shape, table.dtype, table.compression) == (book.pair_fwd.shape, "int32", "gzip")
    assert 0 < table.stored_bytes < book.pair_fwd.nbytes
    json.dumps(asdict(summary))
    h5py.File(path, "w").close()
    assert summarize(path) == []


def test_arguments_of_the_wrong_kind_get_clear_errors(tmp_path):
    result, path = example("coalesce"), tmp_path / "out.h5"
    with pytest.raises(DataError, match="str is not a result"):
        voxtool.save(str(path), result)
    with pytest.raises(OptionError, match="does not name a file"):
        voxtool.load(None)
    with pytest.raises(OptionError, match="not UTF-8"):
        voxtool.save(result, f"{path}::/caf\udce9")
    voxtool.save(result, os.fsencode(path))
    assert voxtool.load(os.fsencode(path)).kind == "coalesce"
