"""The predicted traffic against the collectives that four real ranks call."""

import json
from collections import Counter
from functools import partial
from pathlib import Path
from statistics import fmean

import pytest
import torch

import burnish
from benchmarks.collectives import CollectiveCounter
from burnish.models.traffic import Passes, predict_traffic
from burnish.trainer.config import estimate_memory
from tests.helpers import tiny
from tests.helpers.ranks import train_all

pytestmark = pytest.mark.slow

RANKS, PER_NODE, TOKENS, ROUNDS = 4, 2, 32, 2
VOTES = 1000  # The ranks' votes on running out of memory take fewer bytes than this.
LORA, RECOMPUTED = {"lora": {"rank": 4}}, {"gradient_checkpointing": True}
CASES = {
    "none": ("qwen3", {"shard": "none"}, {}),
    "optimizer": ("qwen3", {"shard": "optimizer", "reduce_dtype": "bf16"}, {}),
    "gradients": ("qwen3", {"shard": "gradients"}, {}),
    "full": ("qwen3", {"shard": "full"}, RECOMPUTED),
    "hybrid": ("qwen3", {"shard": "hybrid", "group": 2}, {}),
    "adapter": ("qwen3", {"shard": "full"}, LORA),
    "ulysses": ("qwen3", {"shard": "none", "sequence": 4}, RECOMPUTED),
    "experts": ("qwen3_moe", {"shard": "full", "expert": 4}, RECOMPUTED),
    "sharded-experts": ("qwen3_moe", {"shard": "full", "expert": 2}, {}),
    "replicated-experts": ("qwen3_moe", {"shard": "none", "expert": 2}, {}),
    "experts-and-optimizer": ("qwen3_moe", {"shard": "optimizer", "expert": 2}, {}),
    "frozen-experts": ("qwen3_moe", {"shard": "full", "expert": 2}, LORA),
}


def _count(counter, cluster, start):
    if start:
        return counter.__enter__() and None
    counter.__exit__(None, None, None)
    return cluster.gather((counter.sent, counter.between_nodes))


def _new_counter(cluster):
    return CollectiveCounter(PER_NODE, ignored=(cluster._control,))


def count_each_case(folder, cluster):
    chance, results = torch.Generator().manual_seed(0), {}
    rows = torch.randint(64, (RANKS * ROUNDS, TOKENS), generator=chance).tolist()
    episodes = [burnish.Episode([first, *row]) for first, row in enumerate(rows)]
    for name, (kind, layout, options) in CASES.items():
        options = {"precision": "bf16", "micro_batch_tokens": TOKENS, **options}
        with burnish.Trainer(str(folder / kind), parallel=layout, **options) as trainer:
            # After a pass with no backward pass, as in loading, FSDP prefetches a layer in vain.
            trainer.forward_backward(episodes[:1])
            trainer.zero_grad()
            counter, config = cluster.create(_new_counter, cluster), trainer.config
            cluster.run(_count, counter, cluster, True)
            trainer.forward_backward(episodes)
            trainer.optim_step(1e-3)
            trainer.target_logprobs(episodes)
            sent, between = zip(*cluster.run(_count, counter, cluster, False), strict=True)
        settings = config.model, config.hardware, config.optimizer, config.parallel, PER_NODE
        estimate = estimate_memory(*settings)
        passes = Passes(TOKENS * ROUNDS, ROUNDS, 1, config.gradient_checkpointing, scorings=1)
        predicted = predict_traffic(estimate, passes)
        counted = {kind: size / RANKS for kind, size in sum(sent, Counter()).items()}
        results[name] = [
            counted | {"between_nodes": fmean(between)},
            predicted.by_collective | {"between_nodes": predicted.between_nodes},
        ]
    (folder / "traffic.json").write_text(json.dumps(results))


@pytest.fixture(scope="module")
def traffic(tmp_path_factory):
    folder = Path(tmp_path_factory.mktemp("traffic"))
    tiny.save_model(folder / "qwen3", "qwen3", vocab_size=64)
    tiny.save_model(folder / "qwen3_moe", "qwen3_moe", vocab_size=64, num_local_experts=8)
    train_all([], RANKS, [partial(count_each_case, folder)], forked=True)
    return json.loads((folder / "traffic.json").read_text())


@pytest.mark.parametrize("case", CASES)
def test_each_collective_sends_what_is_predicted(traffic, case):
    counted, predicted = traffic[case]
    # A router does not choose at random, and the buffer of whole gradients pads each vector.
    rough = {"all_to_all", "all_reduce"} & predicted.keys()
    for kind in counted | predicted:
        share = 0.1 if kind in rough or (rough and kind == "between_nodes") else 0
        expected = pytest.approx(counted.get(kind, 0), rel=share, abs=VOTES)
        assert predicted.get(kind, 0) == expected, kind
