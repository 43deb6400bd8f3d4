"""Every function against PyTorch: values, gradients, dtypes and the type of each error."""

import re
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import plait as flow
from support import op_cases
from support.op_inputs import DTYPES, evaluate, input_names, make_input, output_weights

CASES = [case for family in op_cases.FAMILIES.values() for case in family]
# Relative to the largest element of a result: a few roundings of each dtype.
TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 4e-6, "float64": 1e-12}
# How PyTorch says that it has no kernel for a dtype. plait may have one, or refuse in its own way.
NO_KERNEL = re.compile("not implemented for|not supported|does not support|[Uu]nsupported")
NO_DERIVATIVE = re.compile("derivative for .* is not implemented|inplace version of")


def dtype_name(tensor):
    return str(tensor.dtype).rpartition(".")[2]


def strided(fw, x):
    """The same values, with gaps between them and the axes laid out in reverse."""
    order = list(reversed(range(x.ndim)))
    return fw.stack([x.permute(order)] * 2, -1)[..., 1].permute(order).detach()


def run(fw, expression, dtype, *, is_strided=False, with_grad=True):
    """The results of an expression, followed by the gradients of its inputs."""
    inputs = {name: make_input(fw, name, dtype) for name in input_names(expression)}
    if is_strided:
        inputs = {name: strided(fw, x) for name, x in inputs.items()}
    leaves = [x.requires_grad_() for x in inputs.values() if with_grad and x.is_floating_point()]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results = evaluate(fw, expression, inputs)
    tracked = [each for each in results if getattr(each, "requires_grad", False)]
    if not tracked:
        return results
    weights = [fw.tensor(output_weights(each.shape)).to(each.dtype) for each in tracked]
    fw.autograd.backward(tracked, weights)
    return results + [fw.zeros_like(x) if x.grad is None else x.grad for x in leaves]


def assert_same(ours, theirs, dtype):
    if not isinstance(theirs, torch.Tensor):
        assert ours == theirs and type(ours) is type(theirs)
        return
    assert (dtype_name(ours), ours.shape) == (dtype_name(theirs), theirs.shape)
    if not theirs.is_floating_point():
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy())
        return
    expected = theirs.detach().double().numpy()
    tolerance = max(TOLERANCES[dtype_name(theirs)], TOLERANCES.get(dtype, 0))
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(ours.double().numpy(), expected, rtol=0, atol=tolerance * scale)


def compare(expression, dtype, with_grad=True):
    """Returns whether PyTorch had a result to compare with."""
    try:
        expected = run(torch, expression, dtype, with_grad=with_grad)
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        if with_grad and NO_DERIVATIVE.search(str(error)):
            return compare(expression, dtype, with_grad=False)
        if not NO_KERNEL.search(str(error)):
            with pytest.raises(type(error)):
                run(flow, expression, dtype)
        return False
    # PyTorch's gradient of this one is a float32 constant.
    precision = "float32" if "hardsigmoid" in expression and dtype == "float64" else dtype
    for is_strided in (False, True):
        results = run(flow, expression, dtype, is_strided=is_strided, with_grad=with_grad)
        for ours, theirs in zip(results, expected, strict=True):
            assert_same(ours, theirs, precision)
    return True


@pytest.mark.parametrize("expression", CASES)
def test_result_and_gradient_match_in_every_dtype(expression):
    compared = []
    for dtype in reversed(DTYPES):
        try:
            compared.append(compare(expression, dtype))
        except BaseException as error:
            error.add_note(f"in {dtype}")
            raise
    assert any(compared), "PyTorch refuses this call in every dtype"


@pytest.mark.parametrize("expression", op_cases.BAD_ARGUMENTS + op_cases.BAD_VALUES)
def test_bad_input_raises_the_same_type(expression):
    with pytest.raises(Exception) as theirs:
        run(torch, expression, "float32")
    with pytest.raises(RuntimeError if "not implemented for" in str(theirs.value) else theirs.type):
        run(flow, expression, "float32")


CONSTRUCTIONS = op_cases._split("""
    fw.zeros(2, 3); fw.ones((2,), dtype=fw.int8); fw.zeros(size=(1, 0)); fw.ones(()); fw.empty(0, 2)
    fw.full((2,), 3); fw.full([2], 1.5); fw.full((1,), True); fw.full((2,), 2.7, dtype=fw.int32)
    fw.arange(4); fw.arange(1, 2, 0.25); fw.arange(5, 0, -2); fw.arange(0); fw.arange(2.0)
    fw.arange(end=2); fw.arange(2**60, 2**60 + 3); fw.arange(3, dtype=fw.float16)
    fw.arange(np.int64(3)); fw.eye(3); fw.eye(2, 4, dtype=fw.bool); fw.linspace(0, 1, 7)
    fw.linspace(3, -1, 1); fw.linspace(0, 1, 0); fw.linspace(0, 10, 4, dtype=fw.int64); fw.tensor(1)
    fw.tensor([1, 2.5]); fw.tensor([[True], [False]]); fw.tensor([]); fw.tensor(np.arange(3.0))
    fw.tensor(np.float64(2)); fw.tensor([np.float32(1)])
    fw.tensor(np.arange(6, dtype=np.int8).reshape(2, 3).T); fw.tensor([1.7], dtype=fw.int64)
    fw.tensor([0.1], dtype=fw.float64); fw.tensor([1.1], dtype=fw.bfloat16); fw.tensor(range(3))
    fw.tensor([fw.tensor(1.5), fw.tensor(2.0)]); fw.tensor(fw.ones(2).long())
    fw.tensor([2**62 + 1]); fw.as_tensor([1.5]); fw.as_tensor(np.ones(2), dtype=fw.int32)
    fw.from_numpy(np.ones((2, 3))[:, ::2]); fw.from_dlpack(np.arange(3)); fw.Tensor([1, 2])
    fw.Tensor(); fw.Tensor(2, 0); fw.LongTensor([1]); fw.BoolTensor([1]); fw.ByteTensor([1])
    fw.CharTensor([1]); fw.ShortTensor([1]); fw.IntTensor([1]); fw.HalfTensor([1])
    fw.BFloat16Tensor([1]); fw.FloatTensor([[1]]); fw.DoubleTensor([0.1])
    fw.empty_strided((2, 3), (1, 4)).stride(); fw.ones(2).view(fw.int32); fw.is_tensor(1)
    fw.numel(fw.ones(2)); fw.is_floating_point(fw.ones(1)); tuple(fw.broadcast_shapes((2, 1), (3,)))
    fw.can_cast(fw.float32, fw.int64); fw.rand(2, 0); fw.randn((0,), dtype=fw.float64)
    fw.randint(1, (2,)); fw.randint(3, 4, size=(2,)); fw.randperm(1); fw.normal(2.0, 0.0, (2,))
    fw.zeros(2).uniform_(1, 1); fw.zeros(2).normal_(3, 0); fw.zeros(2).random_(4, 5)
    fw.nn.Parameter(fw.ones(2)); fw.ones(2, requires_grad=True).requires_grad
    """)
BAD_CONSTRUCTIONS = op_cases._split("""
    fw.zeros(-1); fw.zeros(1.5); fw.ones(2, colour=1); fw.zeros(2**62, 4)
    fw.zeros(2, dtype="float32"); fw.zeros(2, dtype=fw.int64, requires_grad=True)
    fw.arange(0, 1, 0); fw.arange(3, 1); fw.arange(inf); fw.linspace(0, 1, -1); fw.eye(-1)
    fw.tensor([[1], [1, 2]]); fw.tensor("1"); fw.tensor(np.array(["1"]))
    fw.tensor([300], dtype=fw.uint8); fw.from_numpy([1]); fw.from_numpy(np.ones(2)[::-1])
    fw.randperm(-1); fw.randint(3, 3, (1,)); fw.randint(3); fw.rand(1, dtype=fw.int64)
    fw.normal(0.0, -1.0, (1,)); fw.zeros_like([1]); fw.finfo(fw.int8); fw.iinfo(fw.float32)
    fw.device("cpu:x"); fw.full((1,), "1")
    """)


@pytest.mark.parametrize("expression", CONSTRUCTIONS)
def test_construction_matches(expression):
    assert compare(expression, "float64")


@pytest.mark.parametrize("expression", BAD_CONSTRUCTIONS)
def test_bad_construction_raises_the_same_type(expression):
    test_bad_input_raises_the_same_type(expression)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_limits_match(dtype):
    is_floating = "float" in dtype
    ours, theirs = (
        (fw.finfo if is_floating else fw.iinfo)(getattr(fw, dtype)) for fw in (flow, torch)
    )
    for name in ("bits", "min", "max", *(("eps", "tiny", "resolution") if is_floating else ())):
        assert getattr(ours, name) == pytest.approx(getattr(theirs, name), rel=1e-15, abs=0)


@pytest.mark.parametrize(
    "expression",
    op_cases._split("""
    s; x; x * 1e5; x * 1e-6; ties; ties * 1e9; odd; odd.round(); x * 0; mask; labels - 2; none
    image; v[:0]; labels[:0]; x.double(); pos.byte(); x.bfloat16(); fw.arange(50.0) / 3
    fw.arange(2000).view(2, 10, 100); fw.arange(3000.0).view(500, 6) / 7; x.requires_grad_()
    fw.arange(24.0).double().requires_grad_()
    """),
)
def test_printing_matches(expression):
    def printed(fw):
        inputs = {name: make_input(fw, name, "float32") for name in input_names(expression)}
        return repr(evaluate(fw, expression, inputs)[0])

    assert printed(flow) == printed(torch).replace("torch.", "plait.")


def test_every_function_that_pytorch_has_is_compared():
    sources = [Path(op_cases.__file__), *Path(__file__).parent.glob("test_*.py")]
    words = set(re.findall(r"\w+", " ".join([*CASES, *(path.read_text() for path in sources)])))
    pairs = [(flow, torch), (flow.nn, torch.nn), (flow.nn.functional, torch.nn.functional)]
    pairs += [(flow.nn.init, torch.nn.init), (flow.optim, torch.optim), (flow.linalg, torch.linalg)]
    pairs += [(flow.optim.lr_scheduler, torch.optim.lr_scheduler)]
    families = ("plait._ops", "plait.nn.functional", "plait.nn.modules", "plait.nn.init")
    families += ("plait.optim", "plait.linalg")
    shared = {
        name
        for ours, theirs in pairs
        for name, value in vars(ours).items()
        if hasattr(theirs, name)
        and name[0] != "_"
        and getattr(value, "__module__", "").startswith(families)
    }
    assert sorted(shared - words) == []
