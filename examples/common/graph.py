"""A training step as a graph."""

from __future__ import annotations

import argparse

import plait as flow
from common.console import BadInput
from plait import Tensor, nn


def check_micro_batches(args: argparse.Namespace) -> None:
    if args.batch % args.micro_batches:
        raise BadInput(
            f"--batch {args.batch} does not divide into --micro-batches {args.micro_batches}"
        )


class TrainingStep(nn.Graph):
    """One update of a model that returns its loss. A call gives each micro-batch's loss."""

    def __init__(
        self, model: nn.Module, optimizer: flow.optim.Optimizer, clip: float, micro_batches: int
    ) -> None:
        super().__init__()
        self.model = model
        [group] = optimizer.param_groups
        group.pop("clip_grad_max_norm", None)  # A checkpoint brings that of an earlier run.
        if clip:
            group["clip_grad_max_norm"] = clip
        self.add_optimizer(optimizer)
        self.config.set_gradient_accumulation_steps(micro_batches)

    def build(self, *batch: Tensor) -> Tensor:
        loss: Tensor = self.model(*batch)
        loss.backward()
        return loss
