"""The same points in every input format, for the scaling benchmark and the readers' tests."""

from collections.abc import Callable
from functools import partial
from io import BytesIO
from pathlib import Path

import h5py
import numpy as np

NAMES = ("x", "y", "z", "intensity")


def random_points(count: int, seed: int = 0) -> np.ndarray:
    """float32 `[count, 4]` multiples of 1/8, which every format holds exactly. Intensities are below 1."""
    eighths = np.random.default_rng(seed).integers(-800, 800, (count, 4))
    eighths[:, 3] %= 8
    return (eighths / 8).astype(np.float32)


def _records(points: np.ndarray) -> np.ndarray:
    return points.view([(name, points.dtype) for name in NAMES])[:, 0]


def _lines(points: np.ndarray, delimiter: str = " ") -> bytes:
    row = delimiter.join(["%.3f"] * points.shape[1]) + "\n"
    return (row * len(points) % tuple(points.ravel().tolist())).encode()


def lzf(data: bytes) -> bytes:
    """An LZF stream, from h5py's compressor; literal runs where that gives up."""
    with h5py.File(BytesIO(), "w") as file:
        values = np.frombuffer(data, np.uint8)
        dataset = file.create_dataset("data", data=values, chunks=values.shape, compression="lzf")
        dataset.flush()
        skipped, packed = dataset.id.read_direct_chunk((0,))
    runs = (data[start : start + 32] for start in range(0, len(data), 32))
    return b"".join(bytes([len(run) - 1]) + run for run in runs) if skipped else packed


def _hdf5(path: Path, points: np.ndarray, form: str = "rows", **options: object) -> None:
    with h5py.File(path, "w") as file:
        if form == "columns":
            for name, column in zip(NAMES, points.T, strict=True):
                file[f"scan/{name}"] = column
        else:
            file.create_dataset("points", data=_records(points) if form == "table" else points, **options)


def _ply(path: Path, points: np.ndarray, encoding: str) -> None:
    header = f"ply\nformat {encoding} 1.0\nelement vertex {len(points)}\n"
    header += "".join(f"property float {name}\n" for name in NAMES) + "end_header\n"
    order = ">" if "big" in encoding else "<"
    body = _lines(points) if encoding == "ascii" else points.astype(order + "f4").tobytes()
    path.write_bytes(header.encode() + body)


def _pcd(path: Path, points: np.ndarray, encoding: str) -> None:
    header = f"VERSION .7\nFIELDS {' '.join(NAMES)}\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 1\n"
    header += f"WIDTH {len(points)}\nHEIGHT 1\nPOINTS {len(points)}\nDATA {encoding}\n"
    if encoding == "binary_compressed":
        packed = lzf(points.T.tobytes())
        body = np.array([len(packed), points.nbytes], "<u4").tobytes() + packed
    else:
        body = _lines(points) if encoding == "ascii" else points.tobytes()
    path.write_bytes(header.encode() + body)


def _las(path: Path, points: np.ndarray) -> None:
    import laspy

    cloud = laspy.create(point_format=0)
    cloud.header.scales = np.full(3, 1 / 8)
    cloud.x, cloud.y, cloud.z = points.T[:3]
    cloud.write(path)


def _csv(path: Path, points: np.ndarray, delimiter: str = ",", mark: bytes = b".") -> None:
    header = delimiter.join(NAMES).encode() + b"\n"
    path.write_bytes(header + _lines(points, delimiter).replace(b".", mark))


WRITERS: dict[str, Callable[[Path, np.ndarray], object]] = {
    "rows.h5": _hdf5,
    "gzip.h5": partial(_hdf5, compression="gzip", compression_opts=1),
    "table.h5": partial(_hdf5, form="table"),
    "columns.h5": partial(_hdf5, form="columns"),
    "rows.npy": np.save,
    "rows.npz": lambda path, points: np.savez_compressed(path, points=points),
    "rows.bin": lambda path, points: points.tofile(path),
    "ascii.ply": partial(_ply, encoding="ascii"),
    "little.ply": partial(_ply, encoding="binary_little_endian"),
    "big.ply": partial(_ply, encoding="binary_big_endian"),
    "ascii.pcd": partial(_pcd, encoding="ascii"),
    "binary.pcd": partial(_pcd, encoding="binary"),
    "compressed.pcd": partial(_pcd, encoding="binary_compressed"),
    "plain.las": _las,
    "compressed.laz": _las,
    "header.csv": _csv,
    "commas.csv": partial(_csv, delimiter=";", mark=b","),
    "spaces.xyz": lambda path, points: path.write_bytes(_lines(points)),
}
"""By file name. LAS keeps x, y and z only, and needs laspy."""


def write_oversized(folder: Path) -> list[Path]:
    """Small or sparse files that declare, or hold, more than fits in 2 GiB."""
    rows = 300_000_000
    for name, count in (("10-TiB.h5", 10 * 2**40 // 16), ("chunked.h5", rows)):
        with h5py.File(folder / name, "w") as file:
            file.create_dataset("coords", (count, 4), "i4", chunks=(1024, 4), compression="gzip")[0] = 1
    with h5py.File(folder / "columns.h5", "w") as file:
        for name in "xyz":
            file.create_dataset(name, (rows,), "f8", chunks=(1024,))[0] = 1
    npy = BytesIO()
    np.lib.format.write_array_header_1_0(npy, {"descr": "<i4", "fortran_order": False, "shape": (rows, 4)})
    vertices = f"element vertex {rows}\n" + "".join(f"property float {name}\n" for name in NAMES)
    headers = {
        "large.npy": npy.getvalue(),
        "large.bin": b"",
        "large.csv": b"x,y,z\n1,2,3\n",
        "large.ply": f"ply\nformat binary_little_endian 1.0\n{vertices}end_header\n".encode(),
        "large.pcd": f"FIELDS {' '.join(NAMES)}\nPOINTS {rows}\nDATA binary\n".encode(),
    }
    for name, header in headers.items():
        with open(folder / name, "wb") as stream:
            stream.write(header)
            stream.truncate(len(header) + 16 * rows)
    return sorted(folder.iterdir())
