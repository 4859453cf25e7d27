import os

import pytest

from workers.backends.ray import session

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads it when it is imported


@pytest.fixture(scope="module")
def ray_session():
    """One private Ray for a module's runs, which would otherwise each start their own."""
    with session.ray_session(cpus=8):
        yield
