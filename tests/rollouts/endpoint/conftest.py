import pytest

from tests.helpers.endpoints import running_server


@pytest.fixture(scope="module")
def server():
    with running_server() as server:
        yield server
