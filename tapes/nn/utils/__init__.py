"""Helpers that PyTorch keeps in `nn.utils`."""

from tapes.nn.utils import rnn

__all__ = ["rnn"]
