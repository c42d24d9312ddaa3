"""Rewards that start on an episode as it ends give what they would give at the end."""

import asyncio
import threading
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

import burnish
from burnish.data import Prompt
from burnish.rewards import RewardContext, RewardInput, WeightedRewards
from burnish.rewards.code import sandbox
from tests.helpers.tool_episodes import caller_recipe, written_call

ROW = {"tests": "assert f() == 1"}
PROBLEM = Prompt("Go.", (), "1", ROW, "line 1")


def scored(reward, texts, early):
    context, samples = RewardContext(1, 2), [RewardInput(PROBLEM, (), text) for text in texts]
    with closing(WeightedRewards([reward])) as rewards:
        rewards.check([PROBLEM])
        if early:  # Episodes end in any order.
            samples = [replace(s, early=rewards.start(s, context)) for s in samples[::-1]][::-1]
            assert all(sample.early for sample in samples)
        return rewards.score(samples, context), context


@pytest.mark.parametrize("is_async", [False, True])
def test_scores_logs_retries_and_concurrency_are_those_of_scoring_at_the_end(is_async):
    def run(early):
        tries, running, peak = Counter(), set(), []

        def grade(solution_str):
            tries[solution_str] += 1
            if solution_str == "broken" or (solution_str == "flaky" and tries["flaky"] == 1):
                raise OSError("no luck")
            return {"score": len(solution_str), "size": len(solution_str) / 7, "text": solution_str}

        def plain(solution_str):
            running.add(solution_str)
            time.sleep(0.02)
            peak.append(len(running))
            running.remove(solution_str)
            return grade(solution_str)

        async def later(solution_str):
            return await asyncio.to_thread(plain, solution_str)

        reward = {"source": later if is_async else plain, "concurrency": 3, "retries": 1}
        results = scored(reward, ["a", "flaky", "bb", "broken", *map(str, range(9))], early)
        assert max(peak) <= 3
        return results, tries

    (results, _), tries = outcome = run(early=True)
    assert outcome == run(early=False)
    assert [result.reward for result in results[:4]] == [1, 5, 2, None]
    assert (tries["a"], tries["flaky"], tries["broken"]) == (1, 2, 2)


def test_a_scorer_that_hangs_is_given_up_on_as_soon_as_at_the_end():
    calls, release = [], threading.Event()

    def hang(solution_str):
        calls.append(solution_str)
        release.wait()

    reward = {"source": hang, "concurrency": 4, "timeout": 0.05, "retries": 0}
    results, _ = scored(reward, map(str, range(200)), early=True)
    release.set()
    assert {result.gap for result in results} == {"failed"} and len(calls) < 40


def test_rewards_that_take_the_batch_or_need_the_main_thread_wait():
    items = [lambda completions: [0], lambda solution_str: 0, "math", "exact"]
    items.append({"source": lambda completions: [0], "concurrency": 4})
    with closing(WeightedRewards(items)) as rewards:
        assert rewards.start(RewardInput(PROBLEM, (), "1"), RewardContext()) == {}


@pytest.mark.slow
def test_the_code_reward_starts_early():
    reward = {"source": "code", "allow_unsandboxed": bool(sandbox.unavailable_reason())}
    texts = [f"```python\ndef f(): return {n}\n```" for n in (1, 2)]
    results, _ = outcome = scored(reward, texts, early=True)
    assert [r.reward for r in results] == [1, 0] and outcome == scored(reward, texts, early=False)


@pytest.mark.slow
def test_an_episode_is_scored_while_others_still_wait_for_their_tools(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    was_scored = threading.Event()

    async def wait():
        return await asyncio.to_thread(was_scored.wait, 20)

    def grade(solution_str):
        was_scored.set()
        return len(solution_str)

    reward = {"source": grade, "concurrency": 2}
    recipe = caller_recipe([written_call("wait"), "Done."], {"tools": [wait]}, reward=[reward])
    burnish.train(recipe, ["train.steps=1", "method.group_size=8"])
    text = Path("run/samples.jsonl").read_text()
    assert '"content": "True"' in text and '"content": "False"' not in text
