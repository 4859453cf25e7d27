"""The compiled convolutions, against the plain one in float64."""

import numpy as np
import pytest

from tapes.devices.threads import using_threads
from tapes.kernels.convolution import Im2col, choose_method
from tapes.kernels.cpu.maps.depthwise import Depthwise
from tapes.kernels.cpu.maps.direct import Direct
from tapes.kernels.cpu.maps.winograd import Winograd
from tapes.nn.windows import place_window


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def case(kind, images, filters, size, stride=1, padding=0, dilation=1, groups=1):
    """`images` is the shape `(N, H, W, C)`."""
    window = place_window("test", images[:3], size, stride, padding, dilation)
    method = kind(window) if kind is Winograd else kind(window, groups)
    weight = normal(filters, images[3] // groups, *size)
    name = f"{kind.__name__}-{images}-{filters}-{size}"
    return pytest.param(method, Im2col(window, groups), normal(*images), weight, id=name)


CASES = [
    case(Direct, (9, 28, 27, 1), 32, (3, 3), padding=1),
    case(Direct, (2, 37, 30, 3), 70, (7, 7), 2, 3),
    case(Direct, (3, 9, 8, 50), 40, (3, 3), 2, 1),
    case(Direct, (5, 13, 12, 90), 17, (1, 1)),
    case(Direct, (3, 9, 8, 20), 130, (1, 1), 2),
    case(Direct, (2, 11, 14, 12), 15, (3, 2), (2, 3), (4, 0), (2, 3), groups=3),
    case(Direct, (2, 1, 300, 7), 9, (1, 5), (1, 4), (0, 1), (1, 6)),
    case(Direct, (1, 1, 1, 5), 1, (2, 2), 3, 2),
    case(Direct, (2, 6, 5, 4), 6, (4, 4), padding="same"),
    case(Depthwise, (5, 40, 33, 24), 24, (3, 3), padding=1, groups=24),
    case(Depthwise, (3, 31, 30, 100), 100, (3, 3), 2, 1, groups=100),
    case(Depthwise, (2, 9, 11, 5), 15, (5, 2), (3, 2), (6, 0), (2, 3), groups=5),
    case(Depthwise, (2, 1, 700, 33), 33, (1, 15), (1, 2), (0, 7), groups=33),
    case(Depthwise, (2, 1, 6, 3), 3, (1, 3), (3, 1), (1, 1), groups=3),
    case(Depthwise, (1, 2, 2, 64), 64, (7, 7), padding=3, groups=64),
    case(Winograd, (30, 14, 15, 32), 80, (3, 3), padding=1),
    case(Winograd, (2, 7, 7, 144), 144, (3, 3), padding=1),
    case(Winograd, (5, 7, 3, 16), 16, (3, 3)),
    case(Winograd, (5, 1, 5, 16), 48, (3, 3), padding=(1, 4)),
]
each_case = pytest.mark.parametrize(("method", "plain", "images", "weight"), CASES)


def passes(method, images, weight):
    """The result, and the deltas of the images and the weight."""
    out = method.forward(images, weight, normal(len(weight)).astype(weight.dtype))
    delta, weight_delta = normal(*out.shape).astype(weight.dtype), np.full_like(weight, np.nan)
    method.weight_delta(images, delta, weight_delta)
    return out, method.images_delta(delta, weight, images.shape[1:3]), weight_delta


@each_case
def test_a_method_matches_float64(method, plain, images, weight):
    expected = passes(plain, images.astype(np.float64), weight.astype(np.float64))
    for got, want in zip(passes(method, images, weight), expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, np.float32)
        np.testing.assert_allclose(got, want, rtol=0, atol=5e-6 * abs(want).max())


@each_case
def test_threads_and_alignment_change_no_bit(method, plain, images, weight):
    outcomes = set()
    for threads in 1, 2, 3:
        moved = np.frombuffer(bytes(threads) + images.tobytes(), np.float32, offset=threads)
        with using_threads(threads):
            parts = passes(method, moved.reshape(images.shape), weight)
        outcomes.add(b"".join(part.tobytes() for part in parts))
    assert len(outcomes) == 1


@each_case
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_bad_value_reaches_its_windows_and_no_other_image(method, plain, images, weight, poison):
    images = images.copy()
    images[0, 0, -1, -1] = poison
    with np.errstate(invalid="ignore"):
        got, want = (~np.isfinite(each.forward(images, weight, None)) for each in (method, plain))
    if isinstance(method, Winograd):  # there it spoils whole squares
        assert got[want].all() and not got[1:].any()
    else:
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    ("channels", "stride", "groups", "dtype", "kind"),
    [
        (32, 1, 1, np.float32, Winograd),
        (24, 1, 1, np.float32, Direct),
        (32, 2, 1, np.float32, Direct),
        (32, 1, 2, np.float32, Direct),
        (32, 1, 32, np.float32, Depthwise),
        (32, 1, 1, np.float64, Im2col),
    ],
)
def test_the_method_follows_shapes_and_dtypes(channels, stride, groups, dtype, kind):
    images = np.zeros((8, 16, 16, channels), dtype)
    weight = np.zeros((channels, channels // groups, 3, 3), dtype)
    window = place_window("test", (16, 16), (3, 3), stride, 1, 1)
    assert type(choose_method(images, weight, window, groups)) is kind
