import ast
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import voxtool


def test_every_public_name_loads_without_cupy():
    program = (
        "import sys; from voxtool import *; rulebook([[0, 1]], kernel=1); sys.exit('cupy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_the_readers_load_where_there_is_no_fork():
    others = "import concurrent.futures.thread, os, random, h5py"
    code = f"{others}; del os.fork, os.register_at_fork; import voxtool; voxtool.read"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_type_checkers_see_the_names_that_load():
    tree = ast.parse(Path(voxtool.__file__).read_text())
    (block,) = (node for node in tree.body if isinstance(node, ast.If))
    assert sorted(name.asname for statement in block.body for name in statement.names) == voxtool.__all__


def test_every_error_is_a_voxtool_error():
    errors = [getattr(voxtool, name) for name in dir(voxtool) if name.endswith("Error")]
    assert len(errors) > 1
    assert all(issubclass(error, voxtool.VoxtoolError) for error in errors)


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="rule_book"):
        _ = voxtool.rule_book


def test_an_unpickled_rulebook_has_an_inverse(tmp_path):
    (tmp_path / "book").write_bytes(pickle.dumps(voxtool.rulebook([[0, 1], [0, 4]], kernel=2, stride=2)))
    program = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')).inverse().out_indices.tolist())"
    assert (
        subprocess.check_output([sys.executable, "-c", program, tmp_path / "book"]) == b"[[0, 1], [0, 4]]\n"
    )


def test_callers_may_add_to_a_message():
    error = voxtool.DataError("It is empty.", "Fill it.")
    error.args = (f"Scan 7: {error}",)
    assert str(pickle.loads(pickle.dumps(error))) == "Scan 7: It is empty.\nFill it."
