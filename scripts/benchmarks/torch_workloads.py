"""PyTorch's twins of the models, each in its fastest eager form.

A twin takes its data, batch size and learning rate from the `Workload` of the same name.
"""

import itertools
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from scripts.benchmarks import models, workloads
from scripts.benchmarks.models import BYTES, CONTEXT, HEADS, WIDTH


class MLP(nn.Module):
    """With in-place ReLUs."""

    def __init__(self, sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(sizes[:-1]))
        self.last = nn.Linear(*sizes[-2:])

    def forward(self, x: torch.Tensor) -> Any:
        for layer in self.hidden:
            x = layer(x).relu_()
        return self.last(x)


class CNN(nn.Module):
    """Pooling before the ReLU gives the same result for less work."""

    def __init__(self, channels: int = 32) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, channels, 3, padding=1)
        self.conv2 = nn.Conv2d(channels, 2 * channels, 3, padding=1)
        self.head = MLP((2 * channels * 7 * 7, 4 * channels, 10))

    def forward(self, x: torch.Tensor) -> Any:
        x = functional.max_pool2d(self.conv1(x), 2).relu_()
        x = functional.max_pool2d(self.conv2(x), 2).relu_()
        return self.head(x.flatten(1))


class Recommender(nn.Module):
    """With sparse gradients."""

    def __init__(self, table_rows: int = models.TABLE_ROWS) -> None:
        super().__init__()
        self.table = nn.Embedding(table_rows, models.TABLE_WIDTH, sparse=True)
        self.head = MLP((models.IDS_A_ROW * models.TABLE_WIDTH, 64, 2))

    def forward(self, ids: torch.Tensor) -> Any:
        return self.head(self.look_up(ids).flatten(1))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def look_up(self, ids: torch.Tensor) -> Any:
        """Left out of `torch.compile`, which would make the gradient dense."""
        return self.table(ids)


class Block(nn.TransformerEncoderLayer):
    """PyTorch's own layer, calling the fused attention kernel with no mask and no copies."""

    def __init__(self, width: int = WIDTH) -> None:
        super().__init__(width, HEADS, 4 * width, 0.0, batch_first=True, norm_first=True)

    def forward(self, x: torch.Tensor) -> Any:  # type: ignore[override]
        attention = self.self_attn
        packed = functional.linear(self.norm1(x), attention.in_proj_weight, attention.in_proj_bias)
        heads = packed.view(*x.shape[:2], 3, HEADS, -1).unbind(2)
        query, key, value = (part.transpose(1, 2) for part in heads)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + attention.out_proj(mixed.transpose(1, 2).flatten(2))
        return x + self.linear2(functional.gelu(self.linear1(self.norm2(x))))


class GPT(nn.Module):
    """The byte-level transformer."""

    def __init__(self, width: int = WIDTH) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(BYTES, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(models.BLOCKS)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, BYTES)

    def forward(self, text: torch.Tensor) -> Any:
        positions = self.positions.weight[: text.shape[1]]
        return self.head(self.norm(self.blocks(self.tokens(text) + positions)))


class ConvNorm(nn.Module):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: torch.Tensor) -> Any:
        return self.norm(self.conv(x))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = ConvNorm(inputs, outputs, 3, stride)
        self.second = ConvNorm(outputs, outputs, 3)
        self.shortcut = ConvNorm(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> Any:
        return self.second(self.first(x).relu_()).add_(self.shortcut(x)).relu_()


class ResNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        pairs = itertools.pairwise([(64, 1), *models.RESNET_BLOCKS])
        self.stem = ConvNorm(3, 64, 7, 2)
        self.blocks = nn.Sequential(*(Residual(inputs, *block) for (inputs, _), block in pairs))
        self.head = nn.Linear(512, 1000)

    def forward(self, x: torch.Tensor) -> Any:
        x = self.blocks(functional.max_pool2d(self.stem(x), 3, 2, 1).relu_())
        return self.head(functional.adaptive_avg_pool2d(x, 1).flatten(1))


class AdaptedBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.packed, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.expand, self.contract = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.requires_grad_(False)
        self.down = nn.Linear(width, models.LORA_RANK, bias=False)
        self.up = nn.Linear(models.LORA_RANK, 3 * width, bias=False)

    def forward(self, x: torch.Tensor) -> Any:
        normal = self.norm1(x)
        packed = self.packed(normal) + self.up(self.down(normal) * models.LORA_SCALE)
        heads = packed.view(*x.shape[:2], 3, -1, models.GPT2_HEAD_WIDTH).unbind(2)
        query, key, value = (part.transpose(1, 2) for part in heads)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(mixed.transpose(1, 2).flatten(2))
        return x + self.contract(functional.gelu(self.expand(self.norm2(x)), approximate="tanh"))


class AdaptedGPT2(nn.Module):
    def __init__(self, tokens: int = models.GPT2_TOKENS, width: int = models.GPT2_WIDTH) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(tokens, width), nn.Embedding(1024, width)
        self.norm = nn.LayerNorm(width)
        self.requires_grad_(False)
        self.blocks = nn.Sequential(*(AdaptedBlock(width) for _ in range(models.GPT2_BLOCKS)))

    def forward(self, text: torch.Tensor) -> Any:
        x = self.blocks(self.tokens(text) + self.positions.weight[: text.shape[1]])
        return functional.linear(self.norm(x), self.tokens.weight)


class LSTMClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(models.WORDS, 64)
        self.lstm = nn.LSTM(64, 128, batch_first=True)
        self.head = nn.Linear(128, 10)

    def forward(self, sentences: torch.Tensor) -> Any:
        outputs, _ = self.lstm(self.words(sentences))
        return self.head(outputs[:, -1])


class MobileNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList([ConvNorm(3, 32, 3, 2)])
        for (inputs, _), (outputs, stride) in itertools.pairwise([(32, 2), *models.MOBILE_BLOCKS]):
            self.layers.append(ConvNorm(inputs, inputs, 3, stride, groups=inputs))
            self.layers.append(ConvNorm(inputs, outputs, 1))
        self.head = nn.Linear(256, 10)

    def forward(self, x: torch.Tensor) -> Any:
        for layer in self.layers:
            x = layer(x).relu_()
        return self.head(functional.adaptive_avg_pool2d(x, 1).flatten(1))


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(models.WORDS, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, batch_first=True) for _ in range(3)
        )
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, sentences: torch.Tensor) -> Any:
        is_padding = sentences == models.PADDING
        x = self.words(sentences) + self.positions.weight[: sentences.shape[1]]
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=is_padding)
        return self.head(x[:, 0])


MODELS: dict[str, Callable[..., nn.Module]] = {
    "mlp": partial(MLP, workloads.MLP_SIZES),
    "wide": partial(MLP, workloads.WIDE_SIZES),
    "cnn": CNN,
    "embed": Recommender,
    "gpt": GPT,
    "resnet": ResNet,
    "lora": AdaptedGPT2,
    "lstm": LSTMClassifier,
    "mobile": MobileNet,
    "encoder": Encoder,
    "tiny-cnn": partial(CNN, workloads.TINY_CHANNELS),
}


def twin(name: str, state: Mapping[str, Any]) -> nn.Module:
    """It takes over a `state_dict` of ours. Channels-last is oneDNN's and cuDNN's fast layout."""
    with torch.device("meta"):
        model = MODELS[name]()
    model.load_state_dict(tensors(state), assign=True)
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]


def tensors(arrays: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """A batch, or a `state_dict` of ours, as tensors over the same memory."""
    return {name: torch.as_tensor(array) for name, array in arrays.items()}


def loss(model: nn.Module, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """The twin of every workload's loss."""
    return functional.cross_entropy(model(batch["x"]).flatten(0, -2), batch["y"].flatten())


def optimizers(model: nn.Module, workload: workloads.Workload) -> list[torch.optim.Optimizer]:
    """A fused optimizer for the dense weights and, as those refuse sparse gradients, one more."""
    kind = getattr(torch.optim, workload.optimizer)
    tables = [part.weight for part in model.modules() if getattr(part, "sparse", False)]
    rest = [w for w in model.parameters() if w.requires_grad and all(w is not t for t in tables)]
    groups = (rest, True), (tables, False)
    return [kind(weights, workload.lr, fused=fused) for weights, fused in groups if weights]
