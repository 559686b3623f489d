import pytest

from precast.runtime.cluster import fleet


@pytest.fixture(autouse=True)
def quick_ticks(monkeypatch):
    monkeypatch.setattr(fleet, "TICK_SECONDS", 0.02)
