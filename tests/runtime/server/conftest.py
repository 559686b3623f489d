import pytest
import scripted
from serving import Server


@pytest.fixture(scope="session")
def server(tiny_plan):
    with Server(tiny_plan(), "--kv-cache-tokens", 1024, "--max-queue", 8) as running:
        yield running


@pytest.fixture(scope="session")
def agent_server(agent_plan):
    with Server(agent_plan, command=scripted.COMMAND) as running:
        yield running
