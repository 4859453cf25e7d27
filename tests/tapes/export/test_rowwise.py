"""Norms and functions along an axis, exported for one batch size and run on another."""

import numpy as np
import pytest

from tapes import nn
from tests.tapes.export.running import exported, run

MAPS = np.random.default_rng(0).standard_normal((5, 6, 9, 8), np.float32)
MODELS = {
    "norms": nn.Sequential(
        *(nn.GroupNorm(2, 6), nn.PReLU(6), nn.InstanceNorm2d(6, affine=True), nn.Dropout2d()),
        *(nn.Hardswish(), nn.GLU(1), nn.Mish(), nn.Unflatten(2, (3, 3)), nn.BatchNorm3d(3)),
    ).eval(),
    "vectors": lambda x: nn.cosine_similarity(nn.logsumexp(x, 2), nn.normalize(x)[:, :, 0]),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_batch_size_is_free(name, tmp_path):
    session = exported(MODELS[name], MAPS[:2], tmp_path)
    np.testing.assert_allclose(run(session, MAPS)["output"], MODELS[name](MAPS), atol=1e-5)
