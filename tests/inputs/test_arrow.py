"""Parquet and Arrow files, and data frames in memory."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

import voxtool
from tests.helpers.making import POINTS, refusal, same, text
from tests.helpers.optional import OnFirstUse

pa, feather, parquet = map(OnFirstUse, ("pyarrow", "pyarrow.feather", "pyarrow.parquet"))
pandas = OnFirstUse("pandas")
AXES = dict(zip("xyz", POINTS.T, strict=False))
COLOURS = (np.arange(280) % 251).astype("u1").reshape(70, 4)


def write_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as stream:
        stream.write_table(table, max_chunksize=32)


WRITERS = {
    "in.parquet": lambda table, path: parquet.write_table(table, path, row_group_size=32),
    "in.feather": lambda table, path: feather.write_feather(table, path, chunksize=32),
    "in.arrow": write_stream,
}


@pytest.fixture(params=WRITERS)
def save(request):
    def write(columns):
        WRITERS[request.param](pa.table(columns), request.param)
        return request.param

    return write


def test_an_argoverse_sweep(save):
    sweep, offsets = {name: values.astype("f2") for name, values in AXES.items()}, np.arange(70) * 10_000_003
    name = save(sweep | {"intensity": COLOURS[:, 0], "offset_ns": offsets.astype("i4")})
    found = voxtool.read(name)
    same(found.points, np.c_[POINTS[:, :3], COLOURS[:, 0], offsets])
    assert found.precision == "float32"
    Path(name).write_bytes(Path(name).read_bytes()[:-40])
    assert ("damaged" if name == "in.arrow" else "truncated") in refusal(name, True)


def test_times_names_and_nulls(save):
    name = save(
        {
            "xyz": pa.array([[0.5, 1, 2], [3, 4, 5]], pa.list_(pa.float32(), 3)),
            "scan": pa.array(["b", "a"]).dictionary_encode(),
            "time": pa.array([2**60 + 1, 2**60], pa.timestamp("ns")),
            "ring": pa.array([None, 7], pa.uint8()),
            "tags": [[1], [2, 3]],
            "__index_level_0__": [8, 9],
        }
    )
    found = voxtool.read(name, batch_column="time")
    same(found.points, [[0.5, 1, 2, np.nan], [3, 4, 5, 7]])
    assert found.batch_ids.tolist() == [2**60, 2**60 + 1]
    assert "tags left out" in found.description
    assert voxtool.frames(name, batch_column="scan", features="")[0].points.tolist() == [[3, 4, 5]]
    assert "nan in row 0" in refusal(name, True, labels="ring")


def tensor(values, **options):
    storage = pa.array(values.reshape(70, 4).tolist(), pa.list_(pa.uint8(), 4))
    return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.uint8(), [2, 2], **options), storage)


SQUARES = COLOURS.reshape(70, 2, 2)
LISTS = {
    "list": lambda: pa.array(COLOURS.tolist()),
    "large": lambda: pa.array(COLOURS.tolist(), pa.large_list(pa.uint8())),
    "fixed": lambda: pa.array(COLOURS.tolist(), pa.list_(pa.uint8(), 4)),
    "view": lambda: pa.array(COLOURS.tolist(), pa.list_view(pa.uint8())),
    "large view": lambda: pa.array(COLOURS.tolist(), pa.large_list_view(pa.uint8())),
    "nested": lambda: pa.array(SQUARES.tolist()),
    "tensor": lambda: tensor(SQUARES),
    "permuted tensor": lambda: tensor(SQUARES.transpose(0, 2, 1), permutation=[1, 0]),
    "struct": lambda: pa.StructArray.from_arrays(list(COLOURS.T.copy()), list("rgba")),
    "dictionary": lambda: pa.FixedSizeListArray.from_arrays(pa.array(COLOURS.ravel()).dictionary_encode(), 4),
}


@pytest.mark.parametrize("kind", LISTS)
def test_every_kind_of_list_is_a_feature(save, kind):
    table = pa.table(AXES | {"colour": LISTS[kind]()})
    expected = np.c_[POINTS[:, :3], COLOURS]
    same(voxtool.read(table.slice(3)).points, expected[3:])
    try:
        name = save(table)
    except pa.ArrowNotImplementedError:
        pytest.skip("this pyarrow cannot write that type to Parquet")
    same(voxtool.read(name).points, expected)


@pytest.mark.parametrize("kind", ["string_view", "large_string", "binary", "binary_view"])
@pytest.mark.parametrize("encoded", [False, True])
def test_every_kind_of_text_names_frames(kind, encoded):
    names = pa.array(["b", "a"], getattr(pa, kind)())
    numbers = pa.array(np.arange(70) // 40)
    column = (
        pa.DictionaryArray.from_arrays(numbers, names)
        if encoded
        else pa.array(["b"] * 40 + ["a"] * 30, names.type)
    )
    write_stream(pa.table(AXES | {"scan": column}), "in.arrow")
    found = voxtool.read("in.arrow", batch_column="scan")
    same(found.batch_ids, [b"a", b"b"])
    same(found.batch, np.arange(70) < 40)


def test_a_run_end_encoded_column():
    ring = pa.RunEndEncodedArray.from_arrays([40, 70], [5, 6])
    same(voxtool.read(pa.table(AXES | {"ring": ring})).points[:, 3], 5 + np.arange(70) // 40)


def test_a_null_list_is_missing_and_a_short_one_is_refused(save):
    colours = COLOURS.tolist()
    found = voxtool.read(save(AXES | {"colour": [None, *colours[1:]]}))
    same(found.points[:, 3:], np.r_[[[np.nan] * 4], COLOURS[1:]])
    name = save(AXES | {"colour": [*colours[:-1], [1, 2]]})
    assert "colour has 2 values in row 69, and 4 in most" in refusal(name, True)
    same(voxtool.read(name, features="").points, POINTS[:, :3])


@pytest.mark.parametrize("cut", [35, 3])
@pytest.mark.parametrize("form", ["columns", "rows", "flat"])
def test_a_frame_in_each_row(save, form, cut):
    frames = np.split(POINTS, [cut])
    columns = {
        "columns": {name: [frame[:, at].tolist() for frame in frames] for at, name in enumerate("xyzi")},
        "rows": {"points": [frame.tolist() for frame in frames]},
        "flat": {"points": [frame.ravel().tolist() for frame in frames]},
    }
    name, options = save(columns[form]), {"width": 4} if form == "flat" else {}
    found = voxtool.read(name, **options)
    same(found.points, POINTS)
    same(found.batch, np.arange(70) >= cut)
    same(voxtool.frames(name, **options)[1].points, frames[1])
    if form == "flat" and cut == 35:
        assert "--width" in refusal(name, True)


def test_coordinates_in_a_struct(save):
    position = pa.StructArray.from_arrays([axis.copy() for axis in AXES.values()], list("xyz"))
    same(voxtool.read(save({"i": POINTS[:, 3], "position": position})).points, POINTS)


def test_an_index_is_a_feature_only_by_name(save):
    table = pa.table(AXES | {"row": np.arange(700, 770), "i": POINTS[:, 3]})
    name = save(
        table.replace_schema_metadata({"pandas": json.dumps({"index_columns": ["row"], "columns": []})})
    )
    same(voxtool.read(name).points, POINTS)
    same(voxtool.read(name, features="row").points[:, 3], np.arange(700, 770))


def test_a_pandas_data_frame():
    pytest.importorskip("pyarrow")
    frame = pandas.DataFrame(POINTS, columns=list("xyzi"), index=pandas.Index(np.arange(70) ** 2, name="id"))
    for each in (frame, frame.set_index(["x", "y"], append=True), frame.rename_axis(None).reset_index()):
        same(voxtool.read(each).points, POINTS)
    same(voxtool.read(frame, labels="id").labels, np.arange(70) ** 2)
    with pytest.raises(voxtool.DataError, match="data frame: It cannot be made an Arrow table"):
        voxtool.read(frame.assign(mixed=[1, "a"] * 35))


def test_streams_that_were_joined_are_all_read():
    write_stream(pa.table(AXES), "in.arrow")
    text(Path("in.arrow").read_bytes() * 2, "in.arrow")
    same(voxtool.read("in.arrow").points, np.tile(POINTS[:, :3], (2, 1)))


def test_a_parquet_page_with_a_wrong_checksum():
    options = {"use_dictionary": False, "write_statistics": False, "compression": "none"}
    parquet.write_table(pa.table(AXES), "in.parquet", write_page_checksum=True, **options)
    same(voxtool.read("in.parquet").points, POINTS[:, :3])
    text(Path("in.parquet").read_bytes().replace(AXES["x"][:3].tobytes(), bytes(12)), "in.parquet")
    assert "checksum" in refusal("in.parquet", True)


def test_parquet_without_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "'formats' extra" in refusal(text(b"PAR1" + bytes(40), "in.parquet"))
