"""The bundled large recipes as rank 0 of their jobs, on meta tensors, against their plans."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest

import burnish
from benchmarks.cluster_plans import RECIPES, stand_ins
from benchmarks.collectives import CollectiveCounter
from burnish.batch import PrefixTree
from burnish.losses.policy import named_policy_loss
from burnish.models.spec import meta_model
from burnish.models.traffic import predict_traffic
from burnish.runs.plan.memory import MemoryPlanner
from burnish.runs.plan.plan import open_plan
from burnish.runs.plan.search import choose_layout
from burnish.runs.plan.target import Target
from burnish.runs.plan.traffic import step_passes
from burnish.runs.run import _trainer_config
from burnish.trainer.optimizer import to_local
from burnish.trainer.worker import LossCall
from tests.helpers import tiny
from tests.helpers.forks import Forked
from tests.helpers.meta_rank import meta_worker

pytestmark = pytest.mark.slow

LARGE = ["dapo-8b-8gpu", "dapo-30b-a3b-8gpu", "dapo-32b-32gpu"]
ALL_32_TRAIN = "dapo-32b-32gpu parallel.processes=32 engine.url=[] engine.lag=0"


def choose(words, folder):
    name, *settings = words.split()
    shape, target = RECIPES[name]
    target = Target.parse(target)
    recipe = target.load(name, stand_ins(folder, shape, tiny.tokenizer(), "a" * 130) + settings)
    with open_plan(recipe, {}, only_planning=True, target=target) as plan:
        choice = choose_layout(MemoryPlanner.of(plan))
        return choice, choice.duration.parts, _trainer_config(plan, choice.recipe, None)


def minibatch(steps):
    """Return one update's episodes, whose responses all reach their limit."""
    prompt, response = round(steps.mean_rows["train"].inputs), steps.response
    weights = np.repeat([0.0, 1.0], [prompt, response])
    old = -weights
    return [
        burnish.Episode([row] * prompt + [n] * response, weights, advantages=1, logprobs=old)
        for row in range(math.ceil(steps.rows / steps.updates))
        for n in range(steps.group)
    ]


def tokens_in(micro_batch):
    return len(PrefixTree.of([episode.tokens[:-1] for episode in micro_batch]))


def planned_shapes(estimate, model):
    """The plan's groups are any split experts, then any other sharded weights, then the rest."""
    split, groups = estimate.sharding.expert_degree, estimate.groups
    parts = [1 if group.gathering == "never" else group.shards.size for group in groups]
    shapes = {}
    for name, weight in model.named_parameters():
        count = split * parts[0] if weight.ndim == 3 else parts[split > 1]
        shapes[name] = len(weight) / count, *weight.shape[1:]
    return shapes


def run_rank_0(words, folder):
    """Take a step of one update, with the first of its rounds of micro-batches."""
    choice, seconds, config = choose(words, folder)
    estimate, passes = choice.planner.policy, step_passes(choice.planner, choice.memory.sizes)
    with meta_worker(config) as worker, CollectiveCounter(config.per_node) as counter:
        rounds = worker._rounds(minibatch(choice.planner.steps))
        episodes = [episode for micro_batch in rounds[0] for episode in micro_batch]
        worker.forward(episodes)
        worker.forward_backward(LossCall(episodes, named_policy_loss("ppo", {})))
        weights = [*worker.policy.parameters()]
        held = {
            "weights and gradients": sum(to_local(t).nbytes for w in weights for t in (w, w.grad)),
            "optimizer": sum(moment.nbytes for moment in worker.optimizer.moments.values()),
            "masters": sum(master.nbytes for master in worker.optimizer.masters.values()),
        }
        worker.optim_step(1e-6)
        whole = sum(tensor.numel() for _, tensor in worker.stream_weights())
        shapes = {name: to_local(p).shape for name, p in worker.policy.hf_model.named_parameters()}
    one = replace(passes, tokens=tokens_in(rounds[0][0]), micro_batches=1, updates=1, scorings=1)
    traffic, parts = predict_traffic(estimate, one), choice.memory.parts
    sharded = sum(g.trained // g.shards.size for g in estimate.groups if g.gathering != "never")
    resting = parts["weights"] + parts["gradients"] - estimate.passing_bytes + 4 * sharded
    result = {
        "layout": [config.parallel.shard, config.parallel.expert, config.micro_batch_tokens],
        "seconds": seconds,
        "shapes": [shapes, planned_shapes(estimate, meta_model(config.model))],
        "state": [
            [held["weights and gradients"], held["optimizer"] + held["masters"], whole],
            [resting, parts["optimizer"], estimate.shape.parameters],
        ],
        "work": [
            [passes.updates * len(rounds), passes.updates * sum(tokens_in(r[0]) for r in rounds)],
            [passes.micro_batches, passes.tokens],
        ],
        "traffic": [
            {kind: counter.sent[kind] for kind in traffic.by_collective}
            | {"total": counter.sent.total(), "between_nodes": counter.between_nodes},
            traffic.by_collective
            | {"total": traffic.total, "between_nodes": traffic.between_nodes},
        ],
    }
    (folder / "result.json").write_text(json.dumps(result))


@pytest.fixture(scope="module", params=[*LARGE, ALL_32_TRAIN])
def rank_0(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rank-0")
    process = Forked(run_rank_0, request.param, folder)
    _, errors = process.communicate()
    assert process.returncode == 0, errors
    return json.loads((folder / "result.json").read_text())


@pytest.mark.parametrize("what", ["shapes", "state"])
def test_the_shards_are_as_planned(rank_0, what):
    held, planned = rank_0[what]
    assert held == planned


def test_a_step_has_the_planned_micro_batches(rank_0):
    found, planned = rank_0["work"]
    assert found == pytest.approx(planned, rel=0.01)


def test_each_collective_sends_what_is_planned(rank_0):
    counted, planned = rank_0["traffic"]
    assert counted == pytest.approx(planned, rel=0.01)


def test_communication_takes_under_a_quarter_of_the_compute(rank_0):
    assert 0 < rank_0["seconds"]["communication"] < rank_0["seconds"]["compute"] / 4
