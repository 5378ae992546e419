"""The help, the manual and the sample files keep up with the code."""

import re
import subprocess
import sys
from dataclasses import fields, is_dataclass
from importlib import import_module

import click
import numpy as np
import pytest

from sample_data.generate import generate
from tests.helpers.running import ROOT, SAMPLES, read, voxtool
from voxtool.cli.group import command
from voxtool.cli.overview import NAMES

MANUAL = ROOT / "docs" / "commands.md"


def flags(name):
    found = command.get_command(click.Context(command), name)
    context = click.Context(found)
    inner = (
        [found.get_command(context, sub) for sub in found.list_commands(context)] if name == "batch" else []
    )
    return [param for each in (found, *inner) for param in each.params if isinstance(param, click.Option)]


@pytest.mark.parametrize("name", NAMES)
def test_every_command_and_option_is_documented(name):
    text = MANUAL.read_text()
    assert f"\n## {name}\n" in text
    for option in flags(name):
        assert option.help
        assert all(re.search(rf"(?<![\w-]){flag}(?![\w-])", text) for flag in option.opts), option.opts
    run = voxtool(name, "--help")
    assert (run.code, run.out.split()[:3]) == (0, ["Usage:", "voxtool", name])


def test_the_manual_names_no_option_that_does_not_exist():
    known = {flag for name in NAMES for option in flags(name) for flag in option.opts + option.secondary_opts}
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*", MANUAL.read_text())) <= known | {
        "--help",
        "--version",
    }


def test_the_manuals_examples_run(samples):
    examples = re.findall(r"^\$ voxtool (.*)$", MANUAL.read_text(), re.MULTILINE)
    assert len(examples) > 10
    for example in examples:
        run = voxtool(
            example, *["--device cpu"] * ("--device" in [o.opts[0] for o in flags(example.split()[0])])
        )
        assert run.code == 0 or "'plot' extra" in run.err, (example, run.err)


def field_names(kind):
    for item in fields(kind):
        yield from field_names(item.type) if is_dataclass(item.type) and item.init else [item.name]


@pytest.mark.parametrize(
    "name", ["rulebook", "network", "voxelize", "coalesce", "nonzero", "triu_indices", "conv", "infer"]
)
def test_every_flag_reaches_its_job(name):
    options = import_module(f"voxtool.cli.{name}").command
    assert {param.name for param in options.job_params} <= set(field_names(options.job))


def test_help_loads_nothing_heavy():
    code = "import sys; from voxtool.cli import main; main(['--help']); print(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert all(name in done.stdout for name in NAMES)
    assert not {"click", "numpy", "h5py", "rich", "cupy"} & set(done.stderr.split())


def test_the_help_is_the_same_by_every_route_and_lists_the_real_options():
    text, context = voxtool("--help").out, click.Context(command, **command.context_settings)
    assert text == voxtool("-h").out == voxtool("--help rulebook").out == voxtool().err
    listed = re.findall(r"^  (-.*?)  +(.*)$", text, re.MULTILINE)
    assert listed == [option.get_help_record(context) for option in command.get_params(context)]


def test_version_and_no_command():
    assert re.fullmatch(r"voxtool \d\S*\n", voxtool("--version").out)
    run = voxtool()
    assert (run.code, run.out, run.err[:6]) == (2, "", "Usage:")


def test_the_generator_writes_the_samples_again(tmp_path):
    generate(tmp_path)
    for path in tmp_path.glob("*.h5"):
        assert (SAMPLES / path.name).stat().st_size < 1_000_000
        np.testing.assert_equal(read(path), read(SAMPLES / path.name))
    assert len(list(tmp_path.glob("*.h5"))) == 5
