"""Dense layers, activations, normalisation, tables and losses."""

import numpy as np

from tapes import nn
from tests.tapes.checking import Case
from tests.tapes.nn.layer_table.pairing import RNG, function, layer

KINK = np.array([-1.0, 0.0, 2.0])
HUGE = np.array([[1e4, -1e4, 1e4], [-80.0, 0.0, 80.0]])
LABELS, IGNORED = np.array([2, 0, 1, 2]), np.array([2, -100, 1, 0])
CLASS_WEIGHTS = np.array([0.5, 2.0, 1.0])
IDS, OFFSETS = np.array([[4, 1, 4], [0, 1, 1]]), np.array([0, 2, 2, 5])
ACTIVATIONS = "ReLU", "LeakyReLU", "ELU", "GELU", "SiLU", "Sigmoid", "Tanh", "Softplus"
DISTANCES = "mse_loss", "l1_loss", "huber_loss", "binary_cross_entropy_with_logits"
cross_entropy = "cross_entropy"
PIECEWISE, GATED = ("ReLU6", "Hardtanh", "Hardsigmoid", "Hardswish"), ("Mish", "LogSigmoid")
CORNERS = np.array([-7.0, -3, -1, 0, 1, 3, 6, 7])
CHANCES = RNG.uniform(0.1, 0.9, (2, 3, 2))
RUNNING = {"running_mean": CLASS_WEIGHTS - 1, "running_var": CLASS_WEIGHTS}


def in_both(title, call, *inputs, **checks):
    """A case of `call(functions, *inputs)`, for arguments that `function` cannot place."""

    def in_torch(torch, *tensors):
        return call(torch if title == "logsumexp" else torch.nn.functional, *tensors)

    return Case(title, lambda *arrays: call(nn, *arrays), *inputs, torch=in_torch, **checks)


CASES = [
    *(layer("Linear", 3, 2)(shape) for shape in [(4, 3), (3,), (2, 2, 3), (0, 3)]),
    layer("Linear", 3, 2, bias=False)((4, 3)),
    layer("Flatten")((2, 3, 2)),
    layer("Flatten", -3, -2)((0, 3, 2, 2)),
    layer("Unflatten", -1, (2, 2))((3, 4)),
    *(layer(name)(shape) for name in ACTIVATIONS for shape in [(2, 3), (), (0, 2)]),
    *(layer(name)(KINK, smooth=False) for name in ACTIVATIONS),
    *(layer(name)(HUGE, smooth=False) for name in ACTIVATIONS),
    layer("LeakyReLU", 0.2)((5,)),
    layer("ELU", 0.5)((5,)),
    layer("GELU", "tanh")((5,)),
    layer("Softplus", 2.0)((5,)),
    *(layer(name, dim)((2, 3, 4)) for name in ("Softmax", "LogSoftmax") for dim in (0, -2, -1)),
    *(
        layer(name, 1)(x, smooth=False)
        for name in ("Softmax", "LogSoftmax")
        for x in (HUGE, (0, 3))
    ),
    layer("Dropout", training=False, call=lambda layer, x: layer(x + 1))((2, 3)),
    Case("dropout of all", lambda x: nn.dropout(x, 1), (2, 3), reference=np.zeros_like),
    layer("BatchNorm1d", 3)((5, 3)),
    layer("BatchNorm1d", 3, affine=False)((2, 3, 4)),
    layer("BatchNorm2d", 2)((2, 2, 3, 2)),
    layer("BatchNorm2d", 2, training=False)((2, 2, 3, 2)),
    layer("BatchNorm1d", 2, training=False)((0, 2)),
    layer("BatchNorm1d", 2, track_running_stats=False, training=False)((5, 2)),
    *(layer("LayerNorm", 4)(shape) for shape in [(2, 3, 4), (4,), (0, 4)]),
    layer("LayerNorm", (2, 3), bias=False)((2, 2, 3)),
    layer("LayerNorm", 4, elementwise_affine=False)((2, 4)),
    layer("RMSNorm", 4)((2, 3, 4)),
    layer("RMSNorm", (2, 2), 0.1, False)((3, 2, 2)),
    *(layer("Embedding", 5, 2)(ids) for ids in (IDS, np.array(3), IDS[:0])),
    layer("Embedding", 5, 2, -1)(IDS, smooth=False),
    *(layer("EmbeddingBag", 5, 2, mode=mode)(IDS) for mode in ("sum", "mean", "max")),
    *(
        layer("EmbeddingBag", 5, 2, mode=mode, padding_idx=1)(IDS.ravel(), OFFSETS)
        for mode in ("sum", "mean", "max")
    ),
    layer("EmbeddingBag", 5, 2, mode="sum", include_last_offset=True)(IDS[0], [0, 1, 3], (3,)),
    *(function(cross_entropy, reduction=how)((4, 3), LABELS) for how in ("mean", "sum", "none")),
    function(cross_entropy)((3,), np.array(1)),
    function(cross_entropy)(HUGE, LABELS[:2], smooth=False),
    function(cross_entropy, reduction="sum")((0, 3), LABELS[:0]),
    function(cross_entropy, label_smoothing=0.1)((2, 3, 2), LABELS.reshape(2, 2)),
    function(cross_entropy, ignore_index=-100)((4, 3), IGNORED),
    function(cross_entropy, weight=CLASS_WEIGHTS)((4, 3), LABELS),
    function(cross_entropy, weight=CLASS_WEIGHTS, ignore_index=-100, label_smoothing=0.2)(
        (4, 3), IGNORED
    ),
    function(cross_entropy, weight=CLASS_WEIGHTS, label_smoothing=0.2)(
        (4, 3), RNG.dirichlet([1, 1, 1], 4)
    ),
    *(function(name)(shape, RNG.random(shape)) for name in DISTANCES for shape in [(3, 2), ()]),
    *(function(name, reduction="none")(KINK, KINK.clip(0, 1), smooth=False) for name in DISTANCES),
    function("huber_loss", delta=0.3)((8,), np.zeros(8)),
    function(DISTANCES[3])(HUGE, np.eye(2, 3), smooth=False),
    function(DISTANCES[3], weight=CLASS_WEIGHTS, pos_weight=CLASS_WEIGHTS + 1)(
        (2, 3), RNG.random((2, 3))
    ),
    *(layer(name)(np.array([-4.0, -2, 0.5, 4, 7])) for name in PIECEWISE + GATED),
    *(layer(name)(HUGE, smooth=False) for name in GATED),
    *(layer(name)(CORNERS, smooth=False) for name in PIECEWISE),
    layer("Softplus", 2.0, 1.0)(np.array([-1, 0.3, 0.7])),
    layer("GLU", 0)((4, 2)),
    layer("PReLU")((2, 3)),
    layer("PReLU", 3)((2, 3, 2)),
    layer("PReLU", 3)(KINK[None], smooth=False),
    Case("dropout of all channels", lambda x: nn.dropout1d(x, 1), (2, 3), reference=np.zeros_like),
    layer("BatchNorm3d", 2, bias=False)((2, 2, 1, 2, 1)),
    function("batch_norm", **RUNNING)((2, 3)),
    in_both("batch_norm", lambda f, x, w: f.batch_norm(x, None, None, w, None, True), (4, 2), (2,)),
    layer("GroupNorm", 2, 4)((2, 4, 2)),
    layer("GroupNorm", 1, 3, affine=False)((2, 3)),
    layer("GroupNorm", 1, 2)((0, 2, 2)),
    layer("InstanceNorm1d", 2)((2, 3)),
    layer("InstanceNorm2d", 2, affine=True)((2, 2, 2, 2)),
    layer("InstanceNorm3d", 2, track_running_stats=True, training=False)((2, 2, 1, 1)),
    function("instance_norm", **RUNNING, use_input_stats=False)((1, 3, 2)),
    in_both("layer_norm", lambda f, x, b: f.layer_norm(x, [3], None, b), (2, 3), (3,)),
    in_both("rms_norm", lambda f, x, w: f.rms_norm(x, [3], w, 0.1), (2, 3), (3,)),
    function("embedding", max_norm=1.0, norm_type=1.0)(IDS, (5, 2), smooth=False),
    function("embedding", -1, scale_grad_by_freq=True)(IDS, (5, 2), smooth=False),
    function("embedding_bag", max_norm=0.9, mode="max", padding_idx=0)(IDS, (5, 2), smooth=False),
    in_both("logsumexp", lambda f, x: f.logsumexp(x, (0, 2), True), (2, 2, 2)),
    in_both("logsumexp", lambda f, x: f.logsumexp(x, -1), HUGE / 100, smooth=False),
    function("normalize")((2, 3, 2)),
    function("normalize", 3, (0, 1))((2, 2)),
    function("normalize", eps=0.5)(np.array([[0.0, 0], [0.1, 0.2], [3, 4]]), smooth=False),
    function("cosine_similarity", -1)((2, 1, 3), (2, 3)),
    Case(
        "one_hot",
        lambda x, labels: nn.mse_loss(x, nn.one_hot(labels, 3)),
        *((4, 3), LABELS),
        reference=lambda x, labels: np.mean((x - np.eye(3)[labels]) ** 2),
    ),
    function("nll_loss")((2, 3, 2), LABELS.reshape(2, 2)),
    function("nll_loss", reduction="none")((3,), np.array(1)),
    function("nll_loss", weight=CLASS_WEIGHTS, ignore_index=-100)((4, 3), IGNORED),
    function("kl_div", reduction="batchmean")((3, 2), CHANCES[0]),
    function("kl_div", reduction="none", log_target=True)((3,), (3,)),
    function("binary_cross_entropy", weight=CLASS_WEIGHTS[:2])(*CHANCES),
    *(function("smooth_l1_loss", beta=beta)((6,), np.zeros(6)) for beta in (0, 0.5)),
    *(function(name, weight=CLASS_WEIGHTS)((3,), (3,)) for name in DISTANCES[:3]),
]

# A bag's offsets are read on the host, besides the range checks at the end of the pass.
for case in CASES:
    case.downloads += case.name.startswith("EmbeddingBag")
    if case.name.startswith("Hardsigmoid"):  # PyTorch's slope is a float32's sixth in any dtype
        case.torch, case.reference = None, lambda x: np.clip(x / 6 + 0.5, 0, 1)
