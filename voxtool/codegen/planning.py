"""A model's `Program` for one architecture, from the plan that `load_model` runs. It needs no GPU."""

from collections.abc import Iterator, Mapping, Sequence

from cupy.cuda import nvrtc

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.compiler import KernelSpec
from voxtool.backends.cuda.occupancy import Bounded
from voxtool.backends.cuda.schedule import Schedule
from voxtool.codegen.cards import CARDS
from voxtool.codegen.memory import AbsentStream
from voxtool.codegen.program import Output, Program
from voxtool.core.errors import DeviceError
from voxtool.core.extras import install_hint
from voxtool.core.results import Array
from voxtool.networks.fixed.capacity import Room
from voxtool.networks.model import FLOATS, Model
from voxtool.networks.model.cuda_points import PointsPlan
from voxtool.networks.model.saved import SavedModel

INTAKE = KernelSpec("codegen/intake.cu", "take_points")


def cuda_major(architectures: Sequence[int]) -> int:
    """The CUDA that compiles the kernels. It must know these cards, since PTX is slow to load."""
    for architecture in set(architectures) - set(nvrtc.getSupportedArchs()):
        version = ".".join(map(str, nvrtc.getVersion()))
        raise DeviceError(f"NVRTC {version} cannot compile for sm_{architecture}.", install_hint("cuda13"))
    return nvrtc.getVersion()[0]


def plan_program(
    saved: SavedModel, model: Model, architecture: int, points: int, rooms: Mapping[int, Room]
) -> Program:
    """For one frame of up to so many points, with a `Room` for each level."""
    multiprocessors, shared_kib = CARDS[architecture]
    gpu = runtime.AbsentGpu.of(architecture, multiprocessors, shared_kib << 10)
    stream, capacities = AbsentStream(gpu), {level: room.capacity for level, room in rooms.items()}
    with gpu.current():
        plan = PointsPlan(stream, model, capacities, saved.usual_rows, saved.fixed_voxel_options(), points)
        intake = _intake(plan)
    program = Program(architecture, stream)
    program.add(stream.setup.entries)
    program.end_setup()
    program.add([*intake.entries, *plan.schedule.entries])
    program.lanes = len(plan.schedule.lanes)

    program.rooms.append(("points", plan.point_rows))
    program.rooms += [(rooms[level].layer, plan.chain.levels[level].rows) for level in sorted(rooms)]
    for name, array, rows in _outputs(plan, model, saved.output_names):
        addresses = program.words([stream.address(array), rows.count if rows else 0])
        described = name, array.dtype.name, array.itemsize, array.shape
        program.outputs.append(Output(*described, addresses, rows.slot if rows else 0))
    return program


def _intake(plan: PointsPlan) -> Schedule:
    """The one launch that reads the caller's memory."""
    schedule, kernel, (capacity, width) = Schedule(), runtime.loaded(INTAKE), plan.points.shape
    addresses = {"points": plan.points.data.ptr, "count": plan.point_count.data.ptr}
    job = kernel.pack(given_points=0, given_count=0, capacity=capacity, width=width, **addresses)
    kernel.launch(kernel.resident_blocks(256), 256, schedule.lanes[0], job)
    return schedule


def _outputs(
    plan: PointsPlan, model: Model, names: Sequence[str]
) -> Iterator[tuple[str, Array, Bounded | None]]:
    """Each array under its name in `infer`'s result, with its rows unless it is dense."""
    for name, value in zip(names, model.outputs, strict=True):
        group, array = f"outputs/{name}/" if len(names) > 1 else "", plan.arrays[value]
        if value.level is None:
            yield f"{group}dense", array, None
            continue
        level = plan.chain.levels[value.level]
        if value.dtype in FLOATS:
            yield f"{group}features", array, level.rows
        else:
            yield f"{group}labels", array.reshape(len(array)), level.rows
        yield f"{group}coords", level.coords, level.rows
        if value.level == 0:
            per_point = plan.voxelizer.per_point
            yield f"{group}inverse", per_point["input_inverse"], plan.point_rows
            if per_point["point_voxels"] is not None:
                yield f"{group}point_voxels", per_point["point_voxels"], plan.point_rows
