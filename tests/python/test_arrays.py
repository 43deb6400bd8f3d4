"""Sharing memory with NumPy. tests/peers/test_arrays.py does the same with PyTorch."""

import ctypes
import gc
import weakref

import numpy as np
import pytest

import plait as flow
from plait.sbp import split

DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]
VIEWS = {
    "dense": lambda a: a,
    "transposed": lambda a: a.transpose(2, 0, 1),
    "stepped": lambda a: a[1:, ::2, 1::3],
    "reversed": lambda a: a[::-1, :, ::-2],
    "0-d": lambda a: a[1, 2, 3, ...],
}


class OldProducer:
    """An array of a library from before DLPack 1."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("wrap", [lambda a: a, OldProducer], ids=["versioned", "old"])
def test_a_round_trip_keeps_the_address_the_strides_and_the_dtype(view, wrap):
    for dtype in DTYPES:
        array = VIEWS[view]((np.arange(60).reshape(3, 4, 5) % 7).astype(dtype))
        x = flow.from_dlpack(wrap(array))
        assert (x.data_ptr(), x.dtype.name) == (array.ctypes.data, dtype)
        assert x.stride() == tuple(each // array.itemsize for each in array.strides)
        assert x.clone().tolist() == array.tolist()
        for back in np.from_dlpack(wrap(x)), np.asarray(x), x.numpy():
            assert (back.ctypes.data, back.strides) == (array.ctypes.data, array.strides)
            assert (back.shape, back.dtype) == (array.shape, array.dtype)


@pytest.mark.parametrize("view", [v for v in VIEWS if v != "0-d"])
def test_ops_read_and_write_through_foreign_strides(view):
    base = np.random.default_rng(0).normal(size=(6, 8, 70)).astype(np.float32)
    expected = base.copy()
    array, same = VIEWS[view](base), VIEWS[view](expected)
    x = flow.from_dlpack(array)
    exp = np.exp(same)
    pairs = [
        (x @ x.mT, same @ same.swapaxes(1, 2)),
        (x.sum(0), same.sum(0)),
        (x.softmax(-1), exp / exp.sum(-1, keepdims=True)),
        (x.reshape(-1), same.reshape(-1)),
        (x[[1, 0]], same[[1, 0]]),
        (x.cumsum(2), same.cumsum(2)),
        (x.sort(2).values, np.sort(same, 2)),
        (x.double(), same),
    ]
    for ours, theirs in pairs:
        np.testing.assert_allclose(ours.numpy(), theirs, atol=1e-4)
    x.mul_(2)
    same *= 2
    assert np.array_equal(base, expected)


def test_empty_arrays_go_both_ways():
    assert flow.from_dlpack(np.zeros((0, 3))).shape == (0, 3)
    assert np.from_dlpack(flow.zeros(2, 0)).shape == (2, 0)


@pytest.mark.parametrize("take", [flow.from_dlpack, flow.from_numpy, flow.as_tensor])
def test_an_array_lives_as_long_as_a_view_of_its_tensor(take):
    array = np.arange(6.0)
    alive = weakref.ref(array)
    view = take(array)[2:]
    del array
    gc.collect()
    assert alive() is not None
    assert view.tolist() == [2, 3, 4, 5]
    del view
    assert alive() is None


@pytest.mark.parametrize("lend", [np.from_dlpack, np.asarray, flow.to_dlpack])
def test_memory_is_held_until_its_borrower_lets_go(lend):
    gc.collect()
    before = flow._C.memory_held()
    borrowed = lend(flow.ones(1 << 16))
    assert flow._C.memory_held() - before == 4 << 16
    del borrowed
    assert flow._C.memory_held() == before


@pytest.mark.parametrize("take", [flow.from_dlpack, flow.from_numpy, flow.as_tensor])
def test_a_read_only_array_is_shared_and_stays_as_it_is(take):
    array = read_only(np.arange(4.0))
    x = take(array)
    assert x.data_ptr() == array.ctypes.data
    for write in x.zero_, lambda: x[1:].add_(1), lambda: x.__setitem__([0], 1):
        with pytest.raises(RuntimeError, match="read-only"):
            write()
    assert not x.numpy().flags.writeable
    assert not np.from_dlpack(x).flags.writeable
    with pytest.raises(BufferError, match="read-only"):
        x.__dlpack__()
    assert x.to_global(flow.placement.all("cpu"), flow.sbp.split(0)).add_(1).sum().item() == 10
    assert array.tolist() == [0, 1, 2, 3]


def test_copy_says_whether_memory_is_shared():
    array = read_only(np.arange(3.0))
    assert flow.from_dlpack(array, copy=True).add_(1).tolist() == [1, 2, 3]
    x = flow.zeros(3)
    np.from_dlpack(x, copy=True)[0] = np.array(x)[1] = 1
    np.from_dlpack(x, copy=False)[2] = 2
    assert x.tolist() == [0, 0, 2]
    with pytest.raises(ValueError, match="uncopied"):
        np.asarray(x, np.float64, copy=False)
    misaligned = np.frombuffer(b"\0" + array.tobytes(), offset=1)
    assert flow.from_dlpack(misaligned).tolist() == [0, 1, 2]
    with pytest.raises(BufferError, match="not aligned"):
        flow.from_dlpack(misaligned, copy=False)


def test_a_capsule_carries_bfloat16_and_is_used_once():
    x = flow.tensor([1.5, -2], dtype=flow.bfloat16, requires_grad=True)
    capsule = flow.utils.dlpack.to_dlpack(x)
    back = flow.utils.dlpack.from_dlpack(capsule)
    assert (back.dtype, back.data_ptr(), back.tolist()) == (x.dtype, x.data_ptr(), [1.5, -2])
    assert '"used_dltensor"' in repr(capsule)
    with pytest.raises(RuntimeError, match="only once"):
        flow.from_dlpack(capsule)


def test_max_version_selects_the_capsule_and_a_newer_one_is_refused():
    x = flow.ones(2)
    assert '"dltensor"' in repr(x.__dlpack__(max_version=(0, 8)))
    capsule = x.__dlpack__(max_version=(2, 0), stream=None, dl_device=x.__dlpack_device__())
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    major = ctypes.c_uint32.from_address(pointer_of(capsule, b"dltensor_versioned"))
    assert major.value == 1
    major.value = 2
    with pytest.raises(BufferError, match="DLPack 2"):
        flow.from_dlpack(capsule)


def test_tensor_and_as_tensor_keep_the_dtype_of_any_librarys_array():
    array = np.arange(3.0)
    shared, copied = flow.as_tensor(OldProducer(array)), flow.tensor(OldProducer(array))
    array[0] = 7
    assert (shared.tolist(), copied.tolist()) == ([7, 1, 2], [0, 1, 2])
    assert shared.dtype is copied.dtype is flow.float64


def test_what_cannot_be_shared_is_named():
    everywhere = flow.ones(2, placement=flow.placement.all("cpu"), sbp=flow.sbp.broadcast)
    for call, error, words in [
        (lambda: flow.from_dlpack([1]), TypeError, "got list"),
        (lambda: flow.from_dlpack(None), TypeError, "got NoneType"),
        (lambda: flow.from_dlpack(np.ones(2, np.complex64)), TypeError, "complex64"),
        (lambda: flow.from_dlpack(np.ones(2, np.uint16)), TypeError, "uint16"),
        (lambda: flow.from_dlpack(np.ones(2, ">f4")), BufferError, "byte order"),
        (lambda: flow.from_dlpack(np.ones((1,) * 20)), RuntimeError, "at most 12"),
        (lambda: flow.from_dlpack(everywhere), BufferError, "to_local"),
        (lambda: np.from_dlpack(everywhere), BufferError, "to_local"),
        (lambda: np.from_dlpack(flow.ones(2, requires_grad=True)), BufferError, "detach"),
        (lambda: flow.ones(2).__dlpack__(stream=1), BufferError, "no stream"),
        (lambda: flow.ones(2).__dlpack__(dl_device=(10, 0)), BufferError, "device"),
        (lambda: flow.to_dlpack(np.ones(2)), TypeError, "ndarray"),
    ]:
        with pytest.raises(error, match=words):
            call()


@pytest.mark.parametrize("layout", [{}, {"placement": flow.placement("cpu", [0]), "sbp": split(0)}])
@pytest.mark.parametrize("symbol", "+ - * / // % ** @ == != < <= > >= & | ^ << >>".split())  # noqa: SIM905
def test_an_operator_with_an_array_on_either_side_gives_a_tensor(symbol, layout):
    a, b = np.array([[1, 5], [3, 2]]), np.array([[2, 5], [1, 4]])
    for operands in (
        {"a": flow.tensor(a, **layout), "b": b},
        {"a": a, "b": flow.tensor(b, **layout)},
    ):
        result = eval(f"a {symbol} b", operands)
        assert isinstance(result, flow.Tensor) and result.is_global == bool(layout)
        np.testing.assert_allclose(result.numpy(), eval(f"a {symbol} b"), rtol=1e-6)


def test_an_array_as_an_operand_keeps_the_gradient():
    x, weights = flow.ones(2, requires_grad=True), np.array([2, 3], np.float32)
    loss = (x * weights + np.float64(2) * x).sum()
    loss.backward()
    assert (loss.dtype, x.grad.tolist()) == (flow.float32, [4, 5])


def test_other_ufuncs_give_arrays_and_never_write_to_a_tensor():
    x, total = flow.tensor([1.0, 4.0]), np.ones(2)
    alias = total
    total += x
    assert total is alias and total.tolist() == [2, 5]
    assert isinstance(np.sqrt(x), np.ndarray) and np.add.reduce(x) == 5
    for write in (lambda: np.sqrt(total, out=x), lambda: np.add.at(x, [0], 1)):
        with pytest.raises(TypeError):
            write()
