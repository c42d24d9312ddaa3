"""Tasks during training, and a run's own held-out rows."""

from pathlib import Path

import pytest

import burnish
from burnish import InputError, Interrupted
from burnish.evaluation.api import read_evaluation
from burnish.runs import loop
from tests.helpers.fake_engines import StandInEngine
from tests.helpers.ranks import train_all
from tests.helpers.training import interrupt_at, lines, outcome

pytestmark = pytest.mark.slow

TASK = {"name": "task:addition", "limit": 6, "samples": 2, "max_new_tokens": 5}
TASKS = f"eval.tasks=[{TASK}]"
ECHO = """
class Echo:
    def reset(self, messages, row, seed):
        return None

    def step(self, reply):
        return "again", len(set(reply["content"])), False
"""


def responses(evaluation, name):
    return list(evaluation.tasks[name].responses())


@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
def test_tasks_in_training_agree_with_eval_and_change_no_weight(method, recipe, offline):
    recipe = recipe if method == "grpo" else offline(method)
    metrics = burnish.train(recipe, [TASKS, "eval.every=2", "optimizer.lr=0.02"]).metrics
    assert ["eval_addition_pass@2_low" in line for line in metrics] == [False, True, False, True]
    after = burnish.evaluate("run", TASK, against="base")
    assert (after.folder.name, after.step, after.against.step) == ("final", 4, 0)
    for own, step in ((after, 4), (after.against, 0)):
        during = read_evaluation(f"run/evaluations/training-step-{step}")
        assert responses(during, TASK["name"]) == responses(own, TASK["name"])
    assert responses(after, TASK["name"]) != responses(after.against, TASK["name"])
    before = after.against.tasks[TASK["name"]].metrics["accuracy"]
    assert metrics[0]["eval_before_addition_accuracy_high"] == before.high
    burnish.train(recipe, ["optimizer.lr=0.02", "output=plain"])
    assert outcome("run")[2] == outcome("plain")[2]


def test_a_run_interrupted_in_its_tasks_resumes_and_picks_its_best_by_them(
    offline, recipe, monkeypatch
):
    task = TASK | {"reward": "rewards.py:digits"}
    settings = [f"eval.tasks=[{task}]", "eval.every=1", "eval.best=addition_reward"]
    whole = burnish.train(offline(), [*settings, "output=whole"]).metrics
    assert whole[-1]["best_step"] == max(whole, key=lambda own: own["eval_addition_reward"])["step"]
    interrupt_at(monkeypatch, loop, "evaluate_tasks", 2)
    with pytest.raises(Interrupted):
        burnish.train(offline(), settings)
    with pytest.raises(InputError, match=r"eval\.tasks"):
        burnish.train(offline(), [*settings, f"eval.tasks=[{task | {'limit': 2}}]"])
    burnish.train(offline(), settings)
    assert outcome("run") == outcome("whole")


def test_in_fp32_a_bf16_run_is_scored_with_its_rounded_weights(offline):
    burnish.train(offline(), ["precision=bf16"])
    burnish.export("run", "rounded", dtype="bf16")
    task = TASK | {"limit": 64, "samples": 8, "temperature": 1.0}
    own, rounded = (burnish.evaluate(m, task, precision="fp32") for m in ("run", "rounded"))
    assert responses(own, TASK["name"]) == responses(rounded, TASK["name"])


def test_tasks_use_the_runs_server(recipe, model_folder):
    burnish.train(recipe, [TASKS, "train.steps=1", "output=local"])
    with StandInEngine("vllm", model_folder()) as server:
        burnish.train(
            recipe, [TASKS, "train.steps=1", "engine.name=vllm", f"engine.url={server.url}"]
        )
        assert server.routes.count("/v1/completions") >= 8 + 2 * 12
    served, local = (
        read_evaluation(f"{run}/evaluations/training-step-0") for run in ("run", "local")
    )
    assert responses(served, TASK["name"]) == responses(local, TASK["name"])


def test_two_processes_give_the_responses_of_one(offline, recipe):
    cases = {"sft": offline(), "grpo": recipe}
    for name, own in cases.items():
        burnish.train(own, [TASKS, "train.steps=1", f"output=one-{name}"])
    together = [TASKS, "train.steps=1", "parallel={processes: 2, shard: full}"]
    recipes = [burnish.load_recipe(r, [*together, f"output=two-{n}"]) for n, r in cases.items()]
    train_all(recipes, 2, forked=True)
    for name in cases:
        one, two = (
            read_evaluation(f"{n}-{name}/evaluations/training-step-1") for n in ("one", "two")
        )
        assert responses(one, TASK["name"]) == responses(two, TASK["name"])


def test_held_out_is_played_in_the_runs_environment(recipe):
    Path("echo.py").write_text(ECHO)
    settings = ["environment=echo.py:Echo", "reward=[]", "data.eval=test.jsonl", "train.steps=1"]
    metrics = burnish.train(recipe, [*settings, "eval.temperature=0"]).metrics
    for _ in range(2):  # The second time, the kept tokens are played again.
        result = burnish.evaluate("run", {"name": "held_out", "temperature": 0}).tasks["held_out"]
        assert result.metrics["reward"].value == pytest.approx(metrics[0]["eval_reward"])
        assert all(record["messages"] for record in result.responses())


def test_plan_checks_the_tasks(offline):
    assert burnish.plan(offline(), [TASKS]).recipe["eval"]["tasks"][0]["reward"] == ["math"]
    for settings, message in [
        (["eval.tasks={name: gsm8k, data: absent.jsonl}"], "task gsm8k: data: there is no file"),
        (["eval.tasks=[held_out]"], "held no rows out"),
        ([TASKS, "eval.limit=3"], "need held-out rows"),
        ([TASKS, "eval.best=eval_loss"], "need held-out rows"),
    ]:
        with pytest.raises(InputError, match=message):
            burnish.plan(offline(), settings)
    with pytest.raises(InputError, match="writes no text"):
        burnish.plan(offline("reward"), [TASKS])


def test_held_out_has_the_runs_rows_prompt_format_and_reward(recipe, model_folder):
    settings = ["data.eval_ratio=0.3", "data.system_prompt=count", "eval.temperature=0"]
    metrics = burnish.train(recipe, [*settings, "optimizer.lr=0.02"]).metrics
    greedy = {"name": "held_out", "temperature": 0}
    for model, logged in [
        ("run/checkpoints/step-4", metrics[-1]["eval_reward"]),
        (model_folder(), metrics[0]["eval_before_reward"]),
    ]:
        result = burnish.evaluate(model, greedy, run="run")
        assert result.tasks["held_out"].metrics["reward"].value == pytest.approx(logged)
        assert result.folder.parent == Path("run/evaluations").resolve()
    asked = {record["prompt"] for record in responses(result, "held_out")}
    assert len(asked) == 3 and not asked & {own["prompt"] for own in lines("run/samples.jsonl")}
    with pytest.raises(InputError, match="not from a run"):
        burnish.evaluate(model_folder(), "held_out")


@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_held_out_of_an_offline_run_is_scored_against_its_replies(method, offline):
    burnish.train(offline(method), ["data.eval_ratio=0.2", "train.steps=25", "optimizer.lr=0.01"])
    result = burnish.evaluate("run", {"name": "held_out", "max_new_tokens": 12}, against="base")
    records = responses(result, "held_out")
    assert len(records) == 4 and all(own["reference"].startswith("yes") for own in records)
    assert result.tasks["held_out"].headline == "rougeL"
    if method == "sft":
        assert result.differences()["held_out"]["rougeL"].value > 0.5


def test_another_run_is_not_left_with_a_score_on_rows_that_it_did_not_hold_out(offline):
    for output in ("run", "other"):
        burnish.train(offline(), ["data.eval_ratio=0.25", f"output={output}"])
    result = burnish.evaluate("run", {"name": "held_out", "max_new_tokens": 2}, against="other")
    assert result.against.folder == result.folder / "against"
