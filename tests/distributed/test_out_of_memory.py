"""When one rank runs out of memory, all repeat the pass with smaller micro-batches."""

from contextlib import chdir
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.helpers import memory_failures, reference, tiny
from tests.helpers.ranks import train_all

pytestmark = pytest.mark.slow

ZERO, SAVING = {"strategy": "deepspeed"}, {"gradient_checkpointing": True}
MIXTURE = "mixture", {"router_loss": 0.1}
CASES = {
    "ddp": (2, {"shard": "none"}, "llama", {}),
    "fsdp": (2, {"shard": "full"}, "llama", SAVING),
    "ulysses": (2, {"shard": "full", "sequence": 2}, "llama", {}),
    "experts": (2, {"shard": "full", "expert": 2}, *MIXTURE),
    "zero1": (2, {**ZERO, "stage": 1}, "llama", {}),
    "zero2": (2, {**ZERO, "stage": 2}, "llama", {}),
    # In these, ranks hear of the failure through others, in groups that the failed rank is not in.
    "hybrid": (4, {"shard": "hybrid", "group": 2, "sequence": 2}, *MIXTURE),
    "replicated-experts": (4, {"shard": "none", "expert": 2}, *MIXTURE),
    "sharded-experts": (4, {"shard": "optimizer", "expert": 2}, *MIXTURE),
}


@pytest.fixture(scope="module", autouse=True)
def launched(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("memory")):
        tiny.save_model("llama")
        tiny.save_model("mixture", "gpt_oss", num_local_experts=4)
        for processes in (2, 4):
            runs = [
                partial(memory_failures.train, name, model, layout, options)
                for name, (size, layout, model, options) in CASES.items()
                if size == processes
            ]
            last = [partial(memory_failures.fail_for_good, "for-good")] * (processes == 2)
            train_all([], processes, runs + last, forked=True)
        yield


@pytest.mark.parametrize("name", CASES)
def test_the_gradient_is_that_of_one_process(name):
    size, _, model, options = CASES[name]
    if not Path(f"one-{model}").exists():
        memory_failures.train(f"one-{model}", model, {}, options)
    ours, theirs = torch.load(name), torch.load(f"one-{model}")
    assert ours["shrunk"] == [[False] * size] + [[True] * size] * 4
    assert ours["norms"] == pytest.approx(theirs["norms"], rel=1e-4)
    reference.assert_gradients_close(ours["change"], theirs["change"], 1e-4)


def test_what_cannot_shrink_raises_and_leaves_the_gradient_as_it_was():
    message, norm, expected = torch.load("for-good")
    assert (message, norm) == ("Rank 1 ran out of memory.", expected)
