"""The layers on maps give the same bits on any x86-64, with any threads."""

import hashlib

import numpy as np
import pytest

from tapes import grad, nn
from tapes.devices.native import processor
from tapes.devices.threads import using_threads
from tapes.kernels import windows

LAYERS = {
    "first": (lambda: nn.Conv2d(3, 40, 7, 2, 3), (4, 3, 60, 50), "b03d56289ab0"),
    "grouped": (lambda: nn.Conv2d(24, 36, 3, 2, 1, groups=3), (8, 24, 29, 30), "c938b0308928"),
    "winograd": (lambda: nn.Conv2d(32, 80, 3, 1, 1), (30, 32, 14, 15), "684ade7eada1"),
    "depthwise": (lambda: nn.Conv2d(72, 72, 3, 2, 1, groups=72), (5, 72, 31, 30), "01408a574d9f"),
    "batch norm": (lambda: nn.BatchNorm2d(24), (7, 24, 31, 30), "e0a99f209ce4"),
    "max": (lambda: nn.MaxPool2d(3, 2, 1), (7, 24, 31, 30), "71809210a2e0"),
    "average": (lambda: nn.AvgPool2d(3, 2, 1, True, False), (7, 24, 31, 30), "220bb669aa87"),
    "adaptive": (lambda: nn.AdaptiveAvgPool2d(4), (7, 24, 31, 30), "81b9dc4fd821"),
    "uneven max": (lambda: nn.AdaptiveMaxPool2d((4, 19)), (7, 24, 31, 5), "885799880ff8"),
    "narrow": (lambda: nn.Conv2d(6, 24, 3), (8, 6, 29, 30), "38c605fbd88a"),
    "volume": (lambda: nn.Conv3d(8, 20, 3, 1, 1), (2, 8, 9, 20, 21), "93ec980664a2"),
    "transposed": (lambda: nn.ConvTranspose2d(24, 20, 3, 2, 1), (8, 24, 19, 20), "2c491baa53e5"),
    "to colours": (lambda: nn.ConvTranspose2d(24, 3, 4, 2, 1), (8, 24, 29, 30), "83e34a0b33e8"),
    "to volumes": (lambda: nn.ConvTranspose3d(24, 9, 3, 2), (2, 24, 7, 9, 10), "db4b5dfe70d2"),
    "bicubic": (lambda: nn.Upsample((40, 23), mode="bicubic"), (7, 21, 31, 30), "37a5465e9a56"),
    "gray": (lambda: nn.Upsample((40, 23), mode="bilinear"), (7, 1, 31, 30), "123f35a2fcf5"),
    "reflected": (lambda: nn.ReflectionPad2d(3), (7, 21, 31, 30), "ccf64a8c3d91"),
}


def scattered(shape):
    """Numbers that no version of NumPy's generators can change."""
    steps = np.arange(np.prod(shape, dtype=int)) ** 2 % 1009
    return (steps / 500 - 1).astype(np.float32).reshape(shape)


def fingerprint(make, shape):
    layer, x = make(), scattered(shape)
    layer.load_state_dict({name: scattered(w.shape) for name, w in layer.state_dict().items()})
    out = layer(x)
    deltas, x_delta = grad(lambda f, x: (f(x) * scattered(out.shape)).sum(), (0, 1))(layer, x)
    parts = out, x_delta, *(deltas[name] for name in sorted(deltas))
    return hashlib.sha256(b"".join(np.asarray(part).tobytes() for part in parts)).hexdigest()[:12]


@pytest.mark.parametrize(("make", "shape", "expected"), LAYERS.values(), ids=LAYERS)
def test_a_layers_bits_are_pinned(make, shape, expected):
    found = set()
    for threads in 1, 2, 3:
        with using_threads(threads):
            found.add(fingerprint(make, shape))
    assert len(found) == 1
    if {"+avx2", "+fma"} <= set(processor()[1].split(",")):
        assert found == {expected}


@pytest.mark.parametrize("length", [255, 256, 70_000])
def test_a_global_maximum_is_found_in_a_window_of_any_length(length):
    images = scattered((2, 1, length, 19))
    images[:, :, -1, ::2] = 2
    window = windows.Window((1, length), (1, length), (0, 0), (1, 1), (1, 1))
    maxima, argmax = windows.max_pool(images, window)
    np.testing.assert_array_equal(maxima, images.max(axis=2, keepdims=True))
    np.testing.assert_array_equal(argmax, images.argmax(axis=2, keepdims=True))
    expected = np.zeros_like(images)
    np.put_along_axis(expected, argmax, maxima, axis=2)
    found = windows.max_pool_delta(maxima, argmax, window, (1, length))
    np.testing.assert_array_equal(found, expected)
