"""`burnish grade RUN` and `burnish.replay`, and the records that they read."""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import burnish
from burnish.cli.app import app
from tests.helpers.paths import FIXTURES_DIR
from tests.helpers.scripted_models import scripted_model
from tests.helpers.scripted_runs import (
    ASKED,
    CALL,
    REASONED,
    TOOLS,
    caller,
    rl,
    written_call,
)
from tests.helpers.training import lines, write_rows

pytestmark = pytest.mark.slow

REWARDS = """
def worth(completions, points, trainer_state, **_):
    return [p + len(text) / 10 + trainer_state.global_step for text, p in zip(completions, points)]

def doubled(completions, points, **_):
    return [2.0 * p for p in points]

def picky(completions, **_):
    if any(len(text) % 2 for text in completions):
        raise ValueError("an odd length")
    return [1.0] * len(completions)
"""
SHOP = f"""
import json

class Shop:
    tools = {TOOLS!r}

    def reset(self, messages, row, seed):
        return [{{"role": "system", "content": "You keep a shop."}}, *messages]

    def step(self, reply):
        return ["Error: none left"], 0.25, False

def seen(completions, prompts, shelf, **_):
    with open("seen.jsonl", "a") as file:
        file.write(json.dumps([completions, prompts, shelf]) + "\\n")
    return [float(len(turns)) for turns in completions]

def live(completions, environments, **_):
    return [len(shop.tools) / 8 for shop in environments]
"""


def grade(*arguments):
    result = CliRunner().invoke(app, ["grade", *arguments])
    return result, [json.loads(line) for line in result.stdout.splitlines()]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, model_folder):
    """Rows that share a prompt differ in their points, so only the right row gives the score."""
    folder = tmp_path_factory.mktemp("replay")
    rows = [{"prompt": f"row {n // 2}", "answer": n, "points": n} for n in range(6)]
    write_rows(folder / "train.jsonl", rows)
    (folder / "rewards.py").write_text(REWARDS)
    recipe = {
        "model": {"name": model_folder()},
        "method": {"name": "grpo", "group_size": 4},
        "data": {"train": "train.jsonl"},
        "reward": [{"source": "rewards.py:worth", "weight": 2}, "math"],
        "sampling": {"max_new_tokens": 6},
        "train": {"steps": 3, "batch_size": 2},
        "precision": "fp32",
        "output": "run",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        burnish.train(recipe)
    return folder


@pytest.fixture
def samples(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "copy"))
    return lines("run/samples.jsonl")


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_unchanged_rewards_give_the_recorded_scores_wherever_the_rows_are(samples):
    write_rows("moved.jsonl", [{"prompt": "new", "answer": 1}, *reversed(lines("train.jsonl"))])
    Path("train.jsonl").unlink()
    assert "give them as --data" in grade("run")[0].stderr
    result, differing = grade("run", "--data", "moved.jsonl")
    assert (result.exit_code, differing) == (0, [])
    assert "0 of 24 replayed samples differ" in result.stderr
    found = list(burnish.replay("run", data=lines("moved.jsonl")))
    assert [r["reward"] for r in found] == pytest.approx([s["reward"] for s in samples])
    assert [r["answer"] for r in found] == [s["answer"] for s in samples]


def test_a_changed_reward_shows_the_samples_that_it_changes(samples):
    Path("rewards.py").write_text(REWARDS.replace("p + len", "p - 9 * (p == 3) * len(text) + len"))
    result, differing = grade("run")
    changed = {n: s for n, s in enumerate(samples, 1) if s["answer"] == "3" and s["response"]}
    assert {r["line"]: r["reward"] for r in differing} == pytest.approx(
        {line: s["reward"] - 18 * len(s["response"]) for line, s in changed.items()}
    )
    assert {r["place"] for r in differing} == {"train.jsonl, line 4"}
    assert [r["recorded_rewards"] for r in differing] == [s["rewards"] for s in changed.values()]
    assert f"{len(changed)} of 24 replayed samples differ" in result.stderr
    ranked = len({len(sample["response"]) for sample in samples if sample["answer"] == "3"}) > 1
    assert f"{len(changed)} lower" in result.stderr and f"{ranked:d} of 6 groups" in result.stderr


def test_another_reward_is_compared_with_its_namesake_or_the_total(samples):
    _, with_total = grade("run", "--grader", "rewards.py:doubled", "--steps", "2-3")
    assert [(r["recorded"], r["reward"]) for r in with_total] == [
        (s["reward"], 2 * int(s["answer"])) for s in samples[8:]
    ]
    with_part = burnish.replay("run", {"source": "rewards.py:doubled", "name": "worth"})
    assert [r["recorded"] for r in with_part] == [s["rewards"]["worth"] for s in samples]


def test_what_gets_no_score_is_counted(samples):
    rows = lines("train.jsonl")
    write_rows("train.jsonl", [rows[0] | {"points": 9}, *rows[1:4], rows[4] | {"points": 9}])
    result, differing = grade("run", "--grader", "rewards.py:picky", "retries=0")
    odd = [n for n, s in enumerate(samples, 1) if s["answer"] != "0" and len(s["response"]) % 2]
    assert odd and [r["line"] for r in differing if r["reward"] is None] == odd
    assert f"{len(odd)} unscorable, since rewards.py:picky raised ValueError" in result.stderr
    assert "4 not replayed, since several rows have its prompt" in result.stderr
    assert "2 rows were found only by the prompt" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["."], "is not a run"),
        (["run", "--steps", "9"], "no samples from those steps"),
        (["run", "--steps", "last"], "a range like 10-20"),
        (["run", "time_limit=5"], "with --grader"),
        (["run", "--answer-column", "a"], "applies only to a file"),
        (["run/samples.jsonl", "--steps", "1"], "applies only to a run"),
        ([str(FIXTURES_DIR / "format-1/dpo-run")], "has no samples"),
    ],
)
def test_bad_input_is_explained(samples, arguments, message):
    result, _ = grade(*arguments)
    assert result.exit_code == 2 and message in result.stderr


def test_a_run_of_the_first_release(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES_DIR / "format-1", tmp_path / "old"))
    recorded = [sample["reward"] for sample in lines("run/samples.jsonl")]
    assert 1 in recorded and [result["reward"] for result in burnish.replay("run")] == recorded


@pytest.mark.usefixtures("elsewhere")
@pytest.mark.parametrize("name", ["gptoss", "qwen3_5_think"])
def test_reasoning_is_kept_apart_from_the_answer_again(name):
    model = scripted_model("model", name, [(ASKED, REASONED[name].format("Lead?", "Mercury"))])
    rl(model, [{"prompt": ASKED, "answer": "Mercury"}], reward=["exact", "format"])
    assert [r["rewards"] for r in burnish.replay("run")] == [{"exact": 1, "format": 1}] * 2


@pytest.mark.usefixtures("elsewhere")
def test_calls_whose_markers_are_special_tokens_are_found_again():
    row = {"prompt": ASKED, "tools": TOOLS, "tool_calls": [CALL]}
    rl(caller("mistral_medium_3_5"), [row], reward=["tool_call"])
    assert [(r["recorded"], r["reward"]) for r in burnish.replay("run")] == [(1, 1)] * 2


@pytest.mark.usefixtures("elsewhere")
def test_an_episodes_reward_is_given_what_it_was_given_in_training():
    Path("shop.py").write_text(SHOP)
    opening = [
        {"role": "system", "content": "You keep a shop."},
        {"role": "user", "content": ASKED},
    ]
    first, second = rl(
        scripted_model("model", "qwen3", [(opening, written_call("qwen3").rstrip())], tools=TOOLS),
        [{"prompt": ASKED, "shelf": [1, 2]}],
        reward=["shop.py:seen", {"source": "shop.py:live", "weight": 3}],
        environment={"name": "shop.py:Shop", "max_turns": 2},
    )
    assert (first["opening"], first["tools"]) == (opening, TOOLS)
    assert (second["opening"], second["tools"]) == ("same", "same")
    assert first["own_rewards"] == ["environment"] and first["rewards"]["environment"] > 0
    results = list(burnish.replay("run"))
    *_, in_training, replayed = lines("seen.jsonl")
    assert replayed == in_training and len(replayed[0][0]) > 1
    assert [(r["reward"], r["differs"]) for r in results] == [
        (s["reward"], False) for s in (first, second)
    ]
    assert lines("run/metrics.jsonl")[0]["tool_errors"] == 2
    result, _ = grade("run", "--grader", "shop.py:live")
    assert result.exit_code == 2 and "reads the live environments" in result.stderr
