"""Launches bounds.cu."""

from torch import Tensor

from voxtool.backends.cuda import runtime
from voxtool.core.limits import MAX_DIMS, check_rows
from voxtool.torch.engines.cuda.stream import TorchStream

SOURCE = "torch/engines/cuda/bounds.cu"
_COLUMNS, _STATE_BYTES, _SIGN = MAX_DIMS + 1, 64, 1 << 31
_THREADS, _MOST_BLOCKS = 256, 1024


def bound_rows(stream: TorchStream, coords: Tensor) -> tuple[list[int], list[int], bool]:
    """Each column's least and greatest value, and whether the rows are distinct. It waits for the GPU.

    The rows are contiguous int32 of any sign, and there are some.
    """
    (count, columns), kernel, mailbox = coords.shape, runtime.kernel(SOURCE, "bound_rows"), runtime.mailbox()
    check_rows(count)
    slots = 2 << count.bit_length()
    state, _owner = stream.scratch(size := _STATE_BYTES + 4 * slots)
    job = kernel.pack(
        coords=stream.address(coords),
        state=state,
        slots=state + _STATE_BYTES,
        answers=mailbox.address,
        count=count,
        columns=columns,
        slot_mask=slots - 1,
    )
    stream.fill(state, size, 0xFF)
    mailbox.expect()
    kernel.launch(min(runtime.blocks_for(count, _THREADS), _MOST_BLOCKS), _THREADS, stream.handle, job)
    found = mailbox.receive(2 * _COLUMNS + 1, stream.handle)
    lows = [each - _SIGN for each in found[:columns]]
    return lows, [_SIGN - 1 - each for each in found[_COLUMNS : _COLUMNS + columns]], bool(found[-1])
