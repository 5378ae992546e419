"""Where the layers meet CUDA: new threads and processes, a caller's graph, other streams and sharding."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import voxtool
from tests.helpers.optional import OnFirstUse, installed

torch, sp, layers = (
    OnFirstUse("torch"),
    OnFirstUse("voxtool.torch"),
    OnFirstUse("tests.helpers.sparse_layers"),
)
pytestmark = installed("torch")


def frame(device, count, side=32, channels=16):
    shape = (side,) * 3
    return layers.sparse(layers.voxels(0, count, shape), channels, device, shape=shape)


@pytest.mark.real_gpu
@pytest.mark.parametrize(
    "layer", ["sp.SubMConv3d(16, 16, 3)", "layers.unit(sp.SparseConv3d(16, 16, 3))", "sp.SparseMaxPool3d(2)"]
)
def test_a_layer_may_be_the_first_cuda_call_of_autograds_thread(layer, gpu):
    source = f"""if True:
        import torch, voxtool.torch as sp
        from tests.helpers import sparse_layers as layers
        model, x = {layer}.cuda(), layers.sparse(layers.voxels(), 16, "cuda")
        y = model(x).features
        y.backward(gradient := torch.randn_like(y))
        assert torch.equal(x.features.grad, *torch.autograd.grad(model(x).features, x.features, gradient))
    """
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr


@pytest.mark.real_gpu
def test_a_model_may_be_the_first_cuda_call_of_a_thread(gpu):
    model, x = layers.unet().to(gpu).eval(), frame(gpu, 2000, channels=4)
    for call in (model, sp.freeze(model, x), sp.SparseConv3d(4, 24, (1, 2, 5), 3).to(gpu)):
        with ThreadPoolExecutor(1) as thread:
            assert torch.equal(thread.submit(call, x).result().features, call(x).features)


@pytest.mark.real_gpu
def test_a_callers_graph_shares_no_scratch_with_later_calls(gpu):
    small, large = (
        layers.unit(sp.SubMConv3d(16, 16, 3, indice_key="k")).to(gpu).eval(),
        sp.SubMConv3d(16, 16, 7).to(gpu),
    )
    with torch.no_grad(), torch.cuda.stream(stream := torch.cuda.Stream()):
        x = small(frame(gpu, 2000))
        expected = small(x).features
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            found = small(x).features
            with pytest.raises(voxtool.OptionError, match="cannot capture it"):
                large(x)
        large(x)
        mine = [
            torch.zeros(size, dtype=torch.uint8, device=gpu)
            for size in range(512, 1 << 17, 512)
            for _ in range(8)
        ]
        graph.replay()
        assert not torch.cat(mine).any()
        assert torch.equal(found, expected)


@pytest.mark.real_gpu
def test_a_callers_graph_captures_a_backward_pass(gpu):
    def gradients(dy):
        return torch.autograd.grad(layer(x).features, (x.features, layer.weight, layer.bias), dy)

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        layer, x = sp.SubMConv3d(32, 64, 3, indice_key="k").to(gpu), frame(gpu, 5000, channels=32)
        x = layer(x).replace_feature(x.features)  # With the rulebook built, nothing waits for the GPU.
        dy = torch.randn(len(x.features), 64, device=gpu)
        expected = [2 * each for each in gradients(dy)]
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            found = gradients(dy)
        dy *= 2
        graph.replay()
        assert all(map(torch.equal, found, expected))
        assert all(map(torch.equal, gradients(dy), expected))


@pytest.mark.real_gpu
def test_layers_do_not_wait_for_a_long_kernel_on_another_stream(gpu):
    """It runs in a process of its own, because the first use of any kernel waits for the whole GPU."""
    source = """if True:
        import torch, voxtool.torch as sp
        from tests.helpers import sparse_layers as layers
        shape = (128,) * 3
        x = layers.sparse(layers.voxels(0, 400_000, shape), 16, "cuda", shape=shape)
        model = sp.SparseSequential(sp.SubMConv3d(16, 16, 3), sp.SparseConv3d(16, 16, 3, 2, 1)).cuda()
        own, other, done = torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.Event()
        with torch.no_grad(), torch.cuda.stream(own):
            model(x), model(x), torch.cuda._sleep(1000), torch.cuda.synchronize()
            with torch.cuda.stream(other):
                torch.cuda._sleep(4_000_000_000), done.record()
            model(x), own.synchronize()
        assert not done.query()
    """
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.real_gpu)])
def one_rank(request, monkeypatch):
    """The device of a process group of one."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    backend = "gloo" if request.param == "cpu" else "nccl"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield request.param
    torch.distributed.destroy_process_group()


def test_data_parallel_finds_the_parameters_behind_a_sparse_result(one_rank):
    model, x = layers.unet().to(one_rank), frame(one_rank, 2000, channels=4)
    model.unused = torch.nn.Linear(1, 1).to(one_rank)
    alone, shared = (
        copy.deepcopy(model),
        torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True),
    )
    for each in (alone, shared) * 2:
        each(x).features.square().sum().backward()
    assert model.unused.weight.grad is None
    layers.assert_all_equal(*([p.grad for p in each.parameters()][:-2] for each in (model, alone)))


def test_blocks_that_return_a_sparse_tensor_can_be_sharded(one_rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, x, mesh = (
        layers.unet().to(one_rank),
        frame(one_rank, 2000, channels=4),
        init_device_mesh(one_rank, (1,)),
    )
    whole = copy.deepcopy(model)
    for part in (model.stem, model.down, model.up, model.join, model):
        fully_shard(part, mesh=mesh)
    for each in (whole, model):
        each(x).features.square().sum().backward()
    found = [each.grad.full_tensor() for each in model.parameters()]
    layers.assert_all_close(found, [each.grad for each in whole.parameters()], 1e-5)
