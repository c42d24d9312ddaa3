import json
import os
from functools import cache
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

import pytest
import torch
from hypothesis import settings

from tests import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SHARED = Path(__file__).parents[2] / "shared"
REWARDS = '''
def digits(completions, **_):
    """The share of a response that is digits."""
    return [sum(c.isdigit() for c in text) / max(len(text), 1) for text in completions]
'''


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.fail("The GPU tests need a CUDA device, and torch finds none.", pytrace=False)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """The folder of a tiny model of the given kind. Tests must not change it."""

    @cache
    def build(kind="llama"):
        return tiny.save_model(tmp_path_factory.mktemp(kind), kind)

    return build


@pytest.fixture(scope="session")
def shared():
    """A file of the reference material that may lie beside the checkout."""

    def find(name):
        if not (SHARED / name).exists():
            pytest.skip(f"{name} is not here")
        return SHARED / name

    return find


@pytest.fixture
def recipe(tmp_path, model_folder, monkeypatch):
    """A small recipe file, in a working folder that also holds its data and reward."""
    monkeypatch.chdir(tmp_path)
    rows = [{"prompt": f"row {n}", "answer": n} for n in range(10)]
    Path("train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("test.jsonl").write_text("".join(f'{{"prompt": "new {n}"}}\n' for n in range(6)))
    Path("rewards.py").write_text(REWARDS)
    content = {
        "model": {"name": model_folder()},
        "method": {"name": "grpo", "group_size": 4},
        "data": {"train": "train.jsonl"},
        "reward": ["rewards.py:digits"],
        "sampling": {"max_new_tokens": 6},
        "train": {"steps": 4, "batch_size": 2},
        "optimizer": {"lr": 1e-3},
        "device": "cpu",
        "precision": "fp32",
        "output": "run",
    }
    Path("recipe.json").write_text(json.dumps(content))
    return "recipe.json"
