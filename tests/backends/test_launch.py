"""Argument structs, compile options and dynamic shared memory."""

import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from voxtool.core.errors import DeviceError

SOURCE, DEFINES = str(Path(__file__).with_name("arguments.cu")), "#define DIMS 2\n"
FACTOR = 1 + 2**-12  # Its square needs 25 bits, so only a fused multiply-add keeps the last.
EXPECTED = [1, -7, FACTOR, 2**40, -3, 0, 1, 65535, 0.25, 0]


def read(name):
    pytest.importorskip("cupy", reason="needs the extra cuda12 or cuda13")
    from voxtool.backends.cuda.structs import read_struct

    return read_struct(SOURCE, name, DEFINES)


def fields(**changes):
    point = read("Point").pack
    numbers = {
        "flag": True,
        "out": 0,
        "small": -7,
        "words": 1,
        "factor": FACTOR,
        "sizes": (2**40, -3),
        "colour": 1,
    }
    return (
        numbers
        | {"first": point(tag=65535, weight=1 + 2**-11), "others": [point(tag=1, weight=0.25)]}
        | changes
    )


def echo(shared=8, **options):
    from voxtool.backends.cuda import runtime

    out = runtime.empty(12, np.float64)
    kernel = runtime.kernel(SOURCE, "echo<double>", DEFINES, shared=shared, **options)
    kernel(1, 32, **fields(out=out, words=shared // 8, first={"tag": 65535, "weight": 1 + 2**-11}))
    return out.get().tolist()


@pytest.mark.gpu
def test_every_kind_of_field_arrives():
    assert echo()[:11] == [*EXPECTED, 0]


@pytest.mark.gpu
def test_a_block_can_have_all_the_shared_memory():
    from voxtool.backends.cuda import runtime

    limit = runtime.shared_memory_limit(0)
    assert limit > 48 << 10
    assert echo(limit)[:10] == EXPECTED
    kernel = runtime.kernel(SOURCE, "echo<double>", DEFINES, shared=limit)
    assert kernel.resident_blocks(32) == runtime.multiprocessors(0)


@pytest.mark.real_gpu
def test_options_are_per_kernel():
    assert echo(fma=True)[10] == 2**-24
    assert echo(target="compute_75")[10:] == [0, 750]


@pytest.mark.gpu
def test_threads_share_a_kernel_and_its_fixed_fields():
    from voxtool.backends.cuda import runtime

    kernel = runtime.kernel(SOURCE, "echo<double>", DEFINES, shared=8)
    pack, out = kernel.arguments.given(**fields()), runtime.empty((64, 12), np.float64)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: kernel.launch(1, 32, 0, pack(out=out[i].data.ptr, small=i)), range(64)))
    assert out.get()[:, 1].tolist() == list(range(64))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"smal": 1}, "smal"),
        ({"sizes": (1, 2, 3, 4)}, "sizes"),
        ({"first": b"1"}, "first"),
        ({"others": [b""]}, "others"),
    ],
)
def test_a_wrong_field_is_refused(change, message):
    with pytest.raises(TypeError, match=message):
        read("Echo").pack(**fields(**change))


def test_a_missing_name_an_unknown_one_and_a_number_too_large_are_refused():
    point = read("Point")
    with pytest.raises(TypeError, match="weight"):
        point.pack(tag=1)
    with pytest.raises(TypeError, match="wait"):
        point.given(wait=1)
    with pytest.raises(struct.error):
        point.pack(tag=65536, weight=0)


def test_the_compiler_checks_the_layout(monkeypatch, tmp_path):
    read("Hidden")
    from voxtool.backends.cuda import compiler

    monkeypatch.setattr(compiler, "cache_folder", lambda: tmp_path)
    good = compiler.KernelSpec(SOURCE, "echo<float>", DEFINES, target="sm_90a")
    assert compiler.compile_kernels([good], 90)[0].image
    with pytest.raises(DeviceError, match=r"sizeof\(KernelArguments\) == 8"):
        compiler.compile_kernels([compiler.KernelSpec(SOURCE, "hidden", DEFINES)], 90)


@pytest.mark.gpu
def test_late_findings_survive_the_next_use_of_the_mailbox():
    from voxtool.backends.cuda import runtime
    from voxtool.ops.coalesce.cuda import group_rows

    first = group_rows(runtime.upload(np.int32([[0], [0], [9], [1]])), (2,), True)
    second = group_rows(runtime.upload(np.int32([[0]])), (2,), True)
    assert [(groups.size, groups.members) for groups in (first, second)] == [(2, 3), (1, 1)]
