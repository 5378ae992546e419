"""`stats --write-capacity`, `network --capacity`, and what reads their files."""

import tomllib
from dataclasses import replace
from math import ceil

import h5py
import numpy as np
import pytest

import voxtool
from tests.helpers import running
from tests.helpers.chains import toml
from tests.helpers.padded import assert_network, assert_same, counts_of
from voxtool.core.geometry import LAYOUTS

LAYERS = [
    {"name": "subm1", "mode": "submanifold", "kernel": 3},
    {"name": "res1", "mode": "submanifold", "kernel": 3},
    {"name": "down é", "kernel": 3, "stride": 2, "padding": 1},
    {"name": "pool", "kernel": 2, "stride": 2},
    {"inverse_of": "pool"},
]
NET = "--config net.toml"


@pytest.fixture(autouse=True)
def scans(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.toml").write_text(toml(LAYERS, voxel_size=0.5, range=[0, 0, 0, 20, 20, 4], max_points=2))
    (tmp_path / "scans").mkdir()
    made = [np.random.default_rng(n).uniform(0, [20, 20, 4, 1], (n, 4)).astype("f4") for n in (50, 300, 120)]
    for number, points in enumerate(made):
        points.tofile(f"scans/{number}.bin")
    return made


def run(*words, code=0):
    done = running.voxtool(*words)
    assert done.code == code, done.err
    return done


def built(points, layout="table"):
    return voxtool.network(points, config="net.toml", layout=layout)


def test_stats_writes_capacities_that_every_frame_fits(scans, tmp_path):
    found = run(f"stats scans {NET} --write-capacity cap.toml --json").json["capacity"]
    most = counts_of(built(scans[1]))
    stored = tomllib.loads((tmp_path / "cap.toml").read_text())
    assert stored == {
        "per_frame": True,
        "capacity": {name: ceil(1.5 * count) for name, count in most.items()},
    }

    fixed = voxtool.fixed_network(config="net.toml", points=300, capacity="cap.toml", device="cpu")
    result, rows = fixed(scans[1]), stored["capacity"]["input"]
    assert_network(result, built(scans[1]))
    names = ("coords", "out_indices", "counter", "offsets", "pair_fwd", "pair_bwd", "mask", "mask_argsort")
    sizes = {
        name: {field: getattr(book, field).nbytes for field in names} for name, book in result.layers.items()
    }
    layers = {layer["name"]: layer for layer in found["layers"]}
    assert layers["down é"]["bytes"] == sum(sizes["down é"].values()) - result.coords.nbytes
    assert layers["res1"]["bytes"] == 0
    assert [layer["worst_case"] for layer in layers.values()] == [rows, rows, rows, 4 * 20 * 20, 200, 1600]

    pair = voxtool.fixed_network(
        config="net.toml", points=600, capacity="cap.toml", batch_size=2, device="cpu"
    )
    assert len(pair(np.stack([scans[1]] * 2)).trimmed().coords) == 2 * most["input"]
    assert "worst case" in run(f"stats scans {NET} --write-capacity cap.toml").out


def test_stats_replaces_no_other_file(tmp_path):
    (tmp_path / "mine.toml").write_text("a = 1")
    run(f"stats scans {NET} --write-capacity cap.toml")
    before = {path: path.read_bytes() for path in tmp_path.glob("*.toml")}
    for flags, code, message in (
        ("--write-capacity mine.toml", 1, "not a capacity file"),
        ("--write-capacity cap.toml --headroom 2", 1, "other capacities"),
        ("--write-capacity net.toml --force", 2, "other than the network's"),
        ("--write-capacity scans/0.bin --force", 2, ".toml"),
        ("--write-capacity new.toml --headroom 0.9", 2, "1 or more"),
        ("--write-capacity new.toml --headroom nan", 2, "1 or more"),
        ("--headroom 2", 2, "--write-capacity"),
    ):
        assert message in run(f"stats scans {NET} {flags}", code=code).err
    assert {path: path.read_bytes() for path in tmp_path.glob("*.toml")} == before
    run(f"stats scans {NET} --write-capacity cap.toml --headroom 2 --force")
    assert (tmp_path / "cap.toml").read_bytes() != before[tmp_path / "cap.toml"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_padded_file_loads_verifies_and_is_described(scans, backend, layout):
    command = (
        f"network scans/1.bin {NET} --capacity 900 --layout {layout} -o out.h5 --device {backend.name} --json"
    )
    summary, expected = run(command).json, built(scans[1], layout)
    loaded = voxtool.load("out.h5")
    assert_network(loaded, expected)
    assert_same(loaded.trimmed(), expected)
    assert loaded.layers["subm1"] is loaded.layers["res1"]
    assert {layer["capacity"] for layer in summary["layers"]} == {900}
    assert "rows rebuilt" in run("verify out.h5").out
    line = next(line for line in run("info out.h5").out.splitlines() if line.startswith("pool "))
    assert line.split()[-3:] == [
        f"{number:,}" for number in (counts_of(expected)["pool"], expected.layers["pool"].num_pairs, 900)
    ]
    run(command)
    assert_same(voxtool.load("out.h5"), loaded)


def test_a_fixed_networks_result_can_be_saved_unless_it_overflowed(scans, backend, tmp_path):
    fixed = voxtool.fixed_network(config="net.toml", points=200, capacity=900, device=backend.name)
    voxtool.save(fixed(backend.put(scans[2])), "out.h5", compress="gzip")
    assert_network(voxtool.load("out.h5"), built(scans[2]))
    run("verify out.h5")
    with pytest.raises(voxtool.LimitError, match="300 input rows"):
        voxtool.save(fixed(backend.put(scans[1])), "over.h5")
    assert not (tmp_path / "over.h5").exists()


def test_a_frame_that_does_not_fit_names_the_layer_and_writes_nothing(scans, tmp_path):
    needed = counts_of(built(scans[1]))["down é"]
    error = run(f"network scans/1.bin {NET} --capacity {needed - 1} -o out.h5", code=1).err
    assert f"layer 'down é': There are {needed} voxels" in error
    assert "--capacity" in error
    assert not list(tmp_path.glob("*out.h5*"))

    run(f"batch network scans {NET} --capacity {needed - 1} -o padded", code=1)
    assert sorted(path.name for path in (tmp_path / "padded").glob("*.h5")) == [
        "0.network.h5",
        "2.network.h5",
    ]
    run(f"batch network scans {NET} --capacity {needed} -o padded --force")
    stamps = [path.stat().st_mtime_ns for path in (tmp_path / "padded").glob("*.h5")]
    run(f"batch network scans {NET} --capacity {needed} -o padded")
    assert [path.stat().st_mtime_ns for path in (tmp_path / "padded").glob("*.h5")] == stamps
    run("verify padded")
    frames = voxtool.frames("padded")
    assert_network(frames[1], built(scans[1]))
    assert len(voxtool.collate(frames).coords) == sum(len(built(points).coords) for points in scans)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("subm1 = 5", "Unknown key"),
        ("[capacity]\nsubm1 = 5", "No capacity is given for 'down é'"),
        ("[capacity]\nsubm = 5", "Did you mean"),
        ("[capacity]\nsubm1 = 0", "at least 1"),
        ("[capacity]\nsubm1 = '5'", "whole number"),
        ("per_frame = 1\n[capacity]", "true or false"),
        ("[capacity", "not valid TOML"),
    ],
)
def test_a_wrong_capacity_file(tmp_path, text, message):
    (tmp_path / "cap.toml").write_text(text)
    assert message in run(f"network scans/0.bin {NET} --capacity cap.toml", code=2).err


def test_other_commands_do_not_take_the_padding_for_voxels(scans):
    run(f"network scans/1.bin {NET} --capacity 900 -o out.h5")
    assert "padded to a capacity" in run("rulebook out.h5 --kernel 3 --shift --merge", code=1).err
    assert voxtool.rulebook(voxtool.load("out.h5"), kernel=3).num_inputs == len(built(scans[1]).coords)
    with h5py.File("weights.h5", "w") as file:
        file["weights"] = weights = np.ones((27, 4, 2), "f4")
    with pytest.raises(voxtool.DataError, match="trimmed"):
        voxtool.conv(np.ones((900, 4)), weights, voxtool.load("out.h5").layers["subm1"])
    np.save("features.npy", (network := built(scans[1])).features)
    run("conv out.h5::/layers/subm1 --weights weights.h5 --features features.npy -o conv.h5")
    np.testing.assert_array_equal(
        voxtool.load("conv.h5").features,
        voxtool.conv(network.features, weights, network.layers["subm1"]).features,
    )


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("field", "change", "message"),
    [
        ("pair_fwd", lambda table: changed(table, (3, -1), 0), "pair_fwd is not padded with -1"),
        ("mask", lambda mask: changed(mask, -1, 1), "mask is not padded with 0"),
        ("mask_argsort", lambda order: changed(order, [0, 60], order[[60, 0]]), "out of order"),
        ("mask_argsort", lambda order: changed(order, 0, order[1]), "each row once"),
        ("output_count", lambda count: changed(count, ..., 901), "the capacity is 900"),
        ("output_count", lambda count: changed(count, ..., count + 1), "mask_argsort"),
        ("pair_bwd", lambda table: changed(table, (13, slice(200)), -1), "disagree"),
    ],
)
def test_verify_finds_wrong_padding(scans, field, change, message):
    result = voxtool.fixed_network(config="net.toml", points=300, capacity=900, device="cpu")(scans[1])
    book = result.layers["down é"]
    voxtool.save(
        replace(
            result, layers=result.layers | {"down é": replace(book, **{field: change(getattr(book, field))})}
        ),
        "bad.h5",
    )
    done = run("verify bad.h5", code=1)
    assert message in done.out + done.err
