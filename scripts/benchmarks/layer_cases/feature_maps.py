"""Convolution, pooling and resizing."""

from typing import Any

from scripts.benchmarks.layer_cases.case import Case, data, function, maps, module
from scripts.benchmarks.layer_cases.unet import unet


def conv(*shape: int, to: int, size: Any, is_first: bool = False, **settings: Any) -> Case:
    x = data(*shape, has_channels=True) if is_first else maps(*shape)
    if "padding" not in settings:
        settings["padding"] = settings.get("dilation", 1) * (size // 2)
    sizes = {"in_channels": shape[1], "out_channels": to, "kernel_size": size}
    return module(f"Conv{len(shape) - 2}d", x, **sizes, **settings)


def transposed(*shape: int, to: int, size: int, **settings: Any) -> Case:
    sizes = {"in_channels": shape[1], "out_channels": to, "kernel_size": size}
    return module(f"ConvTranspose{len(shape) - 2}d", maps(*shape), **sizes, **settings)


def upsample(*shape: int, mode: str, by: float = 2, **settings: Any) -> Case:
    return module("Upsample", maps(*shape), scale_factor=by, mode=mode, **settings)


def u_net(**settings: bool) -> Case:
    """After so many ReLUs and maxima, PyTorch's own two layouts differ by a hundredth."""
    return Case(unet, (data(4, 3, 64, 64, has_channels=True),), settings, tolerance=0.03)


PADDED = {1: maps(32, 64, 256), 2: maps(4, 64, 56, 56), 3: maps(2, 32, 16, 16, 16)}

CASES = {
    "conv first 3x3 1 to 32 at 28": conv(64, 1, 28, 28, to=32, size=3, is_first=True),
    "conv first 3x3 3 to 32 at 32": conv(32, 3, 32, 32, to=32, size=3, is_first=True),
    "conv first 7x7/2 3 to 64 at 224": conv(2, 3, 224, 224, to=64, size=7, stride=2, is_first=True),
    "conv patches 4x4/4 3 to 128 at 32": conv(
        32, 3, 32, 32, to=128, size=4, stride=4, padding=0, is_first=True
    ),
    "conv 3x3 16 to 16 at 32": conv(32, 16, 32, 32, to=16, size=3),
    "conv 3x3 32 to 64 at 14": conv(64, 32, 14, 14, to=64, size=3),
    "conv 3x3 64 to 64 at 56": conv(2, 64, 56, 56, to=64, size=3),
    "conv 3x3 512 to 512 at 7": conv(4, 512, 7, 7, to=512, size=3),
    "conv 5x5 6 to 16 at 14": conv(64, 6, 14, 14, to=16, size=5, padding=0),
    "conv strided 3x3/2 64 to 128 at 28": conv(8, 64, 28, 28, to=128, size=3, stride=2),
    "conv 1x1 32 to 64 at 16": conv(32, 32, 16, 16, to=64, size=1),
    "conv 1x1 256 to 64 at 28": conv(8, 256, 28, 28, to=64, size=1),
    "conv strided 1x1/2 64 to 128 at 56": conv(4, 64, 56, 56, to=128, size=1, stride=2),
    "conv depthwise 3x3 64 at 16": conv(32, 64, 16, 16, to=64, size=3, groups=64),
    "conv depthwise 3x3/2 96 at 56": conv(4, 96, 56, 56, to=96, size=3, stride=2, groups=96),
    "conv depthwise 7x7 96 at 14": conv(16, 96, 14, 14, to=96, size=7, groups=96),
    "conv grouped 4x32 at 14": conv(16, 128, 14, 14, to=128, size=3, groups=4),
    "conv grouped 32x4 at 28": conv(4, 128, 28, 28, to=128, size=3, groups=32),
    "conv dilated 3x3 64 to 64 at 28": conv(8, 64, 28, 28, to=64, size=3, dilation=2),
    "conv 1-d first 9 4 to 32 at 1024": conv(16, 4, 1024, to=32, size=9, is_first=True),
    "conv 1-d 5 64 to 128 at 128": conv(32, 64, 128, to=128, size=5),
    "conv 1-d depthwise 15 128 at 128": conv(16, 128, 128, to=128, size=15, groups=128),
    "conv reflect 3x3 64 to 64 at 32": conv(4, 64, 32, 32, to=64, size=3, padding_mode="reflect"),
    "conv circular 1-d 5 32 to 32": conv(32, 32, 256, to=32, size=5, padding_mode="circular"),
    "conv 3-d first 1 to 16 at 32": conv(2, 1, 32, 32, 32, to=16, size=3, is_first=True),
    "conv 3-d 8 to 8 at 24": conv(2, 8, 24, 24, 24, to=8, size=3),
    "conv 3-d 32 to 32 at 16": conv(2, 32, 16, 16, 16, to=32, size=3),
    "conv 3-d 24 to 40 at 12": conv(2, 24, 12, 12, 12, to=40, size=3),
    "conv 3-d 256 to 256 at 4": conv(4, 256, 4, 4, 4, to=256, size=3),
    "conv 3-d strided 32 to 64 at 16": conv(4, 32, 16, 16, 16, to=64, size=3, stride=2),
    "conv 3-d in time 144 to 64": conv(2, 144, 8, 14, 14, to=64, size=(3, 1, 1), padding=(1, 0, 0)),
    "conv 3-d 1x1 64 to 32 at 16": conv(2, 64, 16, 16, 16, to=32, size=1),
    "conv 3-d depthwise 48 at 14": conv(2, 48, 8, 14, 14, to=48, size=3, groups=48),
    "conv 3-d grouped 4x16 at 14": conv(2, 64, 8, 14, 14, to=64, size=3, groups=4),
    "conv 3-d strided 1x1/2 64 to 128": conv(2, 64, 8, 28, 28, to=128, size=1, stride=2),
    "transposed 2x2/2 128 to 64 at 28": transposed(4, 128, 28, 28, to=64, size=2, stride=2),
    "transposed 2x2/2 32 to 16 at 64": transposed(4, 32, 64, 64, to=16, size=2, stride=2),
    "transposed 3x3/2 64 to 32 at 14": transposed(
        16, 64, 14, 14, to=32, size=3, stride=2, padding=1, output_padding=1
    ),
    "transposed 4x4/2 256 to 128 at 8": transposed(
        8, 256, 8, 8, to=128, size=4, stride=2, padding=1
    ),
    "transposed 4x4/2 64 to 3 at 32": transposed(8, 64, 32, 32, to=3, size=4, stride=2, padding=1),
    "transposed 4x4 100 to 256 at 1": transposed(64, 100, 1, 1, to=256, size=4),
    "transposed depthwise 4x4/2 64 at 28": transposed(
        4, 64, 28, 28, to=64, size=4, stride=2, padding=1, groups=64
    ),
    "transposed 1-d 16/8 128 to 64": transposed(8, 128, 64, to=64, size=16, stride=8, padding=4),
    "transposed 3-d 2/2 64 to 32 at 8": transposed(4, 64, 8, 8, 8, to=32, size=2, stride=2),
    "transposed 3-d 4/2 32 to 16 at 8": transposed(
        4, 32, 8, 8, 8, to=16, size=4, stride=2, padding=1
    ),
    "resize nearest 64 at 32": upsample(8, 64, 32, 32, mode="nearest"),
    "resize nearest 1-d": upsample(32, 64, 128, mode="nearest"),
    "resize nearest 3-d": upsample(2, 32, 12, 12, 12, mode="nearest"),
    "resize linear": upsample(32, 64, 128, mode="linear"),
    "resize bilinear 64 at 32": upsample(8, 64, 32, 32, mode="bilinear"),
    "resize bilinear 21 by 8": upsample(4, 21, 16, 16, mode="bilinear", by=8, align_corners=True),
    "resize bilinear 1 at 64": upsample(8, 1, 64, 64, mode="bilinear"),
    "resize bilinear down": upsample(8, 32, 64, 64, mode="bilinear", by=0.5),
    "resize bicubic": upsample(4, 32, 32, 32, mode="bicubic"),
    "resize trilinear": upsample(2, 32, 12, 12, 12, mode="trilinear"),
    "resize antialiased 3 at 128": function(
        "interpolate", maps(8, 3, 128, 128), size=48, mode="bilinear", antialias=True
    ),
    **{
        f"pad {kind.lower()} {rank}-d": module(f"{kind}Pad{rank}d", x, padding=2)
        for kind in ("Zero", "Reflection", "Replication", "Circular")
        for rank, x in PADDED.items()
    },
    **{
        f"pad constant {rank}-d": module(f"ConstantPad{rank}d", x, padding=1, value=1.0)
        for rank, x in PADDED.items()
    },
    "pad reflection 3 at 128": module("ReflectionPad2d", maps(4, 3, 128, 128), padding=3),
    "pool max 2x2": module("MaxPool2d", maps(64, 32, 28, 28), kernel_size=2),
    "pool max 3x3/2": module(
        "MaxPool2d", maps(2, 64, 112, 112), kernel_size=3, stride=2, padding=1
    ),
    "pool max 2x2 of 6": module("MaxPool2d", maps(64, 6, 24, 24), kernel_size=2),
    "pool max 1-d": module("MaxPool1d", maps(32, 64, 256), kernel_size=2),
    "pool max global": module("AdaptiveMaxPool2d", maps(32, 128, 8, 8), output_size=1),
    "pool max global 1-d": module("AdaptiveMaxPool1d", maps(32, 128, 128), output_size=1),
    "pool average 2x2": module("AvgPool2d", maps(64, 32, 28, 28), kernel_size=2),
    "pool average 3x3": module(
        "AvgPool2d", maps(8, 64, 28, 28), kernel_size=3, stride=1, padding=1
    ),
    "pool average 1-d": module("AvgPool1d", maps(32, 64, 256), kernel_size=4),
    "pool average global": module("AdaptiveAvgPool2d", maps(16, 512, 7, 7), output_size=1),
    "pool average to 4x4": module("AdaptiveAvgPool2d", maps(32, 64, 14, 14), output_size=4),
    "pool average global 1-d": module("AdaptiveAvgPool1d", maps(32, 128, 128), output_size=1),
    "pool max to 4x4": module("AdaptiveMaxPool2d", maps(32, 64, 14, 14), output_size=4),
    "pool max with indices": module(
        "MaxPool2d", maps(16, 64, 28, 28), kernel_size=2, return_indices=True
    ),
    "pool max 3-d": module("MaxPool3d", maps(2, 32, 24, 24, 24), kernel_size=2),
    "pool max global 3-d": module("AdaptiveMaxPool3d", maps(8, 128, 4, 7, 7), output_size=1),
    "pool average 3-d": module("AvgPool3d", maps(2, 32, 24, 24, 24), kernel_size=2),
    "pool average global 3-d": module("AdaptiveAvgPool3d", maps(8, 256, 4, 7, 7), output_size=1),
    "u-net transposed": u_net(is_bilinear=False),
    "u-net bilinear": u_net(is_bilinear=True),
}
