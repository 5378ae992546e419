"""The control groups that limit this process: a container's, a Slurm job's, a systemd unit's."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

PROC = Path("/proc/self")


@cache
def limiting_groups(controller: str) -> list[Path]:
    """The folder of our group for `cpu` or `memory`, and of each above it. Any of them may set a limit."""
    with suppress(OSError, ValueError):
        return list(_groups(controller))
    return []


def _groups(controller: str) -> Iterator[Path]:
    ours = {}
    for line in (PROC / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            ours["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in (PROC / "mountinfo").read_text(errors="replace").splitlines():
        _, _, _, root, mount, *_, kind, _, options = line.split(" ")
        if kind in ours and (kind == "cgroup2" or controller in options.split(",")):
            # A container mounts only its own part of the tree.
            below = ours[kind].relative_to(root) if ours[kind].is_relative_to(root) else PurePosixPath()
            yield from (Path(mount, level) for level in (below, *below.parents))
