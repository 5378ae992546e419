"""The switch under launchers that overwrite PYTHONPATH, as Pointcept's scripts do."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest

import voxtool
from tests.helpers.optional import installed

pytestmark = installed("torch")
ROOT = Path(__file__).parents[2]
ASK = "import spconv; print(hasattr(spconv, 'voxtool_version'))"


class Environment:
    """A new virtual environment with an installed `spconv`, and a `torchrun` that starts an interpreter."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.python = folder / "bin" / "python"
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        (self.site / "spconv.py").touch()
        torchrun = folder / "bin" / "torchrun"
        torchrun.write_text(f'#!/bin/sh\nexec "{self.python}" "$@"\n')
        torchrun.chmod(0o755)

    def install_voxtool(self):
        (self.site / "voxtool").symlink_to(Path(voxtool.__file__).parent)
        wheel = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"][
            "wheel"
        ]
        for source, target in wheel["force-include"].items():
            shutil.copy(ROOT / source, self.site / target)


@pytest.fixture
def environment(tmp_path, monkeypatch):
    made = Environment(tmp_path / "it's an env")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.pathsep.join([str(made.python.parent), os.defpath]))
    monkeypatch.setattr("site.getsitepackages", lambda: [made.site])
    monkeypatch.setattr("site.getusersitepackages", lambda: made.site)
    return made


def launch(*command, switched=True):
    from voxtool.torch.switching import switched_environment

    launcher = ["sh", "-c", 'export PYTHONPATH=./code; "$@"', "launcher", *command]
    variables = switched_environment() if switched else None
    return subprocess.run(launcher, env=variables, capture_output=True, text=True, timeout=240)


def test_an_installed_voxtool_switches_every_interpreter_of_its_environment(environment):
    environment.install_voxtool()
    for command in (["python"], ["python3"], ["torchrun"], [environment.python], [environment.python, "-I"]):
        assert launch(*command, "-c", ASK).stdout == "True\n"
    assert launch("sh", "-c", "command -v python").stdout == f"{environment.python}\n"
    unswitched = launch("python", "-c", ASK, switched=False)
    assert (unswitched.stdout, unswitched.stderr) == ("False\n", "")


@pytest.mark.parametrize("program", ["python", "python3", "torchrun"])
def test_a_checkout_switches_the_interpreters_on_the_path(environment, program, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "project.py").write_text(f"{ASK}; import os; print(os.environ['PATH'])")
    assert launch(program, "-m", "project").stdout.splitlines() == ["True", os.environ["PATH"]]


@pytest.mark.peer
@installed("spconv")
def test_the_real_spconv_refuses_to_load_where_the_switch_is_lost():
    done = launch("env", "-u", "VOXTOOL_SWITCH", sys.executable, "-c", ASK)
    assert (done.returncode, done.stdout) == (1, "")
    assert "The real spconv was imported" in done.stderr
    assert "unset SPCONV_BWD_SPLITK." in done.stderr


def test_the_command_survives_a_launcher(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.pathsep.join([str(Path(sys.executable).parent), os.defpath]))
    command = [sys.executable, "-m", "voxtool.torch", "sh", "-c", f'export PYTHONPATH=./; python -c "{ASK}"']
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "True\n"
