"""Convolution, pooling and resizing."""

from scripts.benchmarks.layer_cases.case import Case, data, maps, module


def conv(*shape: int, to: int, size: int, is_first: bool = False, **settings: int) -> Case:
    x = data(*shape, has_channels=True) if is_first else maps(*shape)
    settings = {"padding": settings.get("dilation", 1) * (size // 2), **settings}
    sizes = {"in_channels": shape[1], "out_channels": to, "kernel_size": size}
    return module(f"Conv{len(shape) - 2}d", x, **sizes, **settings)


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
    "pool max 2x2": module("MaxPool2d", maps(64, 32, 28, 28), kernel_size=2),
    "pool max 3x3/2": module(
        "MaxPool2d", maps(2, 64, 112, 112), kernel_size=3, stride=2, padding=1
    ),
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
}
