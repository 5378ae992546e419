"""Delimited text, as people save it."""

import random
from itertools import product

import numpy as np
import pytest

import voxtool
from tests.helpers.making import read, read_with_warnings, refusal, same, text
from tests.helpers.spellings import PLAIN, ROWS, SPELLINGS
from voxtool.core.errors import DataError, OptionError
from voxtool.inputs.formats import text_parsers, text_rows


@pytest.fixture(params=["one block", "many blocks", "pyarrow"], autouse=True)
def _in_every_way_of_parsing(request, monkeypatch):
    if request.param == "many blocks":
        monkeypatch.setattr(text_rows, "_BLOCK_CHARS", 7)
    if request.param == "pyarrow":
        pytest.importorskip("pyarrow")
        monkeypatch.setattr(text_parsers, "_PYARROW_CHARS", 0)


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_points(name):
    same(read(text(SPELLINGS[name]), as_points=True).coords, ROWS)


@pytest.mark.parametrize("header", ["", "x,y,z\n", "Title\n\n# note\nx,y,z\n"])
@pytest.mark.parametrize("at", [0, 1, 249, 299])
@pytest.mark.parametrize(
    "bad", ["abc,2,3", "1,2.5.1,3", "1,,3", "#REF!,2,3", "1,2", "1,2,3,4", "1,2,3 m", '1,"2,3']
)
def test_a_bad_row_is_reported_with_its_line(header, at, bad):
    lines = [f"{index}.5,2,3" for index in range(300)]
    lines[at] = bad
    line = header.count("\n") + at + 1
    assert f": Line {line}" in refusal(text(header + "\n".join(lines)), as_points=True)


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        ("x;y;z\n1,5;2,5;3,5\n1.5;2,5;3,5\n", "Line 3, field 1: '1.5'"),
        ("x\ty\tz\n1,234\t1\t1\n999\t1\t1\n", "fraction or a number of thousands"),
        ("x;y;z\n1.234;1;1\n999;1;1\n", "fraction or a number of thousands"),
        ("x,y,z\n1,5,2,5,3,5\n", "Line 2 has 6 values, not 3"),
        ("x,y,z\n1,2\n4,5\n", "Line 2 has 2 values, not 3"),
        ("(1.5, 2, 3, 4, 5)\n(6.5, 7, 8, 9, 0)\n", "Line 1, field 1"),
        ("1;2;3\n4,5,6\n7,8,9\n1,1,1\n", "Line 1 has 1 value,"),
        ("x,y,z\n1m,2m,3m\n4,5,6\n7,8,9\n", "Line 2"),
        ("x,y,z\n1,2,3\n4,5,six\n7,8,nine\n", "Line 3, field 3: 'six'"),
        ("1-,2,3\n4-,5-,6-\n7,8,9\n1,1,1\n", "Line 1, field 1"),
        ("1,2,3\n4;5;6\n7;8;9\n1;1;1\n", "Line 1 has 1 value,"),
        ("3\n1 2 3\n4 5 6\n", "announces 3 rows"),
        ("# GPS time x y z\n9 1 2 3\n", "Line 1 has 5 names for 4 columns"),
        ("# time x y z\n9 1 2 3 7\n", "Line 1 has 4 names for 5 columns"),
        ("# order z y x\n1 2 3\n", "Line 1 has 4 names for 3 columns"),
        (" x y z\n5 1 2 3\n6 1 2 3\n", "Line 2 has 4 values, not 3"),
        ("x,y,x\n1,2,3\n", "2 columns called x"),
        ("east,north,up\n1,2,3\n", "--columns"),
        ('x,y,z,note\n1,2,3,"open\n4,5,6,shut\n', "Line 2"),
        ("Just some words.\nAnd more.\n", "no rows of numbers"),
        (PLAIN + "Total,5.5,\n", "Line 4"),
    ],
)
def test_unclear_text_is_refused(contents, words):
    assert words in refusal(text(contents), as_points=True)


def test_random_tables_come_back_whole():
    for seed in range(300):
        rng = random.Random(seed)
        delimiter, mark = rng.choice([(",", "."), (", ", "."), *product(";\t ", ".,")])
        style, scale = rng.choice(["{:.0f}", "{:.1f}", "{:.3f}", "{:.6e}", "{:g}"]), 10 ** rng.randrange(7)
        rows = [
            [style.format(rng.uniform(-scale, scale)) for _ in range(4)] for _ in range(rng.choice([1, 2, 9]))
        ]
        lines = [delimiter.join(row).replace(".", mark) for row in rows]
        above = rng.choice([[], ["# scan 7"], ["Scan"]]) + rng.choice([[], [delimiter.join("xyzi")]])
        try:
            found = read(text("\n".join(above + lines)), as_points=True).coords
        except DataError as error:
            assert "thousands" in str(error), seed  # noqa: PT017
        else:
            assert found.tolist() == [list(map(float, row)) for row in rows], seed


def test_columns_by_name():
    contents = "# east north up\n3 1 2\n"
    same(read(text(contents), columns=("north", "up", "east")).coords, [[0, 1, 2, 3]])


def test_a_late_decimal_comma():
    found = read(text("1;2;3\n" * 300 + "1,5;2;3\n"), as_points=True)
    assert (found.coords[-1, 0], "decimal commas" in found.description) == (1.5, True)


def test_a_fault_matters_only_in_a_column_that_is_used():
    contents = "x,y,z,a,b\n1,2,3,,1\n4,5,6,7,oops\n7,8,9,NA,1\n"
    assert len(read(text(contents)).coords) == 3
    assert "Line 3, field 5" in refusal("in.csv", as_points=True)
    same(read(text(contents.replace("oops", "1")), as_points=True).coords[:, 3], [np.nan, 7, np.nan])


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("gap", ["", "NA", "#N/A", "-", "null"])
@pytest.mark.parametrize("padding", [0, 2])
def test_missing_values_need_no_close_look(delimiter, gap, padding, monkeypatch):
    monkeypatch.delattr(text_rows.TextRows, "_parse_closely")
    values = np.arange(1, 71).reshape(10, 7) / -4
    values[[2, 5, 5, 5, 9], [0, 4, 5, 6, 6]] = values[1, 4] = np.nan
    rows = [[gap if np.isnan(value) else str(value) for value in row] for row in values]
    rows[1][4] = "nan"
    text("\n".join(delimiter.join(row + [""] * padding) for row in [list("axyzbcd"), *rows]))
    same(read("in.csv", as_points=True).coords, values[:, [1, 2, 3, 0, 4, 5, 6]])
    same(read("in.csv", as_points=True, columns=("x", "y", "b")).coords[:, 2], values[:, 4])


@pytest.mark.parametrize("gap", ["", "NA", "nan"])
def test_a_point_without_a_coordinate_is_dropped_and_counted(gap):
    name = text(f"x,y,z,i\n{gap},{gap},{gap},1\n0.5,1.5,2.5,2\n3.5,{gap},4.5,3\n")
    voxels = voxtool.voxelize(voxtool.read(name), 1)
    assert (voxels.not_finite, voxels.inverse.tolist(), voxels.features[0, 3]) == (2, [-1, 0, -1], 2)


def test_a_gap_is_an_error_among_voxels_and_without_a_header():
    assert "Line 3, field 2" in refusal(text("x,y,z\n1,2,3\n4,,6\n"))
    assert "Line 2, field 2" in refusal(text("1.5,2.5,3.5\n4.5,,6.5\n"), as_points=True)


def test_long_numbers_are_rounded_as_python_rounds_them():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(300, 3)) * 10.0 ** rng.integers(-320, 300, (300, 3))
    same(read(text("".join(f"{x},{y:.25e},{z}\n" for x, y, z in values)), as_points=True).coords, values)


def test_a_column_that_starts_empty():
    contents = "x,y,z,a,note,never\n" + "1.5,2,3,,,\n" * 300 + "1.5,2,3,7,tree,\n"
    found = read(text(contents), as_points=True)
    assert found.feature_names == ["x", "y", "z", "a"]
    same(found.coords[-2:, 3], [np.nan, 7])


@pytest.mark.parametrize(
    ("last", "count"), [("Total,6,9,12", 3), ("D,6,9,12", 4), ("Total station,6,9,1", 4), ("Total,4,5,6", 4)]
)
def test_a_row_of_totals_is_no_point(last, count):
    name = text(f"name,x,y,z\nA,1,2,3\nB,2,3,4\nC,3,4,5\n{last}\n")
    assert len(read(name, as_points=True, batch_column="name").coords) == count


def test_frames_named_by_text_or_by_long_integers():
    text(f"x,y,scan,time\n1,2,b\xe9,{2**60 + 1}\n3,4,a,{2**60}\n")
    same(read("in.csv", batch_column="scan").batch_ids, [b"a", "b\xe9".encode()])
    found = read("in.csv", batch_column="time")
    assert (found.batch_ids.tolist(), found.coords[:, 0].tolist()) == ([2**60, 2**60 + 1], [1, 0])


def test_small_files():
    assert read(text("x,y,z\n")).coords.shape == (0, 4)
    same(read(text("0,1,2\n3,4,5\n"), header=False).coords, [[0, 0, 1, 2], [0, 3, 4, 5]])
    same(read(text("2\n0\n1\n")).coords, [[0, 2], [0, 0], [0, 1]])
    same(read(text("1,5\n2,7\n")).coords, [[0, 1, 5], [0, 2, 7]])
    same(read(text("x,y,z,450,550,650\n1,2,3,4,5,6\n")).coords, [[0, 1, 2, 3]])


def test_column_numbers_overrule_a_comment_that_does_not_fit():
    found = read(text("# GPS time x y z\n9 1 2 3\n"), as_points=True, columns=("1", "2", "3"))
    same(found.coords, [[1, 2, 3, 9]])


def test_a_named_encoding_overrules_the_detected_one():
    text("東,北,高さ\n1,2,3\n".encode("shift_jis"))
    assert "no column 東" in refusal("in.csv", columns=("東", "北"))
    same(read("in.csv", columns=("北", "東"), encoding="shift_jis").coords, [[0, 2, 1]])
    with pytest.raises(OptionError, match="encoding='klingon' is not valid"):
        read("in.csv", encoding="klingon")


def test_utf_16_without_a_mark_must_be_named():
    assert "--encoding" in refusal(text(PLAIN.encode("utf-16-be")), as_points=True)
    same(read("in.csv", as_points=True, encoding="utf-16-be").coords, ROWS)


@pytest.mark.parametrize(
    ("contents", "options", "first"),
    [
        ("289 814,150;4 320 971,500;170,250\n", {}, [289814.15, 4320971.5, 170.25]),
        ("289 814.150;4'320'971.500;170.250\n", {}, [289814.15, 4320971.5, 170.25]),
        ("1,234;2,345;3,456\n" * 300 + "0,125;1,000;1,000\n", {}, [1.234, 2.345, 3.456]),
        ("289\xa0814.15 4\u202f320\u202f971.5 170.25\n", {}, [289814.15, 4320971.5, 170.25]),
        ("289\xa0814.5\xa0170\n", {}, [289, 814.5, 170]),
        ("289 814.15\t4 320 971.5\t170.25\troad\n", {}, [289814.15, 4320971.5, 170.25]),
        ("X,Y,Z,i\n289 865.928,4 321 019.909,209.905,159\n", {}, [289865.928, 4321019.909, 209.905, 159]),
        ('"2.920,25",2.463,"612,5"\n', {}, [2920.25, 2463, 612.5]),
        ("x,y,z,tag\n1.5,2.5,3.1,#INDOOR\n4.5,2.5,1,#INFRA\n", {}, [1.5, 2.5, 3.1]),
        (b"\xef\xbb\xbf1.5,2.5,3.5,\xff\n4.5,5.5,6.5,a\n7.5,5.5,6.5,a\n", {}, [1.5, 2.5, 3.5]),
        ("1.234 2.345 3.456\n", {}, [1.234, 2.345, 3.456]),
        ("1.234,2.345,3.456,7\n0,0,0,9\n", {}, [1.234, 2.345, 3.456, 7]),
        ("1.151,432,-1.293\n987,1.020,15\n" * 200 + "1.5,2,3\n", {}, [1.151, 432, -1.293]),
        ("1.151,432,-1.293\n987,1.020,15\n", {"decimal": ","}, [1151, 432, -1293]),
        ("1.151,432,-1.293\n987,1.020,15\n", {"decimal": "."}, [1.151, 432, -1.293]),
        ("101,002,003,004\n001,002,003,004\n", {}, [101, 2, 3, 4]),
        ("1,25,2,05\n", {"delimiter": ","}, [1, 25, 2, 5]),
        ("# px py pz nx ny nz\n1.5 2 3 0 0 1\n", {}, [1.5, 2, 3, 0, 0, 1]),
        ("# east north up nx ny nz\n1.5 2 3 0 0 1\n", {}, [1.5, 2, 3, 0, 0, 1]),
        ('"1,234","2,345","3,456"\n', {"decimal": "."}, [1234, 2345, 3456]),
        ('"1,234","2,345","3,456"\n', {"decimal": ","}, [1.234, 2.345, 3.456]),
        ("1.234;999;1.000.000,5\n", {"decimal": ","}, [1234, 999, 1000000.5]),
        ("1,5 2,5 3,5\n", {"delimiter": "space"}, [1.5, 2.5, 3.5]),
        ("1.5:2:3\n", {"delimiter": ":"}, [1.5, 2, 3]),
        ("1 234\t5\t6\n", {"delimiter": "tab"}, [1234, 5, 6]),
        ("0 1 2\n0.5 1.5 2.5\n", {"header": False}, [0, 1, 2]),
        ("0 1 2\n3 4 5\n", {"header": True}, [3, 4, 5]),
        ("450 550 650.5\n3 4 5\n", {"header": True}, [3, 4, 5]),
        ("Scan\nz y x\n3 4 5\n", {"header": True}, [5, 4, 3]),
        ("# z y x\n3 4 5\n", {"header": False}, [3, 4, 5]),
        ("0,1,2\n0.5488135,1.5,2.5\n", {}, [0.5488135, 1.5, 2.5]),
        ("tree 7\t10.5\t20.5\t1.5\ntree 3\t11.5\t21.5\t2.5\n", {}, [10.5, 20.5, 1.5]),
        ("10.5\t20.5\t1.5\tplot 7 of 9\n", {}, [10.5, 20.5, 1.5]),
        ("7 Oak Street\t10.5\t20.5\t1.5\n", {}, [10.5, 20.5, 1.5]),
        ("tree 7 ; 10.5 ; 20.5 ; 1.5\n", {}, [10.5, 20.5, 1.5]),
        ("tree 7 | 10.5 | 20.5 | 1.5\n", {}, [10.5, 20.5, 1.5]),
        ("tree 7, 10.5, 20.5, 1.5\n", {}, [10.5, 20.5, 1.5]),
        ("id\tx\ty\tz\n12 7\t10.5\t20.5\t1.5\n", {}, [10.5, 20.5, 1.5]),
        ("10.5 20.5 1.5\t255\t0\t0\n", {}, [10.5, 20.5, 1.5, 255, 0, 0]),
        ("10.5 20.5 1.5\ttree\n", {}, [10.5, 20.5, 1.5]),
        ("P1 1 2 3 4\nP2 1 2 3 4\n", {"columns": ("1", "2", "3")}, [1, 2, 3, 4]),
        ("Unnamed: 0,x,y,z,i\n7,1.5,2,3,4\n", {}, [1.5, 2, 3, 4]),
        ("index,x,y,z,i\n7,1.5,2,3,4\n", {}, [1.5, 2, 3, 4]),
        ("index,x,y,z,i\n7,1.5,2,3,4\n", {"features": "index"}, [1.5, 2, 3, 7]),
    ],
)
def test_what_the_values_or_the_options_settle_is_read_in_silence(contents, options, first):
    found, warnings = read_with_warnings(text(contents), as_points=True, **options)
    assert (found.coords[0].tolist(), warnings) == (first, "")


def lines(line, numbers=range(1, 9)):
    return "".join(line.format(number, number * number) + "\n" for number in numbers)


LATER = {"columns": ("1", "2", "3"), "features": ""}


@pytest.mark.parametrize(
    ("contents", "words", "options", "first"),
    [
        ("1,234;2,345;3,456\n", "--decimal . for thousands", {"decimal": "."}, [1234, 2345, 3456]),
        ("5,949 1,200 3,310\n", "--decimal , for a fraction", {"decimal": ","}, [5.949, 1.2, 3.31]),
        ("1.234;2.345;3.456\n", "--decimal , for thousands", {"decimal": ","}, [1234, 2345, 3456]),
        ("1.200\t2\t3\n999\t2\t3\n", "--decimal , for thousands", {"decimal": ","}, [1200, 2, 3]),
        ("1.151,432,-1.293\n", "--decimal , for thousands", {"decimal": ","}, [1151, 432, -1293]),
        ("1.151 432 -1.293\n987 1.020 15\n", "--decimal . for a", {"decimal": "."}, [1.151, 432, -1.293]),
        ("0 1 2\n0.5 1.5 2.5\n", "--header or --no-header", {"header": True}, [0.5, 1.5, 2.5]),
        ("0,1,2\n3,4,5\n", "--header or --no-header", {"header": False}, [0, 1, 2]),
        (lines("{},.5,2,3"), "--columns 1,2,3 or --columns 0,1,2", LATER, [0.5, 2, 3]),
        (lines("{},.5,2,3"), "--columns 1,2,3", {"labels": "0"}, [0.5, 2, 3]),
        (lines("100{1},.5,2,3,TOP"), "--columns 1,2,3", LATER, [0.5, 2, 3]),
        (lines("{} .5 2.5 3.5", [7, 3]), "--columns 1,2,3", LATER, [0.5, 2.5, 3.5]),
        (lines("{} {} 2 3", range(20)), "--columns 1,2,3", LATER, [0, 2, 3]),
        (lines("130503110{}.17 .5 2 3"), "--columns 1,2,3", LATER, [0.5, 2, 3]),
        (lines("tree {} .5 2 3"), "--columns 2,3,4 or", {"columns": ("2", "3", "4")}, [0.5, 2, 3, 1]),
        ("# timestamp tx ty tz\n9.5 1 2 3\n", "--columns 1,2,3", LATER, [1, 2, 3]),
        (
            "%time,id,f.x,f.y,f.z\n9,8,1,2,3\n",
            "--columns 2,3,4",
            {"columns": ("2", "3", "4")},
            [1, 2, 3, 9, 8],
        ),
        ("1,25,2,05,3,75\n", "Line 1: '2,05' could be one", {"delimiter": ","}, [1, 25, 2, 5, 3, 75]),
        ("9,814.5,7.5,8\n9,020.5,7.5,8\n", "Line 2: '9,020.5'", {"delimiter": ","}, [9, 814.5, 7.5, 8]),
        ("12 7\t10.5\t20.5\t1.5\n", "--delimiter tab, or", {"delimiter": "tab"}, [10.5, 20.5, 1.5]),
        ("1\n1 2 3 -9\n2\n" + "4 5 6 -9 7 7 7\n" * 2, "first 4 values", {"features": "3"}, [1, 2, 3, -9]),
        (
            "2\n" + "1 2 3 -9 7 7 7\n" * 2 + "9\n" + "4 5 6\n" * 9,
            "--features ''",
            {"features": ""},
            [1, 2, 3],
        ),
    ],
)
def test_a_guess_is_refused_until_an_option_settles_it(contents, words, options, first):
    assert words in refusal(text(contents), as_points=True)
    found, warnings = read_with_warnings("in.csv", as_points=True, **options)
    assert (found.coords[0].tolist(), warnings) == (first, "")


def test_what_is_unclear_as_coordinates_can_still_be_features():
    text(lines("{},.5,2,3"), "features.csv")
    found = read(text("1.5 2 3\n" * 8), as_points=True, features="features.csv")
    assert found.coords[-1].tolist() == [1.5, 2, 3, 8, 0.5, 2, 3]


def test_rows_past_a_count_of_its_own_are_all_read():
    found, warnings = read_with_warnings(text("1\n1 2 3\n4 5 6\n"), as_points=True)
    assert (len(found.coords), "announces 1 rows, but it has 2" in warnings) == (2, True)


@pytest.mark.parametrize(
    ("contents", "options", "words"),
    [
        ('x,y,z\n"1,234","2,345","3,456"\n', {}, "Line 2: '1,234' could be a fraction"),
        ("1 234.5;2.5;3.5\n" * 300 + "289 814,150;2.5;3.5\n", {}, "Line 301, field 1"),
        ("1,234.5;2.5;3.5\n" * 300 + "0,125;2.5;3.5\n", {}, "Line 301, field 1"),
        ("1 234,5;2,5;3,5\n" * 300 + "1.234;2,5;3,5\n", {}, "or give the --decimal mark"),
        ("1.5;2.5;3.5\n", {"decimal": ","}, "Line 1, field 1"),
        ("x y z\n1 2 3\n1 2 3\n", {"header": False}, "Line 1, field 1"),
    ],
)
def test_marks_are_never_dropped_from_a_number_that_they_do_not_group(contents, options, words):
    assert words in refusal(text(contents), as_points=True, **options)


@pytest.mark.parametrize(("rows", "line"), [("1 2 3 9\n1 2 3 9\n1 2 3", 4), ("1 2 3 9\n2 3 9\n1 2 3 9\n", 3)])
def test_a_short_row_inside_a_counted_scan_is_refused(rows, line):
    assert f"Line {line} has 3 values, not 4" in refusal(text("3\n" + rows, "in.pts"), as_points=True)


def test_a_row_that_equals_a_header_of_numbers_is_kept():
    assert len(read(text("0,1,2\n3,4,5\n0,1,2\n"), header=True).coords) == 2


@pytest.mark.parametrize("bad", [b"\x100", b"9\x81", b"\xff", b"9\x009", b"n/a"])
@pytest.mark.parametrize("header", [b"", b"x y z r g\n"])
@pytest.mark.parametrize("every", [False, True])
def test_a_bad_byte_matters_only_in_a_column_that_is_used(bad, header, every):
    rows = [b"1.500000 2.500000 3.500000 %b 7.00000000000000000000000\n" % (bad if every else b"9")] * 8
    text(header + b"".join(rows) + b"1.5 2.5 3.5 %b 7\n" % bad)
    same(read("in.csv", as_points=True, features="").coords, [[1.5, 2.5, 3.5]] * 9)
    same(read("in.csv", as_points=True, features="4").coords, [[1.5, 2.5, 3.5, 7]] * 9)
    line = (1 if every else 9) + bool(header)
    assert f"Line {line}, field 4" in refusal("in.csv", as_points=True, columns=("0", "1", "3"))


@pytest.mark.parametrize(
    ("word", "value"),
    [
        *((word, np.nan) for word in ("1.#QNAN", "-1.#IND00", "1.#SNAN0", "-1.#QNAN0e+000")),
        *((word, np.nan) for word in ("-nan(ind)", "1.#R", "NaN")),
        ("1.#INF00", np.inf),
        ("-1.#INF", -np.inf),
    ],
)
@pytest.mark.parametrize("mark", ".,")
def test_windows_spellings_of_what_is_not_finite(word, value, mark):
    word = word.replace(".", mark) if len(word) > 4 else word
    found = read(text(f"{word};{word};{word}\n1{mark}5;2;3\n"), as_points=True)
    same(found.coords, [[value] * 3, [1.5, 2, 3]])


@pytest.mark.parametrize(
    "options", [{"delimiter": "ab"}, {"delimiter": '"'}, {"decimal": ";"}, {"header": 0}]
)
def test_senseless_text_options(options):
    with pytest.raises(OptionError, match=f"{next(iter(options))}="):
        voxtool.read("in.csv", **options)
