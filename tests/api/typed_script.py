"""What a user's type checker sees. `make lint` runs mypy on this, and a test runs it.

Each `type: ignore` is a mistake that mypy must find, or it reports the comment as unused.
"""

from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import plait as flow
import plait.nn.functional as F
from plait import Tensor, nn
from plait.sbp import broadcast, sbp, split
from plait.utils.data import DataLoader, TensorDataset


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Linear(4, 8)
        self.scale = nn.Parameter(flow.ones(8))

    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(self.up(x)) * self.scale


class Forward(nn.Graph):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        self.config.enable_amp(dtype=flow.bfloat16)

    def build(self, x: Tensor) -> Any:
        return self.model(x)


@flow.custom_op("... -> ...")
def doubled(x: Tensor, times: int = 2) -> Tensor:
    return x * times


def tensors(ranks: flow.placement) -> None:
    x = flow.randn(4, 4, placement=ranks, sbp=split(0), dtype=flow.float32)
    assert_type(x.shape, flow.Size)
    assert_type(x.size(0), int)
    assert_type(x.dtype, flow.dtype)
    assert_type(x.dtype.is_floating_point, bool)
    assert_type(x.placement, flow.placement)
    assert_type(x.sbp, tuple[sbp, ...])
    assert_type(x.grad, Tensor | None)
    assert_type(x.numpy(), NDArray[Any])
    assert_type(x.to_global(sbp=broadcast).to_local(), Tensor)
    assert_type(2 * x @ x.T - 1 / x**2, Tensor)
    assert_type(x * np.float32(2), Tensor)
    assert_type((x > 0) & (x == 1), Tensor)
    assert_type(x[0, 1:].exp().add_(1).clamp_(max=2).float(), Tensor)
    assert_type(x.view(2, -1).permute(1, 0).sum(0, keepdim=True), Tensor)
    assert_type(x.max(), Tensor)
    assert_type(x.max(dim=1).indices, Tensor)
    assert_type(x.topk(2).values, Tensor)
    assert_type(flow.cat([x, flow.where(x > 0, x, 0.0)], dim=1), Tensor)
    assert_type(flow.einsum("ij,jk->ik", x, x), Tensor)
    assert_type(flow.mul(2, x).to(flow.float64), Tensor)
    assert_type(flow.from_numpy(np.zeros(2)).type(flow.float32), Tensor)
    assert_type(doubled(x, times=3), Tensor)
    x += 1
    x[0] = 0
    assert_type(flow.Generator().manual_seed(1).get_state(), Tensor)


def training(ranks: flow.placement) -> None:
    model = flow.shard(Model(), ranks, {"up.*": split(0)})
    assert_type(model, Model)
    assert_type(model.up.weight, nn.Parameter)
    optimizer = flow.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = flow.optim.lr_scheduler.StepLR(optimizer, step_size=1)
    assert_type(DataLoader([1.5, 2.5]), DataLoader[float])
    loader = DataLoader(TensorDataset(flow.ones(4, 4)), batch_size=4, placement=ranks)
    for (batch,) in loader:
        F.mse_loss(model(batch), flow.zeros(4, 8, placement=ranks, sbp=broadcast)).backward()
        assert_type(nn.utils.clip_grad_norm_(model.parameters(), 1.0), Tensor)
        optimizer.step()
        scheduler.step()
        graph = Forward(model.eval())
        with flow.no_grad(), flow.comm.trace() as trace:
            graph(batch)
        assert_type(graph.memory_report().total, int)
        assert_type([event.nbytes for event in trace.events], list[int])


def mistakes(x: Tensor) -> None:
    x.no_such_method()  # type: ignore[attr-defined]
    flow.no_such_function(x)  # type: ignore[attr-defined]
    x.sum(dims=0)  # type: ignore[call-arg]
    x.to_global(sbp="split")  # type: ignore[arg-type]
    x.shape = flow.Size([1])  # type: ignore[misc]
    flow.zeros(2, dtype="float32")  # type: ignore[arg-type]
    flow.sin([1.0])  # type: ignore[arg-type]
    nn.Linear(4)  # type: ignore[call-arg]


if __name__ == "__main__":
    tensors(flow.placement.all("cpu"))
    training(flow.placement.all("cpu"))
