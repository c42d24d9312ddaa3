"""Training a user's own program through the recording endpoint."""

import asyncio
import json
import runpy
import shutil
import sys
import time
import uuid
from collections import Counter
from pathlib import Path

import psutil
import pytest

import burnish
from burnish.algorithms.policy_gradient import PolicyGradient
from burnish.rollouts.agents import host
from burnish.rollouts.agents.program import Outcome, Program
from burnish.rollouts.agents.runner import AgentRunner
from burnish.sampling import LocalEngine
from burnish.utils.process_tree import is_alive
from tests.helpers import tiny
from tests.helpers.agents import AGENTS
from tests.helpers.engine_runs import assert_same_training, on
from tests.helpers.fake_engines import StandInEngine
from tests.helpers.parrot_model import save_parrot
from tests.helpers.training import command, interrupt_at, lines, outcome, start, write_rows

pytestmark = pytest.mark.slow

COMMAND = f"agent={{command: [{sys.executable}, -S, agent.py]}}"


@pytest.fixture
def agent(game):
    Path("agent.py").write_text(AGENTS)
    return [*game[:2], "agent=agent.py:solve", "train.steps=2", "data.shuffle=false"]


def rows_with(faults):
    """Write a row for each fault, and return the word that marks the processes they start."""
    mark = uuid.uuid4().hex
    rows = [
        {"prompt": f"row {n}", "answer": n, "fault": f, "mark": mark} for n, f in enumerate(faults)
    ]
    write_rows("train.jsonl", rows)
    return mark


def marked(mark):
    return [p for p in psutil.process_iter(["cmdline"]) if mark in (p.info["cmdline"] or ())]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_an_agent_is_learned_and_resumes_bit_for_bit(recipe, agent, monkeypatch):
    settings = [*agent, "train.steps=12", "train.batch_size=4", "method.group_size=8"]
    settings += ["optimizer.lr=3e-3", "data.eval=test.jsonl", "eval.samples=4"]
    settings += ["agent.concurrency=20"]
    first, *_, last = burnish.train(recipe, [*settings, "output=whole"]).metrics
    assert last["eval_reward"] > first["eval_before_reward"] + 0.3
    assert (last["turns"], last["agent_failures"]) == (2, 0) and last["sampler_gap"] < 1e-5
    interrupt_at(monkeypatch, PolicyGradient, "step", 6)
    with pytest.raises(burnish.Interrupted):
        burnish.train(recipe, settings)
    burnish.train(recipe, settings)
    assert outcome("run") == outcome("whole")
    (task,) = burnish.evaluate("run", "held_out").tasks.values()
    assert task.metrics["reward"].value > first["eval_before_reward"] + 0.3


def test_every_form_of_an_agent_trains_alike(recipe, agent):
    burnish.train(recipe, [*agent, "output=function"])
    burnish.train(recipe, [*agent, "agent=agent.py:solve_async", "output=async"])
    burnish.train(recipe, [*agent[:2], *agent[3:], COMMAND, "output=command"])
    content = json.loads(Path(recipe).read_text()) | {"agent": runpy.run_path("agent.py")["solve"]}
    burnish.train(content, [*agent[:2], *agent[3:], "output=python"])
    assert all(outcome(name) == outcome("function") for name in ("async", "command", "python"))
    with StandInEngine("vllm", "model") as server:
        burnish.train(recipe, [*agent, *on(server), "method.importance=none"])
    assert_same_training("run", "function")
    burnish.train(recipe, [*agent, "parallel.processes=2", "output=two"])
    assert_same_training("two", "function")


@pytest.mark.parametrize("method", ["grpo", "dapo", "gspo", "rloo", "reinforce", "ppo", "distill"])
def test_every_method_learns_from_an_episode_that_forks(recipe, agent, method):
    settings = [*agent, "agent=agent.py:forks", f"method.name={method}"]
    settings += ["method.teacher=model"] * (method == "distill")
    *_, line = burnish.train(recipe, settings).metrics
    assert line["turns"] == 4 and line["sampler_gap"] < 1e-5 and line["grad_norm"] > 0


def test_named_rewards_are_summed_and_an_answer_goes_to_the_recipes_rewards(recipe, agent):
    burnish.train(recipe, [*agent, "agent=agent.py:named", "output=named"])
    for sample in lines("named/samples.jsonl"):
        assert sample["rewards"]["is_odd"] == sample["group"]
        assert sample["reward"] == sum(sample["rewards"].values())
    Path("rewards.py").write_text(
        "def size(completions, **_): return [len(c[-1]['content']) for c in completions]"
    )
    burnish.train(recipe, [*agent, "agent=agent.py:answers", "reward=rewards.py:size"])
    for sample in lines("run/samples.jsonl"):
        assert sample["response"].endswith(".") and sample["reward"] == len(sample["response"])


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("0.5", Outcome({"agent": 0.5})),
        ("True", Outcome({"agent": 1.0})),
        ("{'a': 1, 'b': False}", Outcome({"a": 1.0, "b": 0.0})),
        ('"42"', Outcome(answer="42")),
        ("null", Outcome()),
        *((text, Outcome(answer=text)) for text in ("Paris", "1,000", "[2, 3]", "(1, 2)", "...")),
    ],
)
def test_a_commands_last_line_is_a_reward_or_else_an_answer(line, expected):
    assert asyncio.run(Program(["echo", line]).run({}, "", "")) == expected


def test_distillation_needs_no_reward_from_an_agent(recipe, agent):
    settings = ["agent=agent.py:answers", "method.name=distill", "model.name=student"]
    shutil.copytree("model", "student")
    teacher = tiny.plain("model")
    teacher.lm_head.bias.data[tiny.EOS] += 1
    teacher.save_pretrained("model")
    for line in burnish.train(recipe, [*agent, *settings, "method.teacher=model"]).metrics:
        assert line["agent_failures"] == line["unscored"] == 0 and line["grad_norm"] > 0


def test_a_held_out_episode_of_forced_tokens_alone_is_not_shown_to_the_teacher(recipe, agent):
    model = save_parrot("parrot", "no")
    settings = ["agent=agent.py:dictates", "method.name=distill", "data.eval=test.jsonl"]
    settings += [f"model.name={model}", f"method.teacher={model}", "train.steps=1"]
    (line,) = burnish.train(recipe, [*agent, *settings]).metrics
    assert line["eval_response_length"] == 0 < line["response_length"]


def test_an_answer_that_is_taken_for_a_reward_is_warned_of_once(recipe, agent, caplog):
    settings = [*agent, "agent=agent.py:counts", "reward=exact"]
    burnish.train(recipe, [*settings, f"model.name={save_parrot('parrot', '42')}"])
    assert caplog.text.count("a number counts as a reward") == 1


def test_an_agent_that_runs_into_a_limit_does_no_better_than_the_rest(recipe, agent):
    settings = ["agent=agent.py:loops", "agent.max_calls=3", "method.name=reinforce"]
    (line,) = burnish.train(recipe, [*agent, *settings, "train.steps=1"]).metrics
    samples = lines("run/samples.jsonl")
    assert line["out_of_turns_share"] == 0.5 and line["agent_failures"] == 0
    assert {sample["reward"] for sample in samples} == {-2}


def test_a_crash_of_the_interpreter_costs_only_its_episode(recipe, agent):
    rows_with([None, "exits", None, None])
    settings = ["agent=agent.py:unruly", "train.batch_size=4", "method.group_size=2"]
    for line in burnish.train(recipe, [*agent, *settings]).metrics:
        assert line["agent_failures"] == line["unscored"] == 2
    failures = [sample.get("failure") for sample in lines("run/samples.jsonl")[:8]]
    assert failures[2:4] == ["ended its process. It ended with status 3."] * 2


def test_a_blocked_event_loop_costs_only_its_episode(recipe, agent, monkeypatch):
    monkeypatch.setattr(host, "_SECONDS_TO_CANCEL", 1)
    settings = ["agent=agent.py:blocks", "agent.timeout=2", "method.group_size=1", "train.steps=1"]
    settings += ["method.name=reinforce", "train.batch_size=3"]
    (line,) = burnish.train(recipe, [*agent, *settings]).metrics
    assert line["agent_failures"] == 1
    assert "blocked the event loop" in lines("run/samples.jsonl")[0]["failure"]


def test_episodes_that_share_a_lock_are_not_kept_in_lockstep(recipe, agent, monkeypatch, caplog):
    monkeypatch.setattr(AgentRunner, "patience", 0.3)
    monkeypatch.setattr(LocalEngine, "invariance", None)
    metrics = burnish.train(recipe, [*agent, "agent=agent.py:locks"]).metrics
    assert [line["agent_failures"] for line in metrics] == [0, 0]
    assert caplog.text.count("may not repeat bit for bit") == 1


def test_what_a_command_starts_ends_with_its_episode(recipe, agent):
    mark, left = rows_with([None, "hangs", None, "raises", None]), []
    settings = [*agent[:2], *agent[3:], COMMAND, "agent.timeout=5", "train.batch_size=5"]
    settings += ["method.group_size=2", "train.steps=1"]

    class Look:
        def on_step(self, event):
            left.extend(filter(is_alive, marked(mark)))

    (line,) = burnish.train(recipe, settings, callbacks=[Look()]).metrics
    failures = [sample.get("failure") for sample in lines("run/samples.jsonl")]
    assert line["agent_failures"] == 4 and not left
    assert "agent.timeout" in failures[2] and "status 1: KeyError: 'oops'" in failures[6]


def test_of_256_episodes_the_unruly_tenth_is_left_out_and_a_killed_run_resumes(recipe, agent):
    faults = ["raises", "hangs", "malformed", "never calls", "nan", "hangs", "raises"]
    mark = rows_with([*faults, *[None] * 57])
    settings = [*agent, "agent=agent.py:unruly", "agent.concurrency=256", "agent.timeout=6"]
    settings += ["train.batch_size=64", "train.save_every=1"]
    process = start("train", recipe, *settings)
    try:
        wait_for(lambda: Path("run/checkpoints/step-1").exists() and len(marked(mark)) == 8)
        family = psutil.Process(process.pid).children(recursive=True)
    finally:
        process.kill()
        process.communicate()
    wait_for(lambda: not any(map(is_alive, family)), 20)
    assert len(family) > 8 and command("train", recipe, *settings).returncode == 0
    assert not any(map(is_alive, marked(mark)))
    for line in lines("run/metrics.jsonl"):
        assert line["agent_failures"] == line["unscored"] == 28 and line["grad_norm"] > 0
    reasons = Counter(
        s["failure"].split()[0] for s in lines("run/samples.jsonl") if s.get("failure")
    )
    assert reasons == {"raised": 24, "neither": 16, "ended": 8, "gave": 8}


def test_requests_do_not_go_through_a_proxy(recipe, agent, monkeypatch):
    with StandInEngine("vllm", "model") as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        assert burnish.train(recipe, agent).metrics[0]["agent_failures"] == 0


def test_plan_plays_an_episode_with_the_model(recipe, agent):
    report = burnish.plan(recipe, agent)
    ((sequence,),) = report.samples
    assert [piece["trained"] for piece in sequence["pieces"]] == [False, True, False, True]
    assert report.episode[0].startswith("Row 1 took 2 turns") and len(report.episode) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["agent=agent.py:deaf"], r"must take \(row, base_url, api_key\)"),
        (["agent=agent.py:solv"], "Did you mean 'solve'"),
        (["agent=agent.py:answers"], "in place of a reward, and the recipe has no reward"),
        (["agent.run=null", "agent.command=node agent.js"], "no program 'node agent.js'"),
        (["agent.command=[sh]"], "give either run"),
        (["environment=calculator"], "takes no environment"),
        (["data.prompt=Hello"], "writes its own prompts"),
    ],
)
def test_a_wrong_agent_is_explained(recipe, agent, settings, message):
    with pytest.raises(burnish.InputError, match=message):
        burnish.train(recipe, [*agent, *settings])
