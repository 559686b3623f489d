import pytest
from serving import Server


@pytest.fixture(scope="session")
def server(tiny_plan):
    with Server(tiny_plan(), "--kv-cache-tokens", 1024, "--max-queue", 8) as running:
        yield running
