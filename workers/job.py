"""Everything that decides a run's result."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from parameter_server.checks import as_float, require_whole_number
from parameter_server.modes import Mode, Sync
from parameter_server.optim.base import require_optimizer
from tapes import nn
from workers.data.collating import dataset_for
from workers.data.columns import is_instance
from workers.data.streams import names_files

_WORDS = {
    "min": {"error", "logloss", "loss", "mae", "mse", "nll", "perplexity", "rmse"},
    "max": {"acc", "accuracy", "auc", "f1", "ndcg", "precision", "r2", "recall"},
}


def usual_goal(metric: str) -> str | None:
    """Which way a metric of that name is better, if its name tells."""
    words = set(re.findall("[a-z0-9]+", metric.lower()))
    return next((goal for goal, known in _WORDS.items() if words & known), None)


@dataclass(frozen=True)
class Best:
    """Keep the weights of the best validation, and stop after `patience` that are no better."""

    metric: str = "loss"
    goal: Literal["min", "max"] = "min"
    patience: int | None = None

    def __post_init__(self) -> None:
        if self.goal not in ("min", "max"):
            raise ValueError(f"goal must be 'min' or 'max', not {self.goal!r}")
        if self.patience is not None:
            require_whole_number("patience", self.patience, least=1)


@dataclass(kw_only=True, eq=False)
class Job:
    """A model, its data, and how to train it. See docs/reference.md for each field."""

    model: Any
    loss: Callable[..., Any]
    optimizer: Any
    train: Any = field(repr=False)
    batch_size: int
    epochs: int | None = None
    steps: int | None = None
    validation: Any = field(default=None, repr=False)
    metrics: Callable[..., Any] | None = None
    validate_every: int | None = None
    best: Best | None = None
    transform: Callable[..., Any] | None = None
    predict: Callable[..., Any] | None = None
    shuffle: bool = True
    seed: int = 0
    micro_batches: int | None = None
    mode: Mode = field(default_factory=Sync)
    compression: Any = None
    on_nonfinite: Literal["stop", "skip"] = "stop"
    warm_start: str | os.PathLike[str] | None = None
    pull_compression: Any = None
    collate: Callable[..., Any] | None = None
    ema: float | None = None

    def __post_init__(self) -> None:
        self.check()

    def check(self) -> None:
        """Refuse settings that make no sense. A run checks again, as fields can be assigned."""
        self._check_kinds()
        if (self.epochs is None) == (self.steps is None):
            raise ValueError("Give a Job either epochs or steps, and not both.")
        require_whole_number("batch_size", self.batch_size, least=1)
        require_whole_number("seed", self.seed, least=0)
        for name in "epochs", "steps", "validate_every", "micro_batches":
            if (value := getattr(self, name)) is not None:
                require_whole_number(name, value, least=1)
        if self.micro_batches and self.micro_batches > self.batch_size:
            raise ValueError(
                f"micro_batches={self.micro_batches} cannot be more than "
                f"batch_size={self.batch_size}: a slot needs a row."
            )
        if self.on_nonfinite not in ("stop", "skip"):
            raise ValueError(f"on_nonfinite must be 'stop' or 'skip', not {self.on_nonfinite!r}")
        if self.ema is not None:
            self.ema = as_float("ema", self.ema)
            if not 0 < self.ema < 1:
                raise ValueError(f"ema must lie between 0 and 1, such as 0.999, not {self.ema!r}")
        for name in "best", "validate_every":
            if getattr(self, name) is not None and self.validation is None:
                raise ValueError(f"{name} needs validation data: give the Job `validation`.")
        for name in ["train"] if self.validation is None else ["train", "validation"]:
            try:
                if not names_files(data := getattr(self, name)):
                    dataset_for(data, self.collate)  # a file is read only once, when a run begins
            except (TypeError, ValueError) as error:
                error.add_note(f"That is the Job's `{name}`.")
                raise

    def _check_kinds(self) -> None:
        if not (isinstance(self.model, nn.Module) or is_instance(self.model, "torch.nn", "Module")):
            kind = type(self.model).__name__
            raise TypeError(f"model must be a tapes.nn.Module or a torch.nn.Module, not {kind}")
        if is_instance(self.optimizer, "torch.optim", "Optimizer"):
            raise TypeError(
                f"torch.optim.{type(self.optimizer).__name__} cannot run on the servers. Use one "
                "from parameter_server.optim, such as AdamW(1e-3), which takes no parameters."
            )
        if is_instance(self.loss, "torch.nn.modules.loss", "_Loss"):
            raise TypeError(
                f"loss is called with the model and a batch, which {type(self.loss).__name__} does "
                "not take. Wrap it: lambda model, batch: criterion(model(batch['x']), batch['y'])."
            )
        require_optimizer(self.optimizer)
        for name in "loss", "metrics", "transform", "predict", "collate":
            value = getattr(self, name)
            if not callable(value) and (name == "loss" or value is not None):
                raise TypeError(f"{name} must be a function, not {value!r}")
        if not isinstance(self.shuffle, bool):
            raise TypeError(f"shuffle must be True or False, not {self.shuffle!r}")
        if not isinstance(self.warm_start, str | os.PathLike | None) or self.warm_start == "":
            raise TypeError(
                "warm_start must be the path or URL of a run directory, such as a result's "
                f"run_dir, not {self.warm_start!r}"
            )
        if not isinstance(self.best, Best | None):
            raise TypeError(f"best must be a Best(...), not {self.best!r}")
        if not isinstance(self.mode, Mode):
            raise TypeError(f"mode must be Sync(), Async() or LocalSGD(steps), not {self.mode!r}")
        for name in "compression", "pull_compression":
            given = getattr(self, name)
            methods = [getattr(given, method, None) for method in ("init", "encode", "decode")]
            if given is not None and (isinstance(given, type) or not all(map(callable, methods))):
                raise TypeError(
                    f"{name} must be an object with init, encode and decode, such as "
                    f"compression.TopK(0.01), not {given!r}"
                )
