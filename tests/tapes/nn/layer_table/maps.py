"""Convolution, pooling and resizing."""

from tests.tapes.nn.layer_table.pairing import RNG, function, layer

TIES = RNG.integers(2, size=(1, 2, 4, 4)).astype(float)


def with_indices(pool, x):
    """The indices come in as a factor, since the checker's results are all floats."""
    maxima, indices = pool(x)
    return maxima * (indices % 2 == 0) + maxima * (indices % 3 == 0) + maxima * (indices > 4)


CASES = [
    layer("Conv1d", 2, 3, 3)((2, 2, 5)),
    layer("Conv1d", 4, 2, 2, 2, 3, 2, 2)((4, 6)),
    layer("Conv2d", 2, 3, 3, padding=1)((2, 2, 4, 3)),
    layer("Conv2d", 2, 2, (2, 3), (2, 1), (0, 2), (1, 2), bias=False)((1, 2, 5, 4)),
    layer("Conv2d", 4, 6, 2, groups=2, padding="valid")((2, 4, 3, 3)),
    layer("Conv2d", 3, 3, (2, 3), groups=3, padding="same")((3, 3, 4)),
    layer("Conv2d", 2, 2, 1, 2)((0, 2, 3, 3)),
    function("conv1d", padding=1)((1, 2, 4), (3, 2, 2), (3,)),
    function("conv2d", stride=2)((1, 2, 4, 5), (3, 2, 2, 2)),
    layer("MaxPool1d", 3, 2, 1)((2, 2, 6)),
    layer("MaxPool2d", 2)((2, 2, 5, 4)),
    layer("MaxPool2d", 2)((0, 2, 4, 4)),
    layer("MaxPool2d", 3, 1, 1)(TIES, smooth=False),
    layer("MaxPool2d", (3, 2), 2, 1, (1, 2), ceil_mode=True)((2, 6, 5)),
    layer("AvgPool1d", 3, 2, 1)((2, 2, 6)),
    layer("AvgPool2d", 2)((2, 2, 5, 4)),
    layer("AvgPool2d", 3, 2, 1, True)((1, 2, 6, 5)),
    layer("AvgPool2d", 3, 2, 1, True, False)((2, 6, 5)),
    *(layer(f"Adaptive{kind}Pool1d", 3)((2, 2, 7)) for kind in ("Avg", "Max")),
    *(
        layer(f"Adaptive{kind}Pool2d", size)((1, 2, 5, 3))
        for kind in ("Avg", "Max")
        for size in (1, (3, 4), (None, 2))
    ),
    layer("AdaptiveMaxPool2d", 3)(TIES, smooth=False),
    layer("Conv1d", 1, 2, 2, padding="same", padding_mode="circular")((2, 1, 3)),
    layer("Conv2d", 1, 1, 3, 2, (1, 2), padding_mode="reflect")((1, 2, 3)),
    layer("Conv3d", 2, 1, (2, 1, 2), (2, 1, 1), (1, 0, 0))((2, 2, 3, 1, 2)),
    function("conv3d", groups=2)((2, 3, 1, 2), (2, 1, 2, 1, 1), (2,)),
    layer("ConvTranspose1d", 2, 4, 2, 1, 1, 1, 2, True, 3)((2, 3)),
    layer("ConvTranspose2d", 2, 1, (3, 2), 2, (1, 0), (1, 0))((2, 2, 2, 2)),
    layer("ConvTranspose2d", 1, 1, 2, 2)((0, 1, 2, 2)),
    layer("ConvTranspose1d", 1, 1, 2, 3, call=lambda f, x: f(x, output_size=[7]))((1, 1, 2)),
    layer("ConvTranspose3d", 1, 2, (3, 1, 2), 2, (1, 0, 0), (1, 0, 1))((1, 1, 2, 1, 2)),
    function("conv_transpose3d", groups=2)((2, 2, 1, 2), (2, 1, 2, 1, 1)),
    layer("MaxPool3d", 2, (1, 2, 2), (1, 0, 0))((1, 1, 2, 2, 4)),
    layer("MaxPool2d", 2, 2, 1, (1, 2), True, call=with_indices)((1, 2, 3, 4)),
    layer("AdaptiveMaxPool3d", (2, 1, 2), True, call=with_indices)((1, 3, 2, 3)),
    layer("AvgPool3d", 2, 2, (1, 0, 0), True, False)((1, 3, 2, 3)),
    layer("AdaptiveAvgPool3d", (2, None, 1))((1, 1, 3, 2, 2)),
    function("avg_pool2d", 2, ceil_mode=True, divisor_override=3)((1, 1, 3, 3)),
    function("pad", (2, -1, 0, 1), value=1.5)((2, 3)),
    layer("ZeroPad2d", 1)((1, 2, 1, 2)),
    layer("ReplicationPad3d", (2, 0, 0, 1, -1, 1))((1, 2, 1, 2)),
    layer("Upsample", scale_factor=1.5)((2, 1, 3, 2)),
    layer("Upsample", 5, mode="linear", align_corners=True)((1, 2, 3)),
    function("interpolate", (3, 2), mode="bicubic")((1, 1, 2, 5)),
    function("interpolate", (2, 3, 1), mode="trilinear")((1, 1, 3, 2, 2)),
]
