"""`voxtool.stats`."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import Any

from voxtool.backends.device import choose_device
from voxtool.core.errors import DataError, OptionError
from voxtool.inputs import ReadOptions
from voxtool.jobs.batch.inputs import find_inputs
from voxtool.jobs.intake import Intake
from voxtool.jobs.network import configure
from voxtool.jobs.stats import StatsJob, collect
from voxtool.jobs.voxelize import VoxelFlags
from voxtool.networks.statistics import Statistics
from voxtool.parallel import InProcess
from voxtool.remote.catalog import remembering

Path = str | os.PathLike[str]


@remembering()
def stats(
    inputs: Path | Iterable[Path],
    *,
    preset: str | None = None,
    config: Path | None = None,
    include: str | Sequence[str] = (),
    device: str = "auto",
    merge: bool = False,
    shift: bool = False,
    incomplete: bool = False,
    **options: Any,
) -> Statistics:
    """Count each layer's voxels, pairs and multiply-accumulates over a dataset, in this process.

    Args:
        inputs: Files, folders, globs or `@list.txt`, as the command takes them.
        preset: A preset's name, such as `second-kitti`.
        config: The path of a network TOML, in place of `preset`.
        include: Globs that the files in a folder must match.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        merge: Coalesce duplicate voxels first.
        shift: Subtract each axis's minimum first; for parent layers, in whole strides.
        incomplete: Leave out the files that cannot be counted, and list them in `failures`.
        options: The options of `voxtool.read`, and the voxel settings of `voxtool.voxelize`.

    Returns:
        The fields of the command's JSON, such as `layers[0].voxels.max`.
    """
    names = [os.fspath(each) for each in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]
    if not names:
        raise OptionError("There are no inputs.", "Give files, folders or globs.")
    voxels = {item.name: options.pop(item.name) for item in fields(VoxelFlags) if item.name in options}
    intake = Intake(ReadOptions.from_keywords(options), VoxelFlags(**voxels), merge, shift)
    network = configure(preset, None if config is None else os.fspath(config), intake)
    job = StatsJob(network, intake, for_python=True)
    found = collect(
        job,
        find_inputs(names, [include] if isinstance(include, str) else include, intake.reading),
        InProcess(choose_device(str(device))),
    )
    if found.failures and not incomplete:
        first = found.failures[0].error.splitlines()[0]
        raise DataError(
            f"{len(found.failures):,} files could not be counted, such as {first}",
            "Give incomplete=True to count the others, and find each one's error in `failures`.",
        )
    return found
