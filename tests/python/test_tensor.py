"""The Tensor class and its constructors, in one process."""

import copy
import pickle
import tomllib
from pathlib import Path

import numpy as np
import pytest

import plait as flow


def test_dtype_follows_the_data():
    assert flow.tensor([1, 2]).dtype is flow.long
    assert flow.tensor([1, 2.5]).dtype is flow.float
    assert flow.tensor(np.ones(2)).dtype is flow.double
    assert flow.tensor(True).dtype is flow.bool
    assert flow.Tensor([1, 2]).dtype is flow.float32
    assert flow.Tensor(2, 3).shape == flow.Tensor(flow.Size([2, 3])).shape == (2, 3)
    assert flow.full((2,), 7).dtype is flow.arange(3).dtype is flow.int64
    assert isinstance(flow.LongTensor([1]), flow.LongTensor)
    assert flow.ones(1).type(flow.HalfTensor).type() == "plait.HalfTensor"


def test_from_numpy_shares_memory_and_tensor_copies():
    array = np.zeros((2, 3), np.float32)
    shared, also_shared, copied = flow.from_numpy(array), flow.as_tensor(array), flow.tensor(array)
    shared[0, 1] = 5
    assert (array[0, 1], also_shared[0, 1].item(), copied[0, 1].item()) == (5, 5, 0)
    np.asarray(shared.T)[2, 1] = 7
    np.from_dlpack(shared)[0, 0] = 1
    assert array.tolist() == [[1, 5, 0], [0, 0, 7]]


def test_misaligned_arrays_are_copied():
    array = np.frombuffer(b"\0" + np.arange(3, dtype=np.float32).tobytes(), np.float32, offset=1)
    assert flow.from_numpy(array).add_(1).tolist() == [1, 2, 3]
    assert array.tolist() == [0, 1, 2]


def test_numpy_takes_bfloat16_and_tensors_that_require_grad():
    array = flow.tensor([1.5], dtype=flow.bfloat16, requires_grad=True).numpy()
    assert (array.dtype, array.tolist()) == (np.float32, [1.5])


def test_size_stays_a_size():
    shape = flow.empty(2, 3, 4).shape
    assert (shape[1:].numel(), (shape + (5,)).numel(), shape[-1]) == (12, 120, 4)  # noqa: RUF005
    assert repr(pickle.loads(pickle.dumps(shape))) == "plait.Size([2, 3, 4])"


def test_python_protocols():
    x = flow.arange(6).view(3, 2)
    assert [row.tolist() for row in reversed(x)] == [[4, 5], [2, 3], [0, 1]]
    assert (len(x), 5 in x, 6 in x, "abc"[x[1, 0]]) == (3, True, False, "c")
    assert f"{flow.tensor(2.5):.2f}" == "2.50"
    assert {x: 1}[x] == 1 and (x == "text") is False
    assert (np.float32(2) * x).tolist() == (x + x).tolist()


def test_augmented_assignment_writes_in_place():
    base = flow.zeros(2, 2)
    row = base[0]
    row += 2
    row **= 3
    base[1] -= flow.tensor([1.0, 2.0])
    assert base.tolist() == [[8, 8], [-1, -2]]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("is_global", [False, True])
def test_duplicates_keep_type_and_layout_but_not_memory(duplicate, is_global):
    layout = (
        {"placement": flow.placement("cpu", [0]), "sbp": flow.sbp.split(0)} if is_global else {}
    )
    original = flow.nn.Parameter(flow.tensor([1.0, 2.0], dtype=flow.bfloat16, **layout))
    original.note = "kept"
    twin = duplicate(original)
    assert (type(twin), repr(twin), twin.note) == (flow.nn.Parameter, repr(original), "kept")
    twin.data.zero_()
    assert original.tolist() == [1, 2]


def test_repr_shows_values_dtype_and_layout():
    assert repr(flow.tensor([[1.5, -2], [3, 4]])) == (
        "tensor([[ 1.5000, -2.0000],\n        [ 3.0000,  4.0000]])"
    )
    assert repr(flow.ones(2, dtype=flow.int8)) == "tensor([1, 1], dtype=plait.int8)"
    assert repr(flow.arange(2000)) == "tensor([   0,    1,    2,  ..., 1997, 1998, 1999])"
    text = repr(flow.ones(1, placement=flow.placement("cpu", [0]), sbp=flow.sbp.broadcast))
    assert 'placement=plait.placement(type="cpu", ranks=[0])' in text
    assert "sbp=(plait.sbp.broadcast,)" in text


@pytest.mark.parametrize(
    "ask",
    [
        lambda: flow.ones(1, device="cuda"),
        lambda: flow.ones(1).cuda(),
        lambda: flow.ones(1).to(flow.device("cuda", 0)),
        lambda: flow.nn.Linear(1, 1).to("cuda:1"),
    ],
)
@pytest.mark.skipif(flow.cuda.is_available(), reason="there is a GPU")
def test_asking_for_cuda_says_that_there_is_none(ask):
    assert flow.cuda.device_count() == 0
    with pytest.raises(RuntimeError, match=r"no CUDA back end|no NVIDIA driver|finds no GPU"):
        ask()


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (flow.empty, AssertionError),
        (flow.ones, AssertionError),
        (flow.randn, TypeError),
        (flow.tensor, TypeError),
    ],
)
def test_a_placement_needs_a_matching_sbp_and_no_device(make, error):
    here, whole = flow.placement("cpu", [0]), flow.sbp.broadcast
    for options in ({}, {"sbp": [whole, whole]}, {"sbp": whole, "device": "cpu"}):
        with pytest.raises(error):
            make([2], placement=here, **options)


def test_like_constructors_inherit_the_layout_unless_told_otherwise():
    x = flow.ones(
        2, 3, dtype=flow.int32, placement=flow.placement("cpu", [0]), sbp=flow.sbp.split(1)
    )
    assert (flow.zeros_like(x).sbp, x.new_ones(4, 4).dtype) == (x.sbp, flow.int32)
    assert flow.ones_like(x, sbp=flow.sbp.partial_sum).sbp == (flow.sbp.partial_sum,)
    assert x.new_zeros(4).sbp == (flow.sbp.broadcast,)
    assert flow.full_like(x, 2, device="cpu").is_local
    with pytest.raises(RuntimeError, match="placement"):
        _ = x.device


def test_global_mode_changes_constructors_but_not_the_helpers_of_ops():
    local = flow.ones(3, 3)
    with flow.utils.global_view.global_mode(True, flow.placement("cpu", [0]), flow.sbp.split(0)):
        assert flow.zeros(2).sbp == flow.tensor([1]).sbp == (flow.sbp.split(0),)
        assert flow.nn.BatchNorm1d(2).num_batches_tracked.sbp == (flow.sbp.broadcast,)
        assert local.tril()[[0, 2]].sum().item() == 4


def test_out_is_checked_before_it_is_written():
    x, out = flow.ones(2, 2), flow.zeros(2, dtype=flow.int64)
    for attempt in (flow.add, flow.matmul):
        with pytest.raises(RuntimeError):
            attempt(x, x, out=out)
    with pytest.raises(RuntimeError, match="cannot be written"):
        flow.matmul(x, x[0], out=out)
    assert out.tolist() == [0, 0]
    assert flow.matmul(x, x, out=flow.empty(2, 2)).tolist() == [[2, 2], [2, 2]]


@pytest.mark.parametrize(
    "key",
    [
        np.s_[1, ::2],
        np.s_[..., None, -1],
        np.s_[[0, 1], :, [3, -1]],
        np.s_[:, [[0], [2]], [1, 2]],
        np.s_[np.eye(2, 3) > 0],
    ],
)
def test_subscripts_read_and_write_as_in_numpy(key):
    array = np.arange(24).reshape(2, 3, 4)
    x = flow.tensor(array)
    np.testing.assert_array_equal(x[key].numpy(), array[key], strict=True)
    x[key] = -x[key]
    array[key] = -array[key]
    np.testing.assert_array_equal(x.numpy(), array)


def test_half_precision_means_do_not_overflow():
    assert flow.full((70000,), 3.0, dtype=flow.float16).mean().item() == 3


def test_a_generator_returns_to_its_saved_state():
    generator = flow.Generator().manual_seed(flow.seed())
    state = generator.get_state()
    first = flow.empty(4, dtype=flow.uint8).random_(generator=generator)
    assert first.equal(flow.empty_like(first).random_(generator=generator.set_state(state)))


def test_no_out_is_written_unless_all_fit():
    values, indices = flow.zeros(3), flow.zeros(2, dtype=flow.int64)
    with pytest.raises(RuntimeError, match="sort: the result has shape"):
        flow.sort(flow.ones(3), out=(values, indices))
    assert not values.any()


def test_the_version_is_that_of_the_project():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    assert flow.__version__ == project["project"]["version"]
