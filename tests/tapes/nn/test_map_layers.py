"""What the sweeps against PyTorch leave out: errors, dtypes, layouts, replays and exports."""

import numpy as np
import pytest

import tapes
from scripts.benchmarks.layer_cases.unet import unet
from tapes import nn
from tapes.kernels import layout
from tests.tapes.export.running import assert_same, exported, run

RNG = np.random.default_rng(0)
LINE, IMAGE, VOLUME = (np.ones((1, 2, *[4] * rank), np.float32) for rank in (1, 2, 3))

ERRORS = {
    r"Conv3d needs.*\(N, C, D, H, W\)": lambda: nn.Conv3d(2, 2, 1)(LINE),
    r"Conv3d: stride.*\(1, 0, 1\)": lambda: nn.Conv3d(2, 2, 1, (1, 0, 1)),
    r"Conv3d.*too small": lambda: nn.Conv3d(2, 2, (5, 1, 1))(VOLUME),
    r"padding_mode.*'edge'": lambda: nn.Conv1d(2, 2, 1, padding_mode="edge"),
    r"padding_mode.*'reflect'": lambda: nn.ConvTranspose1d(2, 2, 1, padding_mode="reflect"),
    r"ConvTranspose1d: padding.*'same'": lambda: nn.ConvTranspose1d(2, 2, 1, padding="same"),
    r"ConvTranspose2d.*needs 3 channels": lambda: nn.ConvTranspose2d(3, 2, 1)(IMAGE),
    r"a bias of \(2,\)": lambda: nn.conv_transpose1d(LINE, np.ones((2, 3, 1)), np.ones(2)),
    r"output_padding \(2,\)": lambda: nn.ConvTranspose1d(2, 2, 2, 2, 0, 2)(LINE),
    r"too small for padding": lambda: nn.ConvTranspose1d(2, 2, 1, padding=2)(LINE),
    r"from \[8\] to \[9\], not \[10\]": lambda: nn.ConvTranspose1d(2, 2, 2, 2)(LINE, [10]),
    r"divisor_override": lambda: nn.avg_pool2d(IMAGE, 2, divisor_override=0),
    r"MaxPool3d: padding 2": lambda: nn.max_pool3d(VOLUME, 2, padding=2),
    r"nothing to pool": lambda: nn.adaptive_max_pool1d(LINE[..., :0], 1),
    r"two widths": lambda: nn.pad(LINE, (1, 2, 3)),
    r"crops more": lambda: nn.pad(LINE, (-3, -2)),
    r"'reflect' can add at most 3": lambda: nn.pad(LINE, (4, 0), "reflect"),
    r"'circular' can add at most 4": lambda: nn.pad(LINE, (0, 5), "circular"),
    r"pad: mode.*'edge'": lambda: nn.pad(LINE, (1, 1), "edge"),
    r"a value needs": lambda: nn.pad(LINE, (1, 1), "reflect", 1),
    r"2 widths.*\(N, C, L\)": lambda: nn.pad(IMAGE, (1, 1), "reflect"),
    r"ZeroPad2d.*tuple of 4": lambda: nn.ZeroPad2d((1, 1)),
    r"not 'lanczos'": lambda: nn.interpolate(IMAGE, 2, mode="lanczos"),
    r"'bilinear' needs an input of 4": lambda: nn.interpolate(LINE, 2, mode="bilinear"),
    r"align_corners": lambda: nn.interpolate(IMAGE, 2, align_corners=False),
    r"antialias": lambda: nn.interpolate(LINE, 2, mode="linear", antialias=True),
    r"either size or": lambda: nn.interpolate(IMAGE, 2, 2),
    r"recompute_scale_factor": lambda: nn.interpolate(IMAGE, 2, recompute_scale_factor=True),
    r"scale_factor.*not 0.1": lambda: nn.interpolate(IMAGE, scale_factor=0.1),
    r"interpolate needs \(N, C\)": lambda: nn.interpolate(LINE[0], 2),
}


@pytest.mark.parametrize("message", ERRORS)
def test_an_error_names_its_cause(message):
    with pytest.raises(ValueError, match=message):
        ERRORS[message]()


@pytest.mark.parametrize("dtype", [np.int64, bool, np.float16])
def test_picking_elements_keeps_their_dtype(dtype):
    x = RNG.integers(3, size=(2, 1, 3, 4)).astype(dtype)
    doubled, widths = x.repeat(2, 2).repeat(2, 3), [(0, 0), (0, 0), (0, 1), (2, 1)]
    np.testing.assert_array_equal(nn.interpolate(x, scale_factor=2), doubled, strict=True)
    for ours, numpys in ("constant", "constant"), ("replicate", "edge"), ("circular", "wrap"):
        padded = nn.pad(x, (2, 1, 0, 1), ours)
        np.testing.assert_array_equal(padded, np.pad(x, widths, numpys), strict=True)


def test_a_result_of_the_same_size_is_a_copy():
    for result in nn.interpolate(IMAGE, 4), nn.pad(IMAGE, (0, 0)), nn.pad(LINE, (0, 0), "reflect"):
        assert not np.shares_memory(result, IMAGE) and not np.shares_memory(result, LINE)


@pytest.mark.parametrize("channels", [1, 70])
def test_a_nan_reaches_only_the_outputs_that_read_it(channels):
    x = np.ones((1, channels, 5, 6), np.float32)
    x[0, 0, -1, -1] = np.nan
    inner = np.zeros((1, channels, 3, 4), np.float32)
    delta = tapes.grad(lambda y: (nn.pad(y, (1, 1, 1, 1), "reflect") * x).sum())(inner)
    assert np.argwhere(np.isnan(delta)).tolist() == [[0, 0, 1, 2]]
    assert np.isnan(nn.interpolate(x, scale_factor=2, mode="bilinear")).sum() == 9


def test_the_index_of_an_infinitely_low_maximum_is_within_the_image():
    _, indices = nn.max_pool2d(-np.inf * IMAGE, 3, 2, 1, return_indices=True)
    assert indices[0, 0].tolist() == [[0, 1], [4, 5]]


@pytest.mark.slow
@pytest.mark.parametrize("is_bilinear", [False, True])
def test_a_u_nets_maps_stay_channels_last(is_bilinear, monkeypatch):
    model, x = unet(nn, is_bilinear), RNG.standard_normal((2, 16, 16, 3), np.float32)
    delta = RNG.standard_normal((2, 16, 16, 2), np.float32).transpose(0, 3, 1, 2)
    copies, transposed = [], layout.transposed
    monkeypatch.setattr(layout, "transposed", lambda x: copies.append(x.shape) or transposed(x))
    tapes.grad(lambda model: (model(x.transpose(0, 3, 1, 2)) * delta).sum())(model)
    assert all(shape[1] == 2 for shape in copies)  # only the loss's delta may come channels-first


def decoder():
    layers = nn.Sequential(
        *(
            nn.ConvTranspose3d(2, 3, 3, 2, 1, 1),
            nn.Conv3d(3, 2, 2, padding=1, padding_mode="reflect"),
        ),
        *(nn.Upsample((3, 4, 5), mode="trilinear"), nn.AvgPool3d(2, 1), nn.Flatten(1, 2)),
        *(nn.ConvTranspose2d(4, 2, 2, 3, 0, 2), nn.ConstantPad2d((1, -1, 0, 2), 0.5)),
    )

    def function(x):
        maxima, indices = nn.max_pool2d(layers(x), 3, 2, 1, return_indices=True)
        return maxima + indices

    return function


@pytest.mark.filterwarnings("error")
def test_a_replay_follows_its_inputs():
    eager = decoder()
    compiled = tapes.compile(eager)
    for x in RNG.standard_normal((4, 2, 2, 2, 3, 2), np.float32):
        np.testing.assert_array_equal(compiled(x), eager(x), strict=True)


def test_an_export_fits_any_batch_size(tmp_path):
    x, function = RNG.standard_normal((5, 2, 2, 3, 2), np.float32), decoder()
    path = exported(function, x[:2], tmp_path)
    for rows in 1, 5:
        assert_same(run(path, x[:rows])["output"], function(x[:rows]))
