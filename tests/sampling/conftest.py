import os

import pytest

from tests.helpers.real_vllm import ON_CPU, ON_GPU


@pytest.fixture(scope="module")
def program():
    """The real vLLM."""
    if not (path := os.environ.get("BURNISH_TEST_VLLM")):
        pytest.fail("Run these tests with `make test-engines`.", pytrace=False)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ({} if ON_GPU else ON_CPU).items():
            patch.setenv(name, value)
        yield path
