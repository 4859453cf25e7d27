import pytest

from workers.data.streams import opening


@pytest.fixture
def small_blocks(monkeypatch):
    """Blocks of 50 rows, so that small files have many."""
    monkeypatch.setattr(opening, "_MOST_BLOCK_ROWS", 50)
