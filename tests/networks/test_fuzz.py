"""A damaged network file gives a result or a clean error. VOXTOOL_FUZZ_SECONDS=600 makes a long run."""

import json
import os
import random
import time
from collections import Counter
from itertools import count
from math import prod

import numpy as np

import voxtool
from tests.helpers.chains import random_layers, toml
from tests.helpers.oracle import random_voxels
from voxtool.networks.config import load_config, preset_names, preset_text

KEYS = """name mode kernel stride padding dilation output_padding inverse_of from channels repeats shape dims
extra_cells voxel_size range axes reduce max_points max_voxels precision layers grid""".split()  # noqa: SIM905
ATOMS = [
    *["0", "1", "2", "3", "-1", "7", "4097", "2147483647", "2147483648", "9223372036854775807", "9" * 30],
    *["0x" + "f" * 5000, "0.5", "1e-320", "1e308", "nan", "-inf", "true", "1979-05-27", "07:32:00", "{}"],
    *['""', '"input"', '"l0"', '"subm1"', '"spconv2"', '"l0_inverse"', '"inverse"', '"transposed"', '"xyz"'],
    *['"submanifold"', '"sum"', '"a/b"', '"\\u0000"', '"\\u001b[2J"', '"é名"', '"."', f'"{"n" * 300}"'],
]


def value(rng, depth=0):
    if depth < 2 and rng.random() < 0.35:
        return f"[{', '.join(value(rng, depth + 1) for _ in range(rng.choice([0, 1, 2, 3, 3, 3, 5, 6])))}]"
    return rng.choice(ATOMS[:6] if rng.random() < 0.4 else ATOMS)


def damaged(rng):
    if rng.random() < 0.4:
        text = preset_text(rng.choice(preset_names()))
    else:
        text = toml(random_layers(np.random.default_rng(rng.getrandbits(32)), rng.randint(1, 4), 3))
    lines = text.splitlines()
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(len(lines))
        lines[at : at + 1] = rng.choice(
            [
                [f"{lines[at].partition(' = ')[0]} = {value(rng)}"],
                [lines[at], f"{rng.choice(KEYS)} = {value(rng)}"],
                [lines[at], rng.choice(lines)],
                [""],
            ]
        )
    content = bytearray("\n".join(lines).encode())
    if rng.random() < 0.15:
        at = rng.randrange(len(content))
        content[at : at + rng.choice([1, 5, 10000])] = rng.randbytes(rng.randint(0, 3))
    return bytes(content)


def use(path, seed):
    config = load_config(config=path)
    json.dumps(config.describe(), allow_nan=False)
    rng, dims = np.random.default_rng(seed), config.dims or 3
    # A valid network of large kernels may rightly take minutes.
    if (
        prod(step.geometry.volume for step in config.chain.steps_for(dims) if step.source != step.target)
        > 10**6
    ):
        return "parsed"
    points = config.voxel_options and seed % 2
    coords = rng.uniform(0, 1, (6, 3)) if points else random_voxels(rng, 6, 2, (3,) * dims)
    result = voxtool.network(coords, config=path)
    assert list(result.layers) == [layer.name for layer in config.chain.layers]
    if seed % 8 == 0:
        voxtool.save(result, path.with_suffix(".h5"), force=True)
        assert list(voxtool.load(path.with_suffix(".h5")).layers) == list(result.layers)
    return "built"


def test_damaged_files_give_results_or_clean_errors(tmp_path):
    deadline = time.monotonic() + float(os.environ.get("VOXTOOL_FUZZ_SECONDS", 0))
    path, outcomes = tmp_path / "net.toml", Counter()
    for seed in count():
        if seed >= 1000 and time.monotonic() > deadline:
            break
        path.write_bytes(damaged(random.Random(seed)))
        try:
            outcome, message = use(path, seed), ""
        except voxtool.VoxtoolError as error:
            outcome, message = "refused", str(error)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        lines = message.split("\n")
        assert len(lines) <= 3, seed
        assert all(line.isprintable() and len(line) < 1500 for line in lines), seed
        outcomes[outcome] += 1
    print(dict(outcomes))
    assert min(outcomes["built"], outcomes["refused"]) > 50
