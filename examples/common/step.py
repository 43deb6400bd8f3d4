"""A training step, which runs eagerly or as a graph."""

from __future__ import annotations

import plait as flow
from plait import Tensor, nn

DTYPES = {"float32": flow.float32, "bfloat16": flow.bfloat16, "float16": flow.float16}


class Step:
    """One update of a model that returns its loss. In eval mode it only gives the loss."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: flow.optim.Optimizer,
        clip: float,
        dtype: flow.dtype = flow.float32,
    ) -> None:
        self.model, self.optimizer, self.clip, self.dtype = model, optimizer, clip, dtype
        self.device = "cuda" if next(model.parameters()).is_cuda else "cpu"
        # bfloat16 has the range of float32, and needs no scaling.
        self.scaler = flow.amp.GradScaler(self.device, enabled=dtype is flow.float16)

    def __call__(self, *batch: Tensor) -> Tensor:
        trains = self.model.training
        with flow.set_grad_enabled(trains), flow.autocast(self.device, self.dtype):
            loss: Tensor = self.model(*batch)
        if trains:
            self.scaler.scale(loss).backward()
            self.scaler.unscale_(self.optimizer)
            if self.clip:
                nn.utils.clip_grad_norm_(self.model.parameters(), self.clip)
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
        return loss


class Compiled(nn.Graph):
    """The same step as a graph. A call gives a loss for each micro-batch, to be averaged."""

    def __init__(self, step: Step, micro_batches: int = 1) -> None:
        super().__init__()
        self.model, self.step = step.model, step
        self.add_optimizer(step.optimizer)
        self.config.set_gradient_accumulation_steps(micro_batches)

    def build(self, *batch: Tensor) -> Tensor:
        return self.step(*batch)
