"""Making `import spconv` and `import MinkowskiEngine` give voxtool's layers, in a process or a command."""

import hashlib
import os
import shlex
import shutil
import site
import sys
import tempfile
from importlib import invalidate_caches
from pathlib import Path

from voxtool.core.errors import VoxtoolError
from voxtool.host.cache import cache_folder

STANDIN = Path(__file__).with_name("standin")
"""A folder with `spconv`, `cumm` and `MinkowskiEngine`. First on the module path, it hides installed ones."""

_HOOK = "voxtool-switch.pth"
"""Installed beside the package. Python runs it as it starts, and it obeys `VOXTOOL_SWITCH`."""

_STOP_SPCONV = {
    "SPCONV_BWD_SPLITK": (
        "The real spconv was imported under `python -m voxtool.torch`. Install voxtool in this Python's "
        "environment or keep PYTHONPATH. To run spconv here on purpose: unset SPCONV_BWD_SPLITK."
    )
}
"""spconv reads this variable as an integer when it is imported, and fails with its first 200 characters."""

_WRAPPER = """#!/bin/sh
# Written by `python -m voxtool.torch`. It leaves PATH, where another wrapper could find it again.
folder={folder}
case $PATH in *"$folder:"*) PATH=${{PATH%%"$folder:"*}}${{PATH#*"$folder:"}} ;; esac
export PYTHONPATH={standin}${{PYTHONPATH:+:$PYTHONPATH}}:{root}
exec {program} "$@"
"""


def install() -> None:
    """From here on, `spconv`, `MinkowskiEngine` and their submodules are voxtool's. No file is changed.

    Call it before anything imports them. Workers that `multiprocessing` starts inherit it, and other
    processes need `python -m voxtool.torch`.
    """
    for package in filter(_is_foreign, ("spconv", "MinkowskiEngine")):
        raise VoxtoolError(
            f"{package} was imported before voxtool.torch.install(), and modules that imported it would "
            "keep it.",
            "Call install() before those imports, or start the program with `python -m voxtool.torch`.",
        )
    if sys.path[:1] != [str(STANDIN)]:
        sys.path.insert(0, str(STANDIN))
        invalidate_caches()
    if _is_foreign("cumm"):  # Whoever keeps it is safe: the layers take its arrays and activations too.
        for name in [name for name in sys.modules if name.partition(".")[0] == "cumm"]:
            del sys.modules[name]


def _is_foreign(package: str) -> bool:
    """Whether a package has been imported from anywhere but the stand-ins."""
    module = sys.modules.get(package)
    if module is None or module is sys.modules.get("voxtool.minkowski"):
        return False
    return STANDIN not in Path(getattr(module, "__file__", None) or "").parents


def switched_environment() -> dict[str, str]:
    """This process's variables, changed so that every Python process which inherits them is switched.

    A launcher may overwrite `PYTHONPATH`. The startup hook then switches every interpreter of an environment
    in which voxtool is installed. A checkout has no hook, so it wraps the interpreters on `PATH`. Should both
    miss, the real spconv refuses to load.
    """
    path = os.pathsep.join(filter(None, [str(STANDIN), os.environ.get("PYTHONPATH")]))
    changes = {"PYTHONPATH": path, "VOXTOOL_SWITCH": "1", **_STOP_SPCONV}
    sites = [*site.getsitepackages(), site.getusersitepackages()]
    if os.name == "posix" and not any(Path(folder, _HOOK).exists() for folder in sites):
        changes["PATH"] = os.pathsep.join([str(_wrappers()), *os.get_exec_path()])
    return {**os.environ, **changes}


def _wrappers() -> Path:
    """A folder of scripts that run the interpreters on `PATH` with the stand-ins on their module path."""
    names = ("python", "python3", f"python3.{sys.version_info.minor}", "torchrun")
    programs = {name: os.path.abspath(found) for name in names if (found := shutil.which(name))}
    identity = hashlib.sha256(ascii([STANDIN, programs]).encode()).hexdigest()[:16]
    folder = cache_folder().absolute() / "switch" / identity
    folder.mkdir(parents=True, exist_ok=True)
    for name, program in programs.items():
        words = {"folder": folder, "standin": STANDIN, "root": STANDIN.parents[2], "program": program}
        script = _WRAPPER.format_map({key: shlex.quote(str(word)) for key, word in words.items()})
        # Another command may be running this wrapper, so it is replaced in one step.
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(os.fsencode(script))
        os.chmod(file.name, 0o700)
        os.replace(file.name, folder / name)
    return folder
