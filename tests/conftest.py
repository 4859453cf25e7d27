import pytest

from workers.backends.ray import session


@pytest.fixture(scope="module")
def ray_session():
    """One private Ray for a module's runs, which would otherwise each start their own."""
    with session.ray_session(cpus=8):
        yield
