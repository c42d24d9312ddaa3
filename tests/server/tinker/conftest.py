import pytest

from tests.helpers import vision
from tests.helpers.tinker_clients import service_for, tinker_server


@pytest.fixture(scope="module")
def server(tmp_path_factory, model_folder):
    models = {"tiny": model_folder(), "experts": model_folder("qwen3_moe")}
    models["seeing"] = vision.model_folder("qwen2_5_vl", tmp_path_factory)
    with tinker_server(tmp_path_factory.mktemp("tinker"), models["tiny"], models=models) as server:
        yield server


@pytest.fixture
def service(server):
    with service_for() as service:
        yield service
