"""A step in micro-batches is the eager step on the whole batch, however the loss is written."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose

import plait as flow
from plait import nn
from plait.nn import functional as F
from plait.sbp import broadcast, split
from support.on_ranks import as_test, scenario

CLASSES = 3


class FusedMean(flow.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        ctx.save_for_backward(y)
        return y.square().sum() / len(y)

    @staticmethod
    def backward(ctx, grad):
        (y,) = ctx.saved_tensors
        return grad * 2 * y / len(y)


class FusedMaskedMean(flow.autograd.Function):
    @staticmethod
    def forward(ctx, losses, mask):
        ctx.save_for_backward(mask / mask.sum())
        return (losses * mask).sum() / mask.sum()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None


@flow.custom_op("n c -> ")
def total_square(y):
    return y.square().sum()


def rows(y, labels):
    return F.cross_entropy(y, labels, reduction="none")


def mask(labels):
    return (labels >= 0).float()


def added_in_place(model, y, labels):
    loss = F.cross_entropy(y, labels)
    loss += 0.1 * y.square().sum()
    loss /= 2
    return loss


def filled_vector(model, y, labels):
    parts = y.new_zeros(2) if y.is_local else y.new_zeros(2, sbp=broadcast)
    parts[0], parts[1] = F.cross_entropy(y, labels), y.abs().sum()
    return parts.sum()


def confident(model, y, labels):
    weights = y.detach().softmax(1).amax(1)
    return (y.square().sum(1) * weights).sum() / weights.sum()


def class_weights(y):
    layout = {"placement": y.placement, "sbp": broadcast} if y.is_global else {}
    return flow.tensor([1.0, 5.0, 0.5], **layout)


def chunked(model, y, labels):
    loss = y.new_zeros(()) if y.is_local else y.new_zeros((), sbp=broadcast)
    for scores, wanted in zip(y.split(2), labels.split(2), strict=True):
        loss += F.cross_entropy(scores, wanted, reduction="sum")
    return loss / mask(labels).sum()


def by_class(model, y, labels):
    sums = class_weights(y).new_zeros(CLASSES).scatter_add(0, labels.clamp(min=0), rows(y, labels))
    return sums.sum() / mask(labels).sum()


def balanced(model, y, labels):
    classes = labels.clamp(min=0)
    return (rows(y, labels) / (F.one_hot(classes, CLASSES).sum(0) + 1)[classes]).sum()


def length_as_tensor(model, y, labels):
    layout = {"placement": y.placement, "sbp": broadcast} if y.is_global else {}
    return y.square().sum() / flow.tensor(len(y), **layout)


LOSSES = {
    "cross entropy": lambda m, y, t: F.cross_entropy(y, t),
    "class weights": lambda m, y, t: F.cross_entropy(y, t, class_weights(y), label_smoothing=0.1),
    "nll": lambda m, y, t: F.nll_loss(y.log_softmax(1), t),
    "summed": lambda m, y, t: F.cross_entropy(y, t, reduction="sum"),
    "mse": lambda m, y, t: F.mse_loss(y, y.detach() * 0 + 1),
    "batchmean": lambda m, y, t: F.kl_div(y.log_softmax(1), y.detach() * 0 + 0.3, "batchmean"),
    "masked": lambda m, y, t: (y.square().sum(1) * mask(t)).sum() / mask(t).sum(),
    "clamped": lambda m, y, t: rows(y, t).sum() / (t >= 0).sum().clamp(min=1),
    "ratio of means": lambda m, y, t: rows(y, t).mean() / (mask(t).mean() + 1e-8),
    "weights first": lambda m, y, t: (rows(y, t) * (mask(t) / mask(t).sum())).sum(),
    "reciprocal": lambda m, y, t: rows(y, t).sum() * mask(t).sum().reciprocal(),
    "guarded": lambda m, y, t: flow.where(mask(t).sum() > 0, rows(y, t).sum() / mask(t).sum(), 0.0),
    "by column": lambda m, y, t: (
        y.square().sum(0) / (mask(t)[:, None] + y * 0).detach().sum(0)
    ).mean(),
    "by length": lambda m, y, t: y.square().sum() / len(y),
    "by length first": lambda m, y, t: (y.square() / y.numel()).sum(),
    "by a constant": lambda m, y, t: y.square().sum() / 8,
    "dot": lambda m, y, t: y.square().sum(1) @ mask(t) / mask(t).sum(),
    "penalty": lambda m, y, t: F.cross_entropy(y, t, reduction="sum") + m[0].weight.square().sum(),
    "learned factor": lambda m, y, t: F.cross_entropy(y, t) * m[0].bias[0].exp(),
    "two divisors": lambda m, y, t: F.cross_entropy(y, t) + F.cross_entropy(y, t.clamp(min=0)),
    "stacked": lambda m, y, t: flow.stack([F.cross_entropy(y, t), y.abs().sum()]).mean(),
    "in place": added_in_place,
    "filled vector": filled_vector,
    "divisor from the model": confident,
    "function": lambda m, y, t: FusedMean.apply(y),
    "masked function": lambda m, y, t: FusedMaskedMean.apply(y.square().sum(1), mask(t)),
    "custom op": lambda m, y, t: total_square(y) / mask(t).sum(),
    "no NaN": lambda m, y, t: flow.nan_to_num(F.cross_entropy(y, t)),
    "capped": lambda m, y, t: F.cross_entropy(y, t).clamp(max=100),
    "squeezed": lambda m, y, t: y[:, :1].squeeze().square().sum(),
    "squeezed mask": lambda m, y, t: rows(y, t).sum() / mask(t)[:, None].squeeze().sum(),
    "loop": lambda m, y, t: sum(row.square().mean() for row in y),
    "loop and count": lambda m, y, t: sum(row.square().sum() for row in y) / mask(t).sum(),
    "loop of shares": lambda m, y, t: sum(row.square().sum() / len(y) for row in y),
    "chunked": chunked,
    "squared norm": lambda m, y, t: y.norm() ** 2,
    "by class": by_class,
    "balanced": balanced,
    "length as a tensor": length_as_tensor,
}

COUPLING = {
    "root": lambda y: y.square().mean().sqrt(),
    "centred": lambda y: (y - y.mean(0)).square().mean(),
    "variance": lambda y: y.var(0).mean(),
    "softmax over rows": lambda y: ((y.exp() / y.exp().sum(0)) * y).mean(),
    "pairs": lambda y: (y @ y.T).logsumexp(1).mean(),
    "largest": lambda y: y.amax(0).sum() / len(y),
    "batch norm": lambda y: F.batch_norm(y, None, None, training=True).pow(3).mean(),
}


def network():
    flow.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, CLASSES))


def batch(count):
    """Its last rows have no label, so some micro-batch has none."""
    rng = np.random.default_rng(count)
    labels = rng.integers(CLASSES, size=count)
    labels[(count + 1) // 2 :] = -100
    return rng.normal(size=(count, 4)).astype(np.float32), labels


def graph_of(model, step, micro_batches, **settings):
    graph = nn.Graph.trace(step)
    graph.model = model
    graph.add_optimizer(flow.optim.SGD([{"params": model.parameters(), **settings}], lr=0.1))
    graph.config.set_gradient_accumulation_steps(micro_batches)
    return graph


def stepper(model, loss):
    def step(x, labels):
        value = loss(model, model(x), labels)
        value.backward()
        return value

    return step


def assert_same_weights(model, expected, label=""):
    for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
        assert_allclose(ours.numpy(), theirs.numpy(), 1e-4, 1e-5, err_msg=label)


def check(name, count, micro_batches, lay_out=lambda model: {}, zero=0):
    local, model = network(), network()
    layout = lay_out(model)
    graph = graph_of(model, stepper(model, LOSSES[name]), micro_batches)
    graph.config.enable_zero(zero > 0, stage=zero or 1, shard_min_size=1)
    for _ in range(2):
        losses = graph(*(flow.tensor(each, **layout) for each in batch(count)))
        local.zero_grad()
        expected = stepper(local, LOSSES[name])(*map(flow.tensor, batch(count)))
        flow.optim.SGD(local.parameters(), lr=0.1).step()
        assert losses.shape == (micro_batches,)
        assert_allclose(losses.mean().item(), expected.item(), 1e-4, err_msg=name)
        assert_same_weights(model, local, name)


@pytest.mark.parametrize(("count", "micro_batches"), [(8, 2), (7, 3), (3, 2), (2, 4), (1, 2)])
def test_each_loss_is_that_of_the_whole_batch(count, micro_batches):
    for name in LOSSES:
        check(name, count, micro_batches)


@scenario(2)
def each_loss_on_each_layout():
    ranks = flow.placement.all("cpu")

    def by_rows(model):
        flow.shard(model, ranks)
        return {"placement": ranks, "sbp": split(0)}

    def by_units(model):
        flow.shard(model, ranks, {"0.*": split(0), "2.weight": split(1)})
        return {"placement": ranks, "sbp": broadcast}

    for name in LOSSES:
        check(name, 8, 2, by_rows)
        check(name, 7, 3, by_rows, zero=2)
        check(name, 5, 2, by_units)


@scenario(2)
def a_pipeline_counts_its_labels_first_and_still_interleaves():
    first, last = (flow.placement("cpu", [rank]) for rank in (0, 1))
    local, model = network(), network()
    flow.shard(model[0], first), flow.shard(model[2], last)

    def step(x, labels):
        loss = F.cross_entropy(model[2](model[:2](x).to_global(last)), labels.to_global(last))
        loss.backward()
        return loss

    graph = graph_of(model, step, 4)
    graph(*(flow.tensor(each, placement=first, sbp=broadcast) for each in batch(10)))
    stepper(local, LOSSES["cross entropy"])(*map(flow.tensor, batch(10)))
    flow.optim.SGD(local.parameters(), lr=0.1).step()
    assert_same_weights(model, local)


@pytest.mark.parametrize("name", COUPLING)
@pytest.mark.parametrize("sizes", [(4, 4), (4, 3)])
def test_a_loss_that_couples_rows_acts_on_each_micro_batch(name, sizes):
    local, model = network(), network()
    x, labels = map(flow.tensor, batch(sum(sizes)))
    extra = LOSSES["cross entropy"]
    graph_of(model, stepper(model, lambda m, y, t: COUPLING[name](y) + extra(m, y, t)), 2)(
        x, labels
    )
    own = sum(COUPLING[name](local(part)) * len(part) / len(x) for part in x.split(list(sizes)))
    (own + extra(local, local(x), labels)).backward()
    flow.optim.SGD(local.parameters(), lr=0.1).step()
    assert_same_weights(model, local)


def test_losses_by_row_are_averaged_and_a_given_gradient_is_not():
    x, labels = map(flow.tensor, batch(5))
    for seed, scale in [
        (lambda y: None, 1 / 5),
        (flow.ones_like, 1),
        (lambda y: flow.ones_like(y) / len(y), 1 / 5),
    ]:
        local, model = network(), network()
        graph_of(model, lambda x, t, m=model, s=seed: (y := rows(m(x), t)).backward(s(y)), 2)(
            x, labels
        )
        (rows(local(x), labels).sum() * scale).backward()
        flow.optim.SGD(local.parameters(), lr=0.1).step()
        assert_same_weights(model, local)


def test_metrics_the_norm_and_inputs_that_go_whole():
    local, model = network(), network()
    x, labels = map(flow.tensor, batch(7))
    factor, offset = flow.tensor(3.0), flow.ones(1, 4)

    def step(model, x, labels, factor, offset):
        logits = model(x + offset)
        loss = F.cross_entropy(logits, labels) * factor
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        is_right = logits.argmax(1) == labels
        return loss, norm, is_right.sum(), is_right.sum() / (labels >= 0).sum(), logits

    graph = graph_of(model, lambda *inputs: step(model, *inputs), 3)
    loss, norm, right, accuracy, logits = graph(x, labels, factor, offset)
    expected = step(local, x, labels, factor, offset)
    flow.optim.SGD(local.parameters(), lr=0.1).step()
    assert (norm.shape, right.shape) == ((), (3,))
    found = loss.mean(), norm, right.sum(), accuracy.mean(), logits
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours.numpy(), theirs.numpy(), 1e-5, 1e-6)
    assert_same_weights(model, local)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("count", [8, 7])
def test_a_divisor_is_counted_and_returned_once(count, in_place):
    model, (x, labels) = network(), map(flow.tensor, batch(count))
    model.register_buffer("seen", flow.zeros(()))

    def step(x, labels):
        tokens = (labels >= 0).sum()
        model.seen = model.seen.add_(tokens) if in_place else model.seen + tokens
        (rows(model(x), labels).sum() / tokens).backward()
        return tokens

    assert graph_of(model, step, 3)(x, labels).sum().item() == model.seen.item() == 4


@pytest.mark.parametrize("is_frozen", [False, True])
def test_an_evaluation_gives_the_loss_of_the_whole_batch(is_frozen):
    model, (x, labels) = network().requires_grad_(not is_frozen), map(flow.tensor, batch(7))
    for name in ("cross entropy", "summed", "masked", "by length"):
        graph = nn.Graph.trace(lambda x, t, loss=LOSSES[name]: loss(model, model(x), t))
        graph.config.set_gradient_accumulation_steps(3)
        expected = LOSSES[name](model, model(x), labels)
        assert_allclose(graph(x, labels).mean().item(), expected.item(), 1e-5, err_msg=name)


def test_hooks_see_the_gradient_of_the_whole_batch():
    local = network()
    model = copy.deepcopy(local)
    for each in (local, model):
        each[0].weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        each[2].weight.register_post_accumulate_grad_hook(lambda p: p.grad.sign_())
    x, labels = map(flow.tensor, batch(7))
    graph_of(model, stepper(model, LOSSES["masked"]), 2)(x, labels)
    stepper(local, LOSSES["masked"])(x, labels)
    flow.optim.SGD(local.parameters(), lr=0.1).step()
    assert_same_weights(model, local)


def test_counting_labels_first_keeps_the_activations_of_one_micro_batch():
    def chunk(micro_batches):
        model = nn.Sequential(nn.Linear(4, 512), nn.Tanh(), nn.Linear(512, CLASSES))
        graph = graph_of(model, stepper(model, LOSSES["cross entropy"]), micro_batches)
        graph(*map(flow.tensor, batch(1024)))
        return graph.memory_report().chunk

    assert chunk(8) < chunk(1) / 6


def test_what_micro_batches_cannot_do_is_refused():
    model, (x, labels) = network(), map(flow.tensor, batch(4))

    def mixes(x):
        (loss := model(x).mean()).backward()
        return loss * nn.utils.clip_grad_norm_(model.parameters(), 1)

    def goes_on(x):
        model(x).mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        model(x).mean().backward()

    with pytest.raises(RuntimeError, match=r"test_micro_batches.py:\d+ combines a value of one"):
        graph_of(model, mixes, 2)(x)
    with pytest.raises(RuntimeError, match="every backward pass must come before"):
        graph_of(model, goes_on, 2)(x)
    with pytest.raises(RuntimeError, match="Inputs of 3 and 4 rows"):
        graph_of(model, lambda x, other: None, 2)(x, flow.ones(3))
    with pytest.raises(RuntimeError, match="combines each row with all the rows"):
        graph_of(model, lambda x, table: (model(x) @ table.T).sum().backward(), 2)(
            x, flow.ones(6, CLASSES)
        )
    with pytest.warns(UserWarning, match="not for the whole batch"):
        graph_of(model, lambda x, t: model(x.view(2, 4)).mean().backward(), 2)(x, labels)


test_scenario = as_test(__file__)
