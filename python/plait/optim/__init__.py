"""Optimizers and learning-rate schedules."""

from plait.optim import lr_scheduler
from plait.optim._algorithms import SGD, Adagrad, Adam, AdamW, RMSprop
from plait.optim.optimizer import Optimizer

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Optimizer", "RMSprop", "lr_scheduler"]
