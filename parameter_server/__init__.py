"""The parameter server: weights, optimizers, consistency modes, and the update protocol."""

from parameter_server import compression, optim
from parameter_server.modes import Async, LocalSGD, Sync
from parameter_server.storage.weights import INDArrayWeight, INDArrayWeights

__all__ = [
    "Async",
    "INDArrayWeight",
    "INDArrayWeights",
    "LocalSGD",
    "Sync",
    "compression",
    "optim",
]
