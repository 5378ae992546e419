from pathlib import Path

import click
import pytest

from tests.helpers.running import refuse, succeed, write
from voxtool.cli.options import flag, option, per_axis
from voxtool.cli.parsing import Command, Numbers


def parse(line, many=False):
    params = [
        click.Argument(["input"], nargs=-1 if many else 1),
        per_axis("--kernel", ""),
        per_axis("--stride", ""),
        option("--range", type=Numbers(float)),
        option("-o", "--output"),
        flag("--subm", help=""),
    ]
    words = line.split() if isinstance(line, str) else line
    values = Command("test", params=params).make_context("test", words).params
    return {name: value for name, value in values.items() if value}


@pytest.mark.parametrize(
    "kernel", ["--kernel 3 1 5", "--kernel 3,1,5", "--kernel=3,1,5", "--kernel=3 1 5", "--kernel 3, 1, 5"]
)
@pytest.mark.parametrize(
    "line", ["in.h5 {} --subm", "{} in.h5 --subm", "--subm {} -- in.h5", "--subm in.h5 {}"]
)
def test_every_spelling_in_every_place(kernel, line):
    assert parse(line.format(kernel)) == {"input": "in.h5", "kernel": (3, 1, 5), "subm": True}


def test_one_value_and_a_quoted_list():
    assert parse(["--kernel", "3", "--stride", "2 2 1", "a"]) == {
        "input": "a",
        "kernel": (3,),
        "stride": (2, 2, 1),
    }


def test_negative_and_exponent_numbers():
    assert parse("--range -75.2 -.5 -2 7.5e1 +1 4. in.h5")["range"] == (-75.2, -0.5, -2, 75, 1, 4)


@pytest.mark.parametrize("name", ["7", "3", "000123", "1e3", "2024.5", "3.h5", "nan"])
@pytest.mark.parametrize(
    "line",
    [
        "--kernel 3 3 3 {}",
        "{} --kernel 3 3 3",
        "--kernel 3,3,3 {}",
        "--kernel 3 3 3 {} -o 5",
        "--kernel 3 3 3 -- {}",
    ],
)
def test_an_input_named_like_a_number(name, line):
    Path(name).touch()
    values = parse(line.format(name))
    assert (values["input"], values["kernel"]) == (name, (3, 3, 3))


def test_the_input_may_end_an_earlier_run():
    Path("7").touch()
    assert parse("--kernel 3 7 --stride 2 2") == {"input": "7", "kernel": (3,), "stride": (2, 2)}


def test_several_inputs_named_like_numbers():
    for name in ("00", "01", "2024", "2025"):
        Path(name).mkdir()
    assert parse("--kernel 3 2024 2025", many=True) == {"input": ("2024", "2025"), "kernel": (3,)}
    assert parse("--kernel 3 3 00 01 a", many=True) == {"input": ("00", "01", "a"), "kernel": (3, 3)}


def test_another_options_value_is_left_alone():
    assert parse("-o --kernel 3") == {"input": "3", "output": "--kernel"}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("rulebook in.h5", "Missing option '--kernel'"),
        ("rulebook --kernel 3 3 3", "Missing argument 'INPUT'"),
        ("rulebook in.h5 --kernel", "requires an argument"),
        ("rulebook in.h5 --kernel 3.5", "whole numbers"),
        ("rulebook in.h5 --kernel 3x3x3", "whole numbers"),
        ("rulebook in.h5 --kernel 3 -1 3", "at least 1"),
        ("rulebook in.h5 --kernel 3 --stride 0", "\nGive 1 or more."),
        ("rulebook in.h5 --kernel 3 --columns 1,1,2", "\nName each column once"),
        ("rulebook in.h5 --kernel 3 --width 65536", "65,535"),
        ("rulebook in.h5 --kernel 3 3 3 --stride 2 2", "stride has 2 values"),
        ("rulebook in.h5 --kernel 3 3 3 3 3", "1 to 4"),
        ("rulebook in.h5 --kernel 0 --subm", "at least 1"),
        ("rulebook in.h5 --kernel 3 --subm --stride 2", "stride 1"),
        ("rulebook in.h5 --kernel 3 --subm --transposed", "Choose one"),
        ("rulebook in.h5 --kernel 3 --output-padding 1", "transposed"),
        ("rulebook in.h5 --kernel 3 --range 0 0 0 1 1 1", "Add --voxel-size"),
        ("rulebook in.h5 --kernel 3 --layout rows", "paddle"),
        ("rulebook in.h5 --kernel 3 --device gpu", "cuda:N"),
        ("rulebook in.h5 --kernal 3", "--kernel"),
        ("rulebook in.h5 --kernel 3 -o -", "not stdout"),
        ("rulebook in.h5 --kernel 3 -o --force", "./--force"),
        ("rulebook in.h5 --kernel 3 -o results/", "folder"),
        ("rulbook in.h5", "Did you mean rulebook"),
        ("voxelize in.h5 --voxel-size 0", "above zero"),
        ("voxelize in.h5 --voxel-size nan", "finite"),
        ("voxelize in.h5 --voxel-size 1 --range 0 0 1 1", "6 values"),
        ("voxelize in.h5 --voxel-size 1 --range 0 0 0 1 1 inf", "\nGive the low corner"),
        ("voxelize in.h5 --voxel-size 1 1", "x, y and z"),
        ("triu-indices 3 3 --start 4 --stop 2 -o out.h5", "\nGive 4 or more."),
        ("coalesce in.h5 --dtype float7", "float7"),
        ("network in.h5", "preset"),
        ("network in.h5 --preset second", "second-kitti"),
        ("triu-indices 3 3", "--output"),
    ],
)
def test_bad_usage_exits_with_2(line, cause):
    write("in.h5", coords=[[0, 1, 2, 3]])
    assert cause in refuse(line, code=2)


def test_a_numbered_file_reaches_the_job():
    write("12", coords=[[4, 4, 4]])
    assert succeed("rulebook --kernel 3 12")["output"] == "12.rulebook.h5"
