"""The layers on maps beside PyTorch's, with random settings and shapes, in float32."""

import random

import numpy as np
import pytest

import tapes
from tapes import nn

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

LONGEST = {1: 60, 2: 20, 3: 9}
CHANNELS = 1, 3, 8, 16, 21, 32, 72


class Draws(random.Random):
    """A rank, an input's shape, and settings for each of its spatial axes."""

    def __init__(self, seed):
        super().__init__(seed)
        self.rank = self.randint(1, 3)
        self.channels = self.choice(CHANNELS)
        self.lengths = self.each(1, LONGEST[self.rank])
        self.shape = self.choice([1, 2, 3, 9]), self.channels, *self.lengths

    def each(self, least, most):
        """A number for each axis, and often the same one."""
        if self.flip():
            return (self.randint(least, most),) * self.rank
        return tuple(self.randint(least, most) for _ in range(self.rank))

    def flip(self):
        return self.random() < 0.5

    def window(self):
        size, stride = self.each(1, 4), self.each(1, self.choice([1, 3]))
        if self.rank == 3 and self.flip():  # a video's window is often in time or in space alone
            size = self.choice([(size[0], 1, 1), (1, *size[1:])])
        return {
            "kernel_size": size,
            "stride": stride,
            "dilation": self.each(1, self.choice([1, 2])),
        }

    def filters(self):
        groups = self.choice([1, 1, self.channels, np.gcd(self.channels, 12).item()])
        outputs = self.choice(CHANNELS) if groups == 1 else groups * self.randint(1, 3)
        return {"in_channels": self.channels, "out_channels": outputs, "groups": groups}


def convolution(draw):
    mode = draw.choice(["zeros", "zeros", "reflect", "replicate", "circular"])
    padding = "same" if draw.random() < 0.2 else draw.each(0, draw.randint(0, 2))
    options = {"padding": padding, "padding_mode": mode, "bias": draw.flip()}
    return f"Conv{draw.rank}d", draw.filters() | draw.window() | options


def transposed(draw):
    window = draw.window()
    extras = [
        draw.randrange(max(x)) for x in zip(window["stride"], window["dilation"], strict=True)
    ]
    options = {"padding": draw.each(0, 3), "output_padding": tuple(extras), "bias": draw.flip()}
    return f"ConvTranspose{draw.rank}d", draw.filters() | window | options


def sliding_pool(draw):
    options = draw.window() | {"ceil_mode": draw.flip()}
    options["padding"] = tuple(draw.randint(0, n // 2) for n in options["kernel_size"])
    name = draw.choice([f"max_pool{draw.rank}d", f"avg_pool{draw.rank}d"])
    if name.startswith("max"):
        # Around a shorter axis, a dilated window could hold only padding.
        dilation = options["dilation"] if min(draw.lengths) > 1 else 1
        return name, options | {"return_indices": draw.flip(), "dilation": dilation}
    del options["dilation"]
    divisor = {"divisor_override": 5} if draw.rank > 1 and draw.flip() else {}
    return name, options | divisor | {"count_include_pad": draw.flip()}


def adaptive_pool(draw):
    if draw.flip():
        return f"adaptive_avg_pool{draw.rank}d", {"output_size": draw.each(1, 7)}
    options = {"output_size": draw.each(1, 7), "return_indices": draw.flip()}
    return f"adaptive_max_pool{draw.rank}d", options


def padding(draw):
    mode = draw.choice(["constant", "reflect", "replicate", "circular"])
    widths = [draw.randint(-min(n // 5, 2), 3) for n in draw.lengths[::-1] for _ in "ab"]
    return "pad", {"pad": widths, "mode": mode, "value": 2.5 if mode == "constant" else None}


def interpolation(draw):
    blending = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][draw.rank - 1]
    options = {"mode": draw.choice(["nearest", "nearest-exact", "area", *blending * 3])}
    if options["mode"] in blending:
        options |= {"align_corners": draw.flip(), "antialias": draw.rank == 2 and draw.flip()}
    if draw.flip():
        return "interpolate", options | {"size": draw.each(1, 2 * LONGEST[draw.rank])}
    factors = tuple(n / 10 for n in draw.each(3, 32))
    return "interpolate", options | {"scale_factor": factors, "recompute_scale_factor": draw.flip()}


def pair(name, options):
    """Our layer or function, and PyTorch's in float64 with the same weights."""
    if name.islower():
        ours, theirs = getattr(nn, name), getattr(torch.nn.functional, name)
        return (lambda x: ours(x, **options)), (lambda x: theirs(x, **options))
    theirs = getattr(torch.nn, name)(**options).double()
    ours = getattr(nn, name)(**options)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def assert_near(actual, expected, what):
    expected = expected.detach().numpy()
    assert (actual.shape, actual.dtype) == (expected.shape, np.float32), what
    tolerance = 3e-5 * (1 + abs(expected).max(initial=0))
    np.testing.assert_allclose(actual, expected, 0, tolerance, err_msg=what)


def agrees(family, seed):
    """False if PyTorch refuses what was drawn, or leaves nothing."""
    draw, rng = Draws(seed), np.random.default_rng(seed)
    name, options = family(draw)
    what = f"seed {seed}: {name} {options} on {draw.shape}"
    x = rng.standard_normal(draw.shape, np.float32).round(1)  # with ties
    if draw.flip():
        x = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)
    # Which input is nearest depends on the dtype in PyTorch.
    tensor = torch.tensor(x.copy(), dtype=torch.float32 if "nearest" in what else torch.float64)
    try:
        ours, theirs = pair(name, options)
        expected = theirs(tensor.requires_grad_())
    except (RuntimeError, ValueError):
        return False
    if options.get("return_indices"):
        expected, indices = expected
        np.testing.assert_array_equal(ours(x)[1], indices.numpy(), what, strict=True)
    if not expected.numel():
        return False
    delta = rng.standard_normal(expected.shape, np.float32)
    expected.backward(torch.tensor(delta))

    def output(x):
        return ours(x)[0] if options.get("return_indices") else ours(x)

    assert_near(output(x), expected, what)
    assert_near(tapes.grad(lambda x: (output(x) * delta).sum())(x), tensor.grad, what)
    if isinstance(ours, nn.Module):
        deltas = tapes.grad(lambda layer: (layer(x) * delta).sum())(ours)
        for path, weight in theirs.named_parameters():
            assert_near(deltas[path], weight.grad, f"{path} of {what}")
    return True


FAMILIES = convolution, transposed, sliding_pool, adaptive_pool, padding, interpolation


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "seeds", [range(12), pytest.param(range(12, 300), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_a_family_matches_pytorch(family, seeds):
    torch.manual_seed(0)
    assert sum(agrees(family, seed) for seed in seeds) >= len(seeds) / 2


@pytest.mark.parametrize("name", ["Conv3d", "ConvTranspose1d", "ConvTranspose3d"])
def test_initial_values_have_pytorchs_bounds(name):
    ours, theirs = (
        getattr(side, name)(8, 900, 2, groups=2).state_dict() for side in (nn, torch.nn)
    )
    for path, expected in theirs.items():
        assert abs(ours[path]).max() == pytest.approx(expected.abs().max().item(), 0.03)
