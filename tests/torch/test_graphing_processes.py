"""A graphed model on other streams, in other threads, and under DistributedDataParallel."""

import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.helpers.optional import OnFirstUse, installed

torch, layers = OnFirstUse("torch"), OnFirstUse("tests.helpers.sparse_layers")
helpers = OnFirstUse("tests.helpers.graphed")
pytestmark = installed("torch")

TWO_RANKS = """
    import sys
    from copy import deepcopy

    import torch
    from torch import distributed, nn

    import voxtool
    import voxtool.torch as sp
    from tests.helpers import graphed as helpers, sparse_layers as layers

    distributed.init_process_group("gloo")
    rank, device = distributed.get_rank(), sys.argv[1]
    model, example = layers.unet().to(device), helpers.frame(device, rank, 100)
    eager, fast = deepcopy(model), sp.graphed(model, example)
    both = [nn.parallel.DistributedDataParallel(each) for each in (fast, eager)]
    for step, count in enumerate((90, 400 if rank else 50, 120)):  # One rank has a frame that does not fit.
        frames = [helpers.frame(device, 10 * step + 2 * rank + half, count) for half in range(2)]
        for each in both:
            each.zero_grad()
            with each.no_sync():
                helpers.step(each, frames[0])
            helpers.step(each, frames[1])
        found = ([[p.grad for p in each.parameters()], list(each.buffers())] for each in both)
        helpers.assert_near(*found, 1e-4)
    assert device == "cpu" or fast.ungraphed_calls == 2 * rank
    for refused in (both[1], nn.SyncBatchNorm.convert_sync_batchnorm(layers.unet().to(device))):
        try:
            sp.graphed(refused, example)
        except voxtool.OptionError as error:
            print("waits for other processes" in error.cause, flush=True, end=" ")
    distributed.destroy_process_group()
"""


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.real_gpu)])
def test_two_ranks_train_as_they_do_eagerly(where, tmp_path):
    (script := tmp_path / "script.py").write_text(textwrap.dedent(TWO_RANKS))
    options = "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    command = [sys.executable, "-m", "torch.distributed.run", *options, script, where]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("True") == 4


@pytest.mark.real_gpu
def test_calls_on_other_streams_and_in_other_threads_take_turns():
    twins = helpers.Twins(layers.unet().eval(), helpers.frame("cuda"))
    frames = [helpers.frame("cuda", seed, 100 + 20 * seed) for seed in range(8)]

    def gradients(model, x):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            found = torch.autograd.grad(helpers.loss_of(model(x)), [x.features, *model.parameters()])
        stream.synchronize()
        return found

    torch.cuda.synchronize()
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(gradients, [twins.fast] * len(frames), frames))
    helpers.assert_near(found, [gradients(twins.eager, x) for x in frames], 1e-4)
    assert not twins.fast.ungraphed_calls


@pytest.mark.real_gpu
def test_wide_layers_on_many_rows_with_repeats_give_the_same_bits_each_time():
    """Here tables are sorted, and the lanes run side by side for long enough that a missing wait shows."""
    shape = 40, 50, 60
    x = helpers.frame("cuda", 1, 90_000, shape=shape, repeats=3000)
    model = layers.unet(activation=torch.nn.Tanh, width=128)
    twins = helpers.Twins(model, helpers.frame("cuda", 0, 70_000, shape=shape), 1e-3)
    twins.check(x)
    twins.poison()
    runs = [layers.step(twins.fast, x) for _ in range(4)]
    for later in runs[1:]:
        layers.assert_all_equal(later, runs[0])
    assert next(iter(twins.fast._variants.values())).room.takes_repeats
