"""Convolution, pooling and resizing."""

from tests.tapes.nn.layer_table.pairing import RNG, function, layer

TIES = RNG.integers(2, size=(1, 2, 4, 4)).astype(float)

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
]
