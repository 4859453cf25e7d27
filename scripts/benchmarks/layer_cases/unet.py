"""A whole model, in which maps must stay channels-last from one kind of layer to the next."""

import sys
from typing import Any

import numpy as np

WIDTHS = 16, 32, 64, 128


def unet(nn: Any, is_bilinear: bool) -> Any:
    """The U-Net of Ronneberger et al. (2015) with batch norm, from either library's `nn`."""
    library = sys.modules["torch"] if nn.__name__ == "torch.nn" else np

    def block(inputs: int, outputs: int) -> Any:
        first, second = (nn.Conv2d(n, outputs, 3, padding=1, bias=False) for n in (inputs, outputs))
        return nn.Sequential(
            first, nn.BatchNorm2d(outputs), nn.ReLU(), second, nn.BatchNorm2d(outputs), nn.ReLU()
        )

    class Level(nn.Module):  # type: ignore[misc]
        def __init__(self, inputs: int, width: int, *deeper: int) -> None:
            super().__init__()
            self.down, self.pool = block(inputs, width), nn.MaxPool2d(2)
            self.below = Level(width, *deeper) if deeper[1:] else block(width, deeper[0])
            if is_bilinear:
                self.grow = nn.Upsample(scale_factor=2, mode="bilinear")
            else:
                self.grow = nn.ConvTranspose2d(deeper[0], width, 2, 2)
            self.up = block(width + (deeper[0] if is_bilinear else width), width)

        def forward(self, x: Any) -> Any:
            skipped = self.down(x)
            grown = self.grow(self.below(self.pool(skipped)))
            return self.up(library.concatenate([skipped, grown], 1))

    return nn.Sequential(Level(3, *WIDTHS), nn.Conv2d(WIDTHS[0], 2, 1))
