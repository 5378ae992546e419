"""A classified copy of a LAS or LAZ file differs from the input in nothing but its classes."""

import io
import struct
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

from tests.fixtures.test_version_1_models import FOLDER
from tests.helpers.running import refuse, succeed
from voxtool.jobs.scenes.classes import PointClasses

laspy = pytest.importorskip("laspy")
pytest.importorskip("lazrs")
pytestmark = pytest.mark.usefixtures("_in_an_empty_folder")

INFER = "infer --classes --features intensity --device cpu --model", FOLDER / "unet.h5"
WAVEFORMS = struct.pack("<2x16sHQ32x", b"LASF_Spec", 65535, 5) + b"waves"


def survey(point_format, version, edits=(), records=(), extended=()):
    las, rng = laspy.create(point_format=point_format, file_version=version), np.random.default_rng(0)
    las.add_extra_dim(laspy.ExtraBytesParams("amplitude", "u2"))
    las.x, las.y, las.z = rng.random((3, 300))
    las.intensity, las.amplitude = rng.integers(0, 3, (2, 300))
    las.vlrs[:0] = [laspy.VLR("survey", 1, record_data=b"kept"), *records]
    if extended:
        las.evlrs = laspy.vlrs.vlrlist.VLRList(extended)
    las.write(stream := io.BytesIO())
    data = bytearray(stream.getvalue())
    for start, text in dict(edits).items():
        data[start : start + len(text)] = text
    return data


def with_waveforms(point_format, version):
    data = survey(point_format, version)
    struct.pack_into("<Q", data, 227, len(data))
    if version == "1.4":
        struct.pack_into("<QI", data, 235, len(data), 1)
    return data + WAVEFORMS


SURVEYS = {
    "accents": lambda: survey(3, "1.2", {26: "Müller".encode("latin1"), 249: "Höhe".encode()}),
    "full texts": lambda: survey(3, "1.2", {229: b"A" * 16, 249: b"B" * 32}),
    "version 1.0, no date": lambda: survey(1, "1.2", {25: b"\0", 90: bytes(4)}),
    "legacy count": lambda: survey(1, "1.4", {107: struct.pack("<I", 300)}),
    "waveforms 1.3": lambda: with_waveforms(4, "1.3"),
    "waveforms 1.4": lambda: with_waveforms(9, "1.4"),
}


@pytest.mark.parametrize("name", SURVEYS)
def test_only_the_classes_change_through_laz_and_back(name, monkeypatch):
    monkeypatch.setattr(PointClasses, "STEP", 128)
    Path("scan.las").write_bytes(expected := SURVEYS[name]())
    succeed(*INFER, "scan.las -o packed.laz")
    succeed(*INFER, "packed.laz -o copy.las")

    header, classes = laspy.read("scan.las").header, np.array(laspy.read("packed.laz").classification)
    layout = header.point_format
    records = np.frombuffer(expected, np.uint8, 300 * layout.size, header.offset_to_point_data)
    records.reshape(300, -1)[:, 15 if layout.id < 6 else 16] = classes
    assert len(set(classes)) > 2
    assert Path("copy.las").read_bytes() == expected
    if "waveforms" in name:
        packed = Path("packed.laz").read_bytes()
        assert packed[struct.unpack_from("<Q", packed, 227)[0] :] == WAVEFORMS


@pytest.mark.parametrize("point_format", [4, 5])
def test_wave_packets_have_the_only_version_that_laszip_reads(point_format):
    Path("scan.las").write_bytes(with_waveforms(point_format, "1.3"))
    succeed(*INFER, "scan.las -o copy.laz")
    with laspy.open("copy.laz") as reader:
        items = reader.header.vlrs.get("LasZipVlr")[0].record_data[34:]
    assert (9, 29, 1) in struct.iter_unpack("<HHH", items)


@pytest.mark.parametrize("point_format", [9, 10])
def test_the_wave_packets_of_two_channels_are_never_garbled(point_format, monkeypatch):
    monkeypatch.setattr(PointClasses, "STEP", 100)
    las = laspy.read(io.BytesIO(survey(point_format, "1.4")))
    las.scanner_channel, las.wavepacket_offset = np.arange(300) // 100 % 2, 60 + 120 * np.arange(300)
    las.x_t = np.linspace(0, 1e-4, 300)
    las.write("scan.las")
    if is_faulty := metadata.version("lazrs").startswith(("0.5.", "0.6.", "0.7.", "0.8.")):
        assert "scan.las: It has waveforms from several" in refuse(*INFER, "scan.las -o copy.laz")
    copy = laspy.read(succeed(*INFER, "scan.las -o", "copy.las" if is_faulty else "copy.laz")["output"])
    las.classification = copy.classification
    assert copy.points.array.tobytes() == las.points.array.tobytes()


@pytest.mark.parametrize("others", [0, 2])
def test_a_copc_index_is_left_out(others):
    info, index = (laspy.VLR("copc", number, record_data=bytes(160)) for number in (1, 1000))
    extended = [index, *[laspy.VLR("survey", 2, record_data=b"late")] * others]
    Path("scan.las").write_bytes(survey(6, "1.4", records=[info], extended=extended))
    succeed(*INFER, "scan.las -o copy.laz")
    assert b"copc" not in Path("copy.laz").read_bytes()
    assert [each.record_data for each in laspy.read("copy.laz").evlrs] == [b"late"] * others


def test_a_file_that_has_lost_its_last_records_is_not_copied():
    Path("scan.las").write_bytes(with_waveforms(9, "1.4").removesuffix(WAVEFORMS))
    assert "lacks the records" in refuse(*INFER, "scan.las -o copy.las")
    assert not Path("copy.las").exists()
