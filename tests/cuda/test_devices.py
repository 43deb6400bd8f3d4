"""Tensors on "cuda" beside those on the CPU, on one rank and on several."""

import copy
import io
import itertools
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import plait as flow
from plait import comm, nn
from plait.sbp import broadcast, partial_sum, split
from plait.utils.data import DataLoader, TensorDataset
from support import gpu
from support.on_ranks import as_test, scenario
from support.spread import sbps_for, spread

pytestmark = gpu.needs_gpu
rank = flow.env.get_rank()
VALUES = np.arange(24.0, dtype=np.float32).reshape(4, 6)


@scenario(1)
def a_tensor_goes_there_and_back():
    x = flow.tensor(VALUES).cuda()
    assert (x.is_cuda, x.is_cpu, x.device) == (True, False, flow.device("cuda", 0))
    assert x.cuda() is x
    assert x.to("cuda:0", copy=True).data_ptr() != x.data_ptr()
    assert repr(x[0, :2]) == "tensor([0., 1.], device='cuda:0')"
    assert_array_equal(x.T[::2].cpu().numpy(), VALUES.T[::2])
    assert_array_equal(flow.tensor(VALUES).T[::2].to("cuda", flow.int16).numpy(), VALUES.T[::2])
    x.numpy()[:] = 0
    assert x[3, 5].item() == 23
    host = flow.zeros(6, 8, dtype=flow.float64)
    host[:, ::2] = x.T
    x[1::2, 1] = flow.tensor([-1, -2])
    assert_array_equal(host.numpy()[:, ::2], VALUES.T)
    assert x[:, 1].tolist() == [1, -1, 13, -2]
    assert flow.empty(0, 3).cuda().cpu().shape == (0, 3)


@scenario(1)
def an_array_may_change_as_soon_as_its_copy_returns():
    # More than one page of pinned memory, and then many copies that share one.
    values = np.arange(5_000_001, dtype=np.int32)
    large = flow.from_numpy(values).cuda()
    small = []
    for i in range(50):
        values[:] = i
        small.append(flow.from_numpy(values[:3]).cuda())
    assert_array_equal(large.numpy(), np.arange(5_000_001))
    assert [each.tolist() for each in small] == [[i] * 3 for i in range(50)]


@scenario(1)
def new_tensors_follow_their_models():
    x = flow.ones(2, 3, device="cuda")
    made = [
        flow.zeros_like(x), x.new_full((2,), 3), x.new_tensor([1]), flow.tensor(x),
        flow.as_tensor(VALUES, device="cuda"), flow.as_tensor(x), flow.eye(2, device=0),
        flow.randperm(3, device="cuda"), flow.linspace(0, 1, 3, device=x.device),
        flow.empty_strided((2, 2), (1, 2), device="cuda"), flow.ones(1).to(x),
        flow.ones(1).type_as(x), flow.rand_like(x),
        copy.deepcopy(x), pickle.loads(pickle.dumps(x)), x * flow.tensor(2.0), flow.tensor(2.0) - x,
        x[flow.tensor([1, 0])], x[[1, 0]], x[flow.tensor([True, False])],
    ]  # fmt: skip
    assert [each.is_cuda for each in made] == [True] * len(made)
    drawn = [
        flow.rand(5, device=each, generator=flow.Generator(each).manual_seed(3)).tolist()
        for each in ("cpu", "cuda")
    ]
    assert drawn[0] == drawn[1]
    assert not flow.zeros_like(x, device="cpu").is_cuda
    with gpu.by_default():
        assert flow.get_default_device() == x.device
        assert (flow.ones(1).is_cuda, flow.ones(1, device="cpu").is_cuda) == (True, False)
    assert flow.get_default_device() == flow.device("cpu")


@scenario(1)
def a_mix_of_devices_is_refused():
    x, y = flow.ones(2, 2, device="cuda"), flow.ones(2, 2)
    for call in (lambda: x + y, lambda: y @ x, lambda: flow.cat([x, y]), lambda: y.add_(x)):
        with pytest.raises(RuntimeError, match=r"same device.* (cuda.* cpu|cpu.* cuda)"):
            call()
    with pytest.raises(RuntimeError, match="rank 0 uses cuda:0, not cuda:3"):
        x.to("cuda:3")
    with pytest.raises(RuntimeError, match="grad"):
        x.requires_grad_().grad = y


@scenario(1)
def a_bad_index_raises_at_the_next_read():
    with pytest.raises(IndexError, match="7"):
        flow.ones(3, device="cuda").index_select(0, flow.tensor([7], device="cuda")).tolist()
    assert flow.ones(3, device="cuda").sum().item() == 3


@scenario(1)
def gradients_and_optimizers_cross_devices():
    x = flow.tensor([1.0, 2.0], requires_grad=True)
    (x.cuda() ** 2).cpu().sum().backward()
    assert (x.grad.is_cuda, x.grad.tolist()) == (False, [2, 4])

    def train(devices):
        flow.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Dropout(0.2)).double()
        optimizer = flow.optim.AdamW(model.parameters(), lr=0.1, eps=1e-3)
        for device in devices:
            optimizer.zero_grad(set_to_none=False)
            model.to(device)(flow.tensor(VALUES, device=device).double()).sin().mean().backward()
            optimizer.step()
        return model.state_dict()

    moved, stayed = train(["cpu", "cuda", "cuda", "cpu", "cuda"]), train(["cpu"] * 5)
    for name, value in moved.items():
        assert value.is_cuda
        assert_allclose(value.numpy(), stayed[name].numpy(), 1e-8, 1e-9)


@scenario(1)
def a_file_loads_on_either_device():
    model, other, file = nn.Linear(3, 2).cuda().bfloat16(), nn.Linear(3, 2).cuda(), io.BytesIO()
    flow.save(model.state_dict(), file)
    for location in (None, "cuda"):
        state = flow.load(io.BytesIO(file.getvalue()), map_location=location)
        assert state["bias"].is_cuda == (location == "cuda")
        other.reset_parameters()
        other.load_state_dict(state)
        assert other.weight.tolist() == model.weight.tolist()
    other.load_state_dict({"weight": VALUES[:2, :3], "bias": np.array([4, 5])})
    assert (other.weight.tolist(), other.bias.tolist()) == (VALUES[:2, :3].tolist(), [4, 5])


@scenario(1)
def memory_is_counted_cached_and_refused_with_sizes():
    held, size = flow.cuda.memory_allocated(), 40 << 20
    flow.cuda.reset_peak_memory_stats()
    address = flow.empty(size, dtype=flow.uint8, device="cuda").data_ptr()
    assert flow.cuda.memory_allocated() == flow.memory.held("cuda") == held
    assert flow.cuda.max_memory_allocated() == held + size
    assert flow.empty(size, dtype=flow.uint8, device="cuda").data_ptr() == address
    reserved = flow.cuda.memory_reserved()
    flow.cuda.empty_cache()
    assert flow.cuda.memory_reserved() <= reserved - size

    free, total = flow.cuda.mem_get_info()
    with pytest.raises(
        RuntimeError, match=rf"out of memory.* {2 * total} bytes.*cuda:0.* are free"
    ):
        flow.empty(2 * total, dtype=flow.uint8, device="cuda")
    graph = flow.nn.Graph.trace(lambda x: x.expand(total // 2).exp().sum())
    with pytest.raises(RuntimeError, match="out of memory: the graph needs"):
        graph(flow.ones(1, device="cuda"))
    # The second fits only if the first is given back.
    for share in (0.5, 0.6):
        flow.empty(int(free * share), dtype=flow.uint8, device="cuda")
    flow.cuda.empty_cache()
    assert flow.ones(3, device="cuda").sum().item() == 3


@scenario(1)
def dlpack_shares_the_memory():
    class Foreign:
        def __dlpack_device__(self):
            return x.__dlpack_device__()

        def __dlpack__(self, *, stream, **options):
            assert stream > 2
            return x.__dlpack__(stream=stream, **options)

    x = flow.tensor(VALUES, device="cuda").T
    assert x.__dlpack_device__() == (2, 0)
    for same in (flow.from_dlpack(Foreign()), flow.from_dlpack(flow.to_dlpack(x))):
        assert (same.is_cuda, same.data_ptr(), same.stride()) == (True, x.data_ptr(), (1, 6))
        same += 1
    assert_array_equal(np.from_dlpack(x, device="cpu"), VALUES.T + 2)
    assert flow.from_dlpack(VALUES, device="cuda").is_cuda
    with pytest.raises(BufferError, match="no CUDA stream"):
        x.__dlpack__(stream=0)


@scenario(1)
def a_graph_may_span_both_devices():
    def build(x):
        y = (x.cuda() * 2).exp().sin() + flow.tensor([1.0], device="cuda")
        return (y.cpu() + 1).cuda().cos().neg().abs(), x + 1

    graph = flow.nn.Graph.trace(build)
    for scale in (0.01, 0.02, 0.03):
        there, here = graph(flow.tensor(VALUES * scale))
        assert (there.is_cuda, here.is_cuda) == (True, False)
        assert_allclose(
            there.numpy(), abs(np.cos(np.sin(np.exp(VALUES * scale * 2)) + 2)), 1e-4, 1e-5
        )


@scenario(1)
def a_saved_plan_runs_without_its_code():
    model, file = nn.Sequential(nn.Linear(6, 3), nn.Tanh(), nn.Linear(3, 2)).cuda(), io.BytesIO()
    graph, x = nn.Graph.trace(model), flow.tensor(VALUES, device="cuda")
    graph.enable_save_runtime_state_dict()
    graph(x)
    flow.save(graph.runtime_state_dict(), file)
    loaded = nn.Graph()
    loaded.load_runtime_state_dict(flow.load(io.BytesIO(file.getvalue())))
    for scale in (0.1, 0.2, 0.3):
        y = loaded(x * scale)
        assert (y.is_cuda, y.tolist()) == (True, model(x * scale).tolist())
    with pytest.raises(RuntimeError, match=r"no plan .* on cpu\].* saved: .* on cuda\]"):
        loaded(x.cpu())


@scenario(1)
def a_forked_worker_is_told_that_it_has_no_gpu():
    rows = TensorDataset(flow.tensor(VALUES, device="cuda"))
    assert [x.is_cuda for (x,) in DataLoader(rows, 2)] == [True, True]
    with pytest.raises(RuntimeError, match=r'forked process.* multiprocessing_context="spawn"'):
        list(DataLoader(rows, 2, num_workers=1, timeout=60))


@scenario(4)
def a_loader_puts_its_batches_on_the_gpus():
    line, rows = flow.placement("cuda", [3, 1, 2]), TensorDataset(flow.tensor(VALUES))
    for workers in (0, 1):
        with gpu.by_default():
            batches = [x for (x,) in DataLoader(rows, 3, placement=line, num_workers=workers)]
        assert [(x.placement, x.sbp) for x in batches] == [(line, (split(0),))] * 2
        assert_array_equal(np.concatenate([x.numpy() for x in batches]), VALUES)


def check_moves(whole, places):
    for source, target in places:
        for before, after in itertools.product(sbps_for(whole.ndim), repeat=2):
            moved = spread(whole, source, before).to_global(target, after)
            assert (moved.placement, moved.sbp) == (target, (after,))
            assert_array_equal(moved.numpy(), whole, f"{source} {before} {target} {after}")


@scenario(4)
def every_move_within_and_between_types_of_device():
    line, some = flow.placement.all("cuda"), flow.placement("cuda", [3, 1, 2])
    hosts = flow.placement("cpu", [0, 1])
    places = [(line, line), (some, some), (line, some), (hosts, some), (some, hosts)]
    for shape in ((4, 8), (3, 5), ()):
        check_moves(np.arange(1.0, np.prod(shape) + 1).reshape(shape), places)


@scenario(4)
def every_dtype_is_summed():
    line = flow.placement.all("cuda")
    for dtype in (bool, "uint8", "int8", "int16", "int32", "int64", "float16", "float32"):
        whole = (np.arange(8) % 3).astype(dtype)
        for sbp in (broadcast, split(0)):
            moved = spread(whole, line, partial_sum).to_global(sbp=sbp)
            assert_array_equal(moved.numpy(), whole, strict=True)
    narrow = flow.full((8,), rank, dtype=flow.bfloat16).to_global(line, partial_sum)
    assert narrow.tolist() == [6] * 8


@scenario(4)
def other_reductions_keep_a_nan():
    whole = np.array([[1, 2, 3], [0.5, np.nan, 2], [2, 1, -1], [3, 0, 0.25]])
    x = spread(whole, flow.placement.all("cuda"), split(0))
    assert_array_equal(x.amax(0).numpy(), whole.max(0))
    assert_array_equal(x.amin(0).numpy(), whole.min(0))
    assert_array_equal(x.prod(0).numpy(), whole.prod(0))
    assert_allclose(x.logsumexp(0).numpy(), np.log(np.exp(whole).sum(0)))


@scenario(4)
def a_global_tensor_keeps_its_ranks_and_sends_its_gradient_back():
    x = spread(VALUES, flow.placement("cpu", [2, 0]), split(1), requires_grad=True)
    y = x.cuda()
    assert (y.placement, y.sbp) == (flow.placement("cuda", [2, 0]), x.sbp)
    with pytest.raises(RuntimeError, match=r"on ranks \[2, 0\] and input 1 is on cuda ranks"):
        x + y
    y.square().sum().backward()
    assert x.grad.placement == x.placement
    assert_array_equal(x.grad.numpy(), 2 * VALUES)

    piece = flow.full((1,), float(rank), requires_grad=True)
    piece.to_global(flow.placement.all("cuda"), split(0)).square().sum().backward()
    assert (piece.grad.is_cuda, piece.grad.item()) == (False, 2 * rank)
    if rank == 0:
        comm.send(piece.detach().cuda(), 1)
    if rank == 1:
        assert comm.recv(0).device == flow.device("cuda", flow.cuda.current_device())


@scenario(2)
def a_recomputed_data_parallel_step_is_that_of_the_cpu():
    def step(device):
        flow.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout()).to(device)
        model.unused = nn.Parameter(flow.ones(1, device=device))
        nn.parallel.DistributedDataParallel(model, device_ids=[rank])
        flow.utils.checkpoint.checkpoint(model, flow.tensor(VALUES + rank)).sin().sum().backward()
        assert model.unused.grad is None
        return model[1].weight.grad.tolist(), model[1].running_mean.tolist()

    assert_allclose(step("cuda"), step("cpu"), atol=1e-4)


test_scenario = as_test(__file__, gpu.ON_GPU)
