"""JAX's turn: the whole step, the optimizer included, is one `jit` that updates in place."""

import getpass
import os
import tempfile
import time
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scripts.benchmarks.jax_workloads import MODELS, Weights, converted, cross_entropy
from scripts.benchmarks.timing import Timing, Turn
from scripts.benchmarks.workloads import BY_NAME
from workers.worker import arithmetic

State = dict[str, tuple[Array, ...]]  # each trained weight, followed by its optimizer's arrays


def prepare(threads: int) -> None:
    """XLA takes a thread for each CPU that it may use. Like PyTorch, it gets a cache on disk."""
    arithmetic.tune_allocator()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    jax.config.update("jax_platforms", "cpu")
    cache = os.path.join(tempfile.gettempdir(), f"jax_{getpass.getuser()}")
    jax.config.update("jax_compilation_cache_dir", cache)


def adam(delta: Array, arrays: tuple[Array, ...], lr: float, count: Any, decay: float) -> Any:
    weight, mean, square = arrays
    mean, square = 0.9 * mean + 0.1 * delta, 0.999 * square + 0.001 * delta**2
    step = mean / (1 - 0.9**count) / (jnp.sqrt(square / (1 - 0.999**count)) + 1e-8)
    return weight - lr * (step + decay * weight if decay else step), mean, square


def adagrad(delta: Array, arrays: tuple[Array, ...], lr: float) -> Any:
    weight, squares = arrays[0], arrays[1] + delta**2
    return weight - lr * delta / (jnp.sqrt(squares) + 1e-10), squares


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def adam_step(name: str, state: State, frozen: Weights, x: Array, y: Array, count: int) -> Any:
    def loss(weights: Weights) -> Array:
        return cross_entropy(MODELS[name]({**frozen, **weights}, x), y)

    value, deltas = jax.value_and_grad(loss)({key: arrays[0] for key, arrays in state.items()})
    lr, decay = BY_NAME[name].lr, 0.01 if BY_NAME[name].optimizer == "AdamW" else 0.0
    return {key: adam(deltas[key], state[key], lr, count, decay) for key in state}, value


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def sparse_step(name: str, state: State, _: Weights, ids: Array, y: Array, __: int) -> Any:
    """Adagrad that reads and writes only the table's rows that the batch names."""

    def loss(weights: Weights, rows: Array) -> Array:
        return cross_entropy(MODELS[name](weights, rows), y)

    (table, squares), lr = state.pop("table.weight"), BY_NAME[name].lr
    weights = {key: arrays[0] for key, arrays in state.items()}
    value, (deltas, of_rows) = jax.value_and_grad(loss, (0, 1))(weights, table[ids])
    state = {key: adagrad(deltas[key], state[key], lr) for key in state}

    # A repeated id's deltas are summed first. The padding is out of range, and so is dropped.
    unique, places = jnp.unique(ids, return_inverse=True, size=ids.size, fill_value=len(table))
    summed = jax.ops.segment_sum(of_rows.reshape(ids.size, -1), places.ravel(), ids.size)
    squares = squares.at[unique].add(summed**2, mode="drop")
    table = table.at[unique].add(-lr * summed / (jnp.sqrt(squares[unique]) + 1e-10), mode="drop")
    return {**state, "table.weight": (table, squares)}, value


def take_turn(turn: Turn) -> Timing:
    """Train from our initial weights on our batches, and wait for a step only to read the clock."""
    workload = BY_NAME[turn.workload]
    step, moments = (sparse_step, 1) if workload.optimizer == "Adagrad" else (adam_step, 2)
    model, state, frozen = workload.model(), {}, {}
    initial = model.state_dict()
    for name, weight in model.named_weights().items():
        array = converted(name, initial[name])
        if weight.is_trainable:
            state[name] = array, *(jnp.zeros_like(array) for _ in range(moments))
        else:
            frozen[name] = array
    data = workload.data(turn.batches * workload.batch_size, 0)
    inputs = data["x"].transpose(0, 2, 3, 1) if data["x"].ndim == 4 else data["x"]
    pairs = zip(np.split(inputs, turn.batches), np.split(data["y"], turn.batches), strict=True)
    batches = [(jnp.array(x), jnp.array(y)) for x, y in pairs]
    jax.block_until_ready((state, frozen, batches))

    losses, ends, start = [], [], time.perf_counter()
    for count in range(1, turn.steps + 1):
        state, loss = step(
            turn.workload, state, frozen, *batches[(count - 1) % turn.batches], count
        )
        if count in (turn.warm_up, turn.steps):
            jax.block_until_ready(state)
        losses.append(loss)
        ends.append(time.perf_counter() - start)
    return Timing.of(turn, ends, map(float, losses))
