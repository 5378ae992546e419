"""The manual's examples run, and its links lead somewhere."""

import doctest
import re
import shutil
from pathlib import Path

import pytest

from tests.helpers.running import SAMPLES, succeed, voxtool
from tests.helpers.terrain import terrain, write_las

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if ">>>" in page.read_text()], ids=lambda page: page.name
)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = doctest.testfile(str(page), module_relative=False)
    assert outcome.attempted
    assert not outcome.failed


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A working folder with `sample_data`, less any results that a user has left there."""
    monkeypatch.chdir(tmp_path)
    Path("sample_data").mkdir()
    for name in ("input", "points", "duplicates", "volume", "weights"):
        shutil.copy(SAMPLES / f"{name}.h5", "sample_data")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    ("page", "folder", "pattern"),
    [
        ("docs/networks.md", ".", r"^voxtool (\w+ \S+\.h5.*)"),
        ("docs/fixed.md", ".", r"^voxtool (\w+ \S+\.h5.*)"),
        ("docs/format.md", "sample_data", r"^    voxtool (\w+ \S+\.h5.*)"),
        ("sample_data/README.md", "sample_data", r"`voxtool (.*?)`"),
    ],
)
def test_commands_on_the_samples(checkout, monkeypatch, page, folder, pattern):
    monkeypatch.chdir(folder)
    lines = re.findall(pattern, (ROOT / page).read_text(), re.MULTILINE)
    assert lines
    for line in lines:
        run = voxtool(line)
        assert run.code == 0 or "'plot' extra" in run.err, (line, run.err)


def test_large_scenes(checkout):
    write_las("city.laz", terrain())
    shutil.copy(ROOT / "tests/fixtures/v1-models/unet.h5", ".")
    for line in re.findall(r"^voxtool (.*)", "".join(blocks("docs/scenes.md", "sh")), re.MULTILINE):
        succeed(line)
    exec(blocks("docs/scenes.md", "python")[0], found := {})
    whole = succeed("rulebook city.laz --voxel-size 0.5 --kernel 3 --subm -o whole.h5")["output"]
    book = found["voxtool"].load(whole)
    assert (found["neighbours"] == book.to_points(found["np"].bincount(book.rulebook[1]))).all()


@pytest.mark.parametrize("needs", [(), ("torch",), ("torch", "cupy")], ids=["prepare", "run", "ship"])
def test_the_readme(checkout, needs):
    for package in needs:
        pytest.importorskip(package)
    names, text = {}, (ROOT / "README.md").read_text()
    text = text.partition(("## 2.", "voxtool compile model.h5", "## Extras")[len(needs)])[0]
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if language == "python":
            exec(block, names)
        for line in re.findall(r"^voxtool (.*)", block, re.MULTILINE):
            succeed(line)
    assert Path(("results", "classes", "model")[len(needs)]).is_dir()
    if needs:
        scores = names["model"](names["x"]).features
        assert scores.shape == (44626, 2)
        assert names["y"].features.allclose(scores, atol=1e-4)
        (result,) = names["voxtool"].frames("classes")
        assert (result.labels == scores.argmax(1).numpy()).mean() > 0.999


def test_the_networks_page(checkout, capsys):
    (script,), (config,) = (blocks("docs/networks.md", language) for language in ("python", "toml"))
    exec(script, {})
    assert capsys.readouterr().out.startswith("subm1 44626 232562\n")
    Path("net.toml").write_text(config)
    layers = succeed("network sample_data/points.h5 --config net.toml")["layers"]
    assert [layer["name"] for layer in layers] == ["subm1", "down", "down_inverse"]


def test_the_page_on_fixed_capacity(checkout, capsys):
    exec(*blocks("docs/fixed.md", "python"), {})
    assert capsys.readouterr().out == "(27, 100000) 44626\n"


def test_the_spconv_page():
    pytest.importorskip("torch")
    names = {}
    exec("".join(blocks("docs/spconv.md", "python")), names)
    assert names["y"].features.allclose(names["model"](names["x"]).features, atol=1e-6)


def test_the_training_page():
    pytest.importorskip("torch")
    exec(*blocks("docs/training.md", "python"), names := {})
    assert all(each.grad is not None for each in names["model"].parameters())
    assert names["model"][1].num_batches_tracked == 3


def test_the_format_page(checkout):
    summary = succeed("rulebook sample_data/input.h5 --kernel 3 -o input.rulebook.h5")
    (script,), names = blocks("docs/format.md", "python"), {}
    exec(script, names)
    assert len(names["inputs"]) == summary["pairs"]
    succeed("verify up.h5")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_the_page_on_saved_models(checkout):
    pytest.importorskip("torch")
    exec(*blocks("docs/models.md", "python"), names := {})
    expected = names["model"](names["example"]).features.argmax(1).numpy()
    assert (names["classes"] == expected[names["result"].inverse]).mean() > 0.999


def test_the_page_on_minkowskiengine(checkout):
    pytest.importorskip("torch")
    exec("".join(blocks("docs/minkowski.md", "python")), names := {})
    result, expected = names["result"], names["scores"][:5000].numpy()
    assert (abs(result.to_points(result.features) - expected) < 1e-4).all(1).mean() > 0.99
