"""The benchmarks' models, written as a user would. Their twins have the same weight names."""

import itertools
from typing import Any

import numpy as np

from tapes import nn

TABLE_ROWS, TABLE_WIDTH, IDS_A_ROW = 1_000_000, 32, 8
BYTES, CONTEXT, WIDTH, HEADS, BLOCKS = 256, 64, 128, 4, 2
RESNET_BLOCKS = (64, 1), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), (512, 1)
GPT2_TOKENS, GPT2_WIDTH, GPT2_HEAD_WIDTH, GPT2_BLOCKS = 50_257, 768, 64, 6
LORA_RANK, LORA_SCALE = 8, 2.0
WORDS, PADDING = 10_000, 0
MOBILE_BLOCKS = (64, 1), (128, 2), (128, 1), (256, 2), (256, 1)  # channels and stride


class MLP(nn.Module):
    """Linear layers with ReLUs between them."""

    def __init__(self, sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(sizes[:-1]))
        self.last = nn.Linear(*sizes[-2:])

    def forward(self, x: Any) -> Any:
        for layer in self.hidden:
            x = nn.relu(layer(x))
        return self.last(x)


class CNN(nn.Module):
    """Two convolutions, each pooled, under a dense head."""

    def __init__(self, channels: int = 32) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, channels, 3, padding=1)
        self.conv2 = nn.Conv2d(channels, 2 * channels, 3, padding=1)
        self.pool = nn.MaxPool2d(2)
        self.head = MLP((2 * channels * 7 * 7, 4 * channels, 10))

    def forward(self, x: Any) -> Any:
        x = self.pool(nn.relu(self.conv1(x)))
        x = self.pool(nn.relu(self.conv2(x)))
        return self.head(x.reshape(len(x), -1))


class Recommender(nn.Module):
    """Rows of a sparse table, concatenated, under a dense head."""

    def __init__(self, table_rows: int = TABLE_ROWS) -> None:
        super().__init__()
        self.table = nn.Embedding(table_rows, TABLE_WIDTH, sparse=True)
        self.head = MLP((IDS_A_ROW * TABLE_WIDTH, 64, 2))

    def forward(self, ids: Any) -> Any:
        return self.head(self.table(ids).reshape(len(ids), -1))


class GPT(nn.Module):
    """A byte-level transformer: pre-norm blocks, GELU and learned positions."""

    def __init__(self, width: int = WIDTH) -> None:
        super().__init__()
        self.tokens = nn.Embedding(BYTES, width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, HEADS, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(BLOCKS)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, BYTES)

    def forward(self, text: Any) -> Any:
        x = self.tokens(text) + self.positions.weight[: text.shape[1]]
        for block in self.blocks:
            x = block(x, is_causal=True)
        return self.head(self.norm(x))


class ConvNorm(nn.Module):
    """A convolution and its batch norm."""

    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Any) -> Any:
        return self.norm(self.conv(x))


class Residual(nn.Module):
    """ResNet's basic block."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = ConvNorm(inputs, outputs, 3, stride)
        self.second = ConvNorm(outputs, outputs, 3)
        self.shortcut = ConvNorm(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Any) -> Any:
        return nn.relu(self.second(nn.relu(self.first(x))) + self.shortcut(x))


class ResNet(nn.Module):
    """ResNet-18 (He et al., 2015)."""

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.pool = ConvNorm(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)
        self.blocks = nn.ModuleList(
            Residual(inputs, *block)
            for (inputs, _), block in itertools.pairwise([(64, 1), *RESNET_BLOCKS])
        )
        self.average, self.head = nn.AdaptiveAvgPool2d(1), nn.Linear(512, 1000)

    def forward(self, x: Any) -> Any:
        x = self.pool(nn.relu(self.stem(x)))
        for block in self.blocks:
            x = block(x)
        return self.head(self.average(x).reshape(len(x), -1))


class AdaptedBlock(nn.Module):
    """A frozen block of GPT-2, with a low-rank adapter (Hu et al., 2021) on the attention input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.packed, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.expand, self.contract = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.freeze()
        self.down = nn.Linear(width, LORA_RANK, bias=False)
        self.up = nn.Linear(LORA_RANK, 3 * width, bias=False)
        self.up.weight.data = np.zeros(self.up.weight.shape, np.float32)

    def forward(self, x: Any) -> Any:
        normal = self.norm1(x)
        packed = self.packed(normal) + self.up(self.down(normal) * LORA_SCALE)
        query, key, value = (
            part.reshape(*x.shape[:2], -1, GPT2_HEAD_WIDTH).transpose(0, 2, 1, 3)
            for part in np.split(packed, 3, axis=-1)
        )
        mixed = nn.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(mixed.transpose(0, 2, 1, 3).reshape(x.shape))
        return x + self.contract(nn.gelu(self.expand(self.norm2(x)), "tanh"))


class AdaptedGPT2(nn.Module):
    """The shape of distilgpt2, with random weights. Only the adapters are trained."""

    def __init__(self, tokens: int = GPT2_TOKENS, width: int = GPT2_WIDTH) -> None:
        super().__init__()
        rng = np.random.default_rng(0)
        self.tokens, self.positions = (  # as small as GPT-2's, or the tied logits would saturate
            nn.Embedding.from_pretrained(0.02 * rng.standard_normal((rows, width), np.float32))
            for rows in (tokens, 1024)
        )
        self.norm = nn.LayerNorm(width)
        self.freeze()
        self.blocks = nn.ModuleList(AdaptedBlock(width) for _ in range(GPT2_BLOCKS))

    def forward(self, text: Any) -> Any:
        x = self.tokens(text) + self.positions.weight[: text.shape[1]]
        for block in self.blocks:
            x = block(x)
        return nn.linear(self.norm(x), self.tokens.weight)


class LSTMClassifier(nn.Module):
    """Classifies a sentence by an LSTM's last output."""

    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(WORDS, 64)
        self.lstm = nn.LSTM(64, 128, batch_first=True)
        self.head = nn.Linear(128, 10)

    def forward(self, sentences: Any) -> Any:
        outputs, _ = self.lstm(self.words(sentences))
        return self.head(outputs[:, -1])


class MobileNet(nn.Module):
    """A small net of depthwise and 1x1 convolutions (Howard et al., 2017)."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList([ConvNorm(3, 32, 3, 2)])
        for (inputs, _), (outputs, stride) in itertools.pairwise([(32, 2), *MOBILE_BLOCKS]):
            self.layers.append(ConvNorm(inputs, inputs, 3, stride, groups=inputs))
            self.layers.append(ConvNorm(inputs, outputs, 1))
        self.head = nn.Linear(256, 10)

    def forward(self, x: Any) -> Any:
        for layer in self.layers:
            x = nn.relu(layer(x))
        return self.head(x.mean(axis=(2, 3)))


class Encoder(nn.Module):
    """Classifies padded sentences with PyTorch's default encoder layers, dropout included."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(WORDS, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, batch_first=True) for _ in range(3)
        )
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, sentences: Any) -> Any:
        is_padding = sentences == PADDING
        x = self.words(sentences) + self.positions.weight[: sentences.shape[1]]
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=is_padding)
        return self.head(x[:, 0])
