"""When episodes take their turns, and which of them a step learns from."""

import asyncio
import itertools
import json
import random
import threading
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

import burnish
from burnish.algorithms.policy_gradient import PolicyGradient
from burnish.rollouts import asynchronous
from burnish.rollouts.lockstep import Lockstep
from burnish.rollouts.scheduler import gather
from burnish.rollouts.trajectory import flatten_groups
from burnish.sampling import Job, LocalEngine, Request, SamplingParams
from tests.helpers import reference
from tests.helpers.engine_runs import on
from tests.helpers.fake_engines import StandInEngine
from tests.helpers.instruction_sets import TARGETS
from tests.helpers.training import interrupt_at, lines, outcome

pytestmark = pytest.mark.slow
FREE = [] if TARGETS else ["engine.lockstep=false"]  # With the kernels, that is the default.


def train_in(recipe, game, before_step, *settings, turns=3):
    """Train in an environment that calls `before_step(row's number, turn)` on its own thread."""

    class Waiting:
        def reset(self, messages, row, seed):
            self.row, self.turn = row["answer"], 0

        def step(self, reply):
            self.turn += 1
            before_step(self.row, self.turn)
            return "more", sum(map(str.isdigit, reply["content"])), self.turn == turns

    content = json.loads(Path(recipe).read_text()) | {"environment": {"name": Waiting}}
    common = ["environment.concurrency=64", "environment.timeout=20", "data.shuffle=false"]
    return burnish.train(content, [*game[:2], *common, "sampling.max_new_tokens=40", *settings])


@pytest.fixture
def rollouts(monkeypatch):
    """Each rollout that is learned from."""
    seen, learn = [], PolicyGradient.learn
    monkeypatch.setattr(PolicyGradient, "learn", lambda s, r: seen.append(r) or learn(s, r))
    return seen


def rows_of(rollout):
    return [group[0].problem.row["answer"] for group in rollout.groups]


@pytest.mark.parametrize("is_invariant", [True, False])
def test_by_default_the_timing_of_tools_changes_no_bit(recipe, game, monkeypatch, is_invariant):
    def dawdle(row, turn):
        time.sleep(random.SystemRandom().random() / 30)

    if not is_invariant:
        monkeypatch.setattr(LocalEngine, "invariance", None)
    for output in ("run", "again"):
        train_in(recipe, game, dawdle, "method.updates=2", "train.steps=2", f"output={output}")
    assert outcome("run") == outcome("again")


def test_instances_go_to_the_same_episodes_whichever_ended_first(recipe, game):
    class Numbered:
        def __init__(self):
            self.number = next(numbers)

        def reset(self, **row):
            pass

        async def get_reward(self):
            await asyncio.sleep(random.SystemRandom().random() / 20)
            return self.number

    content = json.loads(Path(recipe).read_text()) | {"environment": {"name": Numbered}}
    for output in ("run", "again"):
        numbers = itertools.count()
        burnish.train(content, [*game[:2], "train.steps=2", f"output={output}"])
    assert outcome("run") == outcome("again")


@pytest.mark.parametrize("late", [0, 1])
def test_all_choices_of_a_call_are_in_one_round_whichever_episode_asks_last(late):
    rounds = []

    def submit(jobs):
        rounds.append([job.requests[0].seeds[0] for job in jobs])
        for job in jobs:
            job.finish([])

    lockstep = Lockstep(SimpleNamespace(in_lockstep=True, submit=submit), 2, 2, None, print)

    async def play(episode):
        await asyncio.sleep(0.01 * (episode == late))
        jobs = [Job([Request((1,), (2 * episode + n,))], SamplingParams(1)) for n in range(2)]
        await gather(lockstep.sample(episode, job) for job in jobs)
        lockstep.leave()

    asyncio.run(gather(map(play, range(2))))
    assert rounds == [[0, 1, 2, 3]]


@pytest.mark.parametrize("engine", ["local", "vllm", "two processes"])
def test_an_episode_goes_on_while_another_waits_for_its_tool(recipe, game, engine):
    ended = threading.Event()

    def hold(row, turn):
        if (row, turn) == (1, 3):
            ended.set()
        assert row != 0 or ended.wait(15)

    if engine == "vllm":
        with StandInEngine("vllm", "model") as server:
            result = train_in(recipe, game, hold, "train.steps=1", *on(server))
    elif engine == "local":
        result = train_in(recipe, game, hold, "train.steps=1", *FREE)
    else:
        Path("held.py").write_text(HELD)
        settings = ["environment.name=held.py:Held", "environment.concurrency=8", "train.steps=1"]
        settings += ["parallel.processes=2", *FREE, "data.shuffle=false"]
        result = burnish.train(recipe, [*game, *settings, "sampling.max_new_tokens=40"])
    (line,) = result.metrics
    assert line["environment_failures"] == 0 and line["turns"] > 2 and line["sampler_gap"] < 1e-4


HELD = """
import threading
ended = threading.Event()

class Held:
    def reset(self, messages, row, seed):
        self.row, self.turn = row["answer"], 0

    def step(self, reply):
        self.turn += 1
        if (self.row, self.turn) == (1, 3):
            ended.set()
        assert self.row != 0 or ended.wait(30)
        return "more", len(reply["content"]), self.turn == 3
"""


@pytest.mark.parametrize("ahead", ["engine.lag=1", "engine.max_staleness=1"])
def test_whole_episodes_are_played_on_a_server_during_the_update(recipe, game, monkeypatch, ahead):
    learning, played, update = threading.Event(), threading.Event(), PolicyGradient.update_policy

    def hold(row, turn):
        assert row < 2 or learning.wait(15)
        if row >= 2 and turn == 3:
            played.set()

    def updating(*arguments):
        learning.set()
        assert played.wait(15)
        return update(*arguments)

    monkeypatch.setattr(PolicyGradient, "update_policy", updating)
    with StandInEngine("vllm", "model") as server:
        metrics = train_in(recipe, game, hold, ahead, "train.steps=2", *on(server)).metrics
    assert [line["stale_updates"] for line in metrics] == [0, 1]
    assert not any(line["environment_failures"] for line in metrics)


def test_a_slow_group_is_passed_over_until_its_last_step_and_never_dropped(recipe, game, rollouts):
    started = Counter()

    def hold(row, turn):
        started[row] = started[row] or len(rollouts) + 1
        while row == 0 and len(rollouts) < 2:
            time.sleep(0.01)
        time.sleep(0.5 * (row == 0))  # The later groups have long finished.

    metrics = train_in(recipe, game, hold, "engine.max_staleness=2", "train.steps=5").metrics
    taken = [rows_of(rollout) for rollout in rollouts]
    assert 0 in taken[2] and sorted(row for rows in taken for row in rows) == [*range(10)]
    assert started[6] >= 2 and started[8] >= 3
    assert max(line["stale_updates"] for line in metrics) == 2
    slow = rollouts[2].groups[taken[2].index(0)]
    versions = [[turn.weight_version for turn in trajectory.turns] for trajectory in slow]
    assert [0, 2, 2] in versions


@pytest.mark.parametrize("engine", ["local", "vllm"])
def test_each_token_has_the_logprob_of_its_own_weight_version(
    recipe, rollouts, monkeypatch, engine
):
    """Replies are long and vary in length, so that some are under way at an update."""

    models, update = {}, PolicyGradient.update_policy
    folder = burnish.load_recipe(recipe).model.name

    def updating(algorithm, batch):
        trainer = algorithm.trainer
        models[trainer.weight_version] = reference.plain_model(folder, trainer.worker.policy)
        return update(algorithm, batch)

    monkeypatch.setattr(PolicyGradient, "update_policy", updating)
    monkeypatch.setattr(asynchronous, "_TOKENS_PER_REQUEST", 4)
    settings = ["engine.max_staleness=2", "sampling.max_new_tokens=40", "optimizer.lr=1e-2"]
    settings += ["method.group_size=2", "train.batch_size=1", "train.steps=6"]
    with StandInEngine("vllm", folder) as server:
        burnish.train(recipe, [*settings, *(on(server) if engine == "vllm" else [])])
    trajectories = [t for rollout in rollouts for t in flatten_groups(rollout.groups)]
    assert any(t.turns[0].later_versions for t in trajectories)
    for trajectory in trajectories:
        (turn,), prompt = trajectory.turns, trajectory.problem.tokens
        by = {
            v: reference.logprobs(models[v], [(prompt, turn.tokens)])[0]
            for v in {*turn.weight_versions}
        }
        expected = [by[version][i].item() for i, version in enumerate(turn.weight_versions)]
        assert turn.logprobs == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_an_asynchronous_run_resumes_without_losing_or_repeating_a_row(
    recipe, game, rollouts, monkeypatch, method
):
    settings = [*game, "engine.max_staleness=2", "train.steps=5", f"method.name={method}"]
    settings += ["data.eval=test.jsonl", "eval.every=2", "environment.max_tokens=40"]
    interrupt_at(monkeypatch, PolicyGradient, "step", 3)
    with pytest.raises(burnish.Interrupted):
        burnish.train(recipe, settings)
    done = len(lines("run/metrics.jsonl"))
    del rollouts[done:]
    burnish.train(recipe, settings)
    assert done < 5 and sorted(row for r in rollouts for row in rows_of(r)) == [*range(10)]


def test_dynamic_sampling_takes_more_groups_from_those_under_way(recipe):
    Path("coarse.py").write_text(
        "def long(completions, **_): return ['1' in c for c in completions]"
    )
    settings = ["engine.max_staleness=1", "method.dynamic_sampling=true", "reward=coarse.py:long"]
    metrics = burnish.train(recipe, settings).metrics
    assert sum(line["dropped_groups"] for line in metrics) > 0
    assert all(line["tied_groups"] == 0 and line["stale_updates"] <= 1 for line in metrics)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["engine.max_staleness=1", "engine.lag=1"], "lag fixes a schedule"),
        (["engine.max_staleness=1", "engine.lockstep=true"], "lockstep fixes a schedule"),
        (["engine.lockstep=false"], "only an environment or an agent has turns"),
    ],
)
def test_schedules_that_conflict_are_refused(recipe, settings, message):
    with pytest.raises(burnish.InputError, match=message):
        burnish.load_recipe(recipe, settings)
