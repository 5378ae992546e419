"""Delimited text, as people save it."""

import random
from itertools import product

import numpy as np
import pytest

from tests.helpers.making import read, refusal, same, text
from tests.helpers.spellings import PLAIN, ROWS, SPELLINGS
from voxtool.core.errors import DataError, OptionError
from voxtool.inputs.formats import text_rows


@pytest.fixture(params=[1 << 20, 7], autouse=True)
def _in_one_block_or_many(request, monkeypatch):
    monkeypatch.setattr(text_rows, "_BLOCK_CHARS", request.param)


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_points(name):
    same(read(text(SPELLINGS[name]), as_points=True).coords, ROWS)


@pytest.mark.parametrize("header", ["", "x,y,z\n", "Title\n\n# note\nx,y,z\n"])
@pytest.mark.parametrize("at", [0, 1, 249, 299])
@pytest.mark.parametrize(
    "bad", ["abc,2,3", "1,2.5.1,3", "1,,3", "#N/A,2,3", "1,2", "1,2,3,4", "1,2,3 m", '1,"2,3']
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
def test_doubtful_text_is_refused(contents, words):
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


def test_frames_named_by_text_or_by_long_integers():
    text(f"x,y,scan,time\n1,2,b\xe9,{2**60 + 1}\n3,4,a,{2**60}\n")
    same(read("in.csv", batch_column="scan").batch_ids, [b"a", "b\xe9".encode()])
    found = read("in.csv", batch_column="time")
    assert (found.batch_ids.tolist(), found.coords[:, 0].tolist()) == ([2**60, 2**60 + 1], [1, 0])


def test_small_files():
    assert read(text("x,y,z\n")).coords.shape == (0, 4)
    same(read(text("0,1,2\n3,4,5\n")).coords, [[0, 0, 1, 2], [0, 3, 4, 5]])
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
