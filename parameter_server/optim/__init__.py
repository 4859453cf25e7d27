"""Optimizers, gradient transforms, and learning-rate schedules."""

from parameter_server.optim.base import Optimizer
from parameter_server.optim.combining import chain, groups
from parameter_server.optim.description import describe as describe
from parameter_server.optim.rules import SGD, Adagrad, Adam, AdamW, RMSprop, RowWiseAdagrad
from parameter_server.optim.schedules import Cosine, ReduceOnPlateau, StepDecay, Warmup
from parameter_server.optim.transforms import L1, L2, ClipByGlobalNorm, ClipByValue

__all__ = [
    "L1",
    "L2",
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "ClipByGlobalNorm",
    "ClipByValue",
    "Cosine",
    "Optimizer",
    "RMSprop",
    "ReduceOnPlateau",
    "RowWiseAdagrad",
    "StepDecay",
    "Warmup",
    "chain",
    "groups",
]
