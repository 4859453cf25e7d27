"""JAX's twins of the reference models: functions of a flat dict of weights, under our names.

Images are channels-last, and weights lie as Flax keeps them, with their outputs on the last axis.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from scripts.benchmarks import models

Weights = Mapping[str, Array]
TABLES = "table.weight", "tokens.weight", "positions.weight"


def converted(name: str, weight: Any) -> Array:
    """A weight of ours in that layout."""
    is_kept = weight.ndim < 2 or name in TABLES
    return jnp.array(weight if is_kept else weight.transpose(*range(2, weight.ndim), 1, 0))


def linear(w: Weights, prefix: str, x: Array) -> Array:
    y = x @ w[f"{prefix}weight"]
    return y + w[f"{prefix}bias"] if f"{prefix}bias" in w else y


def conv(kernel: Array, x: Array, stride: int = 1) -> Array:
    padding, layout = [(len(kernel) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, dimension_numbers=layout)


def norm(w: Weights, prefix: str, x: Array, axis: int | tuple[int, ...] = -1) -> Array:
    return jax.nn.standardize(x, axis, epsilon=1e-5) * w[f"{prefix}weight"] + w[f"{prefix}bias"]


def attention(packed: Array, heads: int) -> Array:
    parts = (part.reshape(*part.shape[:2], heads, -1) for part in jnp.split(packed, 3, axis=-1))
    return jax.nn.dot_product_attention(*parts, is_causal=True).reshape(*packed.shape[:2], -1)


def mlp(w: Weights, x: Array, prefix: str = "") -> Array:
    depth = sum(name.startswith(f"{prefix}hidden.") for name in w) // 2
    for number in range(depth):
        x = jax.nn.relu(linear(w, f"{prefix}hidden.{number}.", x))
    return linear(w, f"{prefix}last.", x)


def cnn(w: Weights, x: Array) -> Array:
    for name in "conv1", "conv2":
        x = conv(w[f"{name}.weight"], x)
        rows, height, width, channels = x.shape
        # On a CPU, the gradient of this is faster than that of `lax.reduce_window`.
        x = x.reshape(rows, height // 2, 2, width // 2, 2, channels).max(axis=(2, 4))
        x = jax.nn.relu(x + w[f"{name}.bias"])
    return mlp(w, x.transpose(0, 3, 1, 2).reshape(len(x), -1), "head.")


def embed(w: Weights, rows: Array) -> Array:
    """Given the rows that were looked up, so that the table's gradient is never dense."""
    return mlp(w, rows.reshape(len(rows), -1), "head.")


def gpt(w: Weights, text: Array) -> Array:
    x = w["tokens.weight"][text] + w["positions.weight"][: text.shape[1]]
    for at in (f"blocks.{number}." for number in range(models.BLOCKS)):
        packed = linear(w, f"{at}self_attn.in_proj_", norm(w, f"{at}norm1.", x))
        x += linear(w, f"{at}self_attn.out_proj.", attention(packed, models.HEADS))
        hidden = linear(w, f"{at}linear1.", norm(w, f"{at}norm2.", x))
        x += linear(w, f"{at}linear2.", jax.nn.gelu(hidden, approximate=False))
    return linear(w, "head.", norm(w, "norm.", x))


def resnet(w: Weights, x: Array) -> Array:
    """It keeps no running statistics, which saves it a little work."""

    def conv_norm(at: str, x: Array, stride: int = 1) -> Array:
        return norm(w, f"{at}.norm.", conv(w[f"{at}.conv.weight"], x, stride), axis=(0, 1, 2))

    window = (1, 3, 3, 1), (1, 2, 2, 1), [(0, 0), (1, 1), (1, 1), (0, 0)]
    x = jax.nn.relu(lax.reduce_window(conv_norm("stem", x, 2), -jnp.inf, lax.max, *window))
    for number, (_, stride) in enumerate(models.RESNET_BLOCKS):
        at = f"blocks.{number}."
        shortcut = conv_norm(f"{at}shortcut", x, stride) if stride > 1 else x
        x = jax.nn.relu(conv_norm(f"{at}first", x, stride))
        x = jax.nn.relu(conv_norm(f"{at}second", x) + shortcut)
    return linear(w, "head.", x.mean(axis=(1, 2)))


def lora(w: Weights, text: Array) -> Array:
    x = w["tokens.weight"][text] + w["positions.weight"][: text.shape[1]]
    for at in (f"blocks.{number}." for number in range(models.GPT2_BLOCKS)):
        normal = norm(w, f"{at}norm1.", x)
        adapted = linear(w, f"{at}up.", linear(w, f"{at}down.", normal) * models.LORA_SCALE)
        packed = linear(w, f"{at}packed.", normal) + adapted
        x += linear(w, f"{at}mix.", attention(packed, x.shape[-1] // models.GPT2_HEAD_WIDTH))
        hidden = linear(w, f"{at}expand.", norm(w, f"{at}norm2.", x))
        x += linear(w, f"{at}contract.", jax.nn.gelu(hidden, approximate=True))
    return norm(w, "norm.", x) @ w["tokens.weight"].T


MODELS: dict[str, Callable[[Weights, Array], Array]] = {
    "mlp": mlp,
    "wide": mlp,
    "cnn": cnn,
    "embed": embed,
    "gpt": gpt,
    "resnet": resnet,
    "lora": lora,
}


def cross_entropy(logits: Array, labels: Array) -> Array:
    chosen = jnp.take_along_axis(logits, labels[..., None], axis=-1)[..., 0]
    return jnp.mean(jax.nn.logsumexp(logits, axis=-1) - chosen)
