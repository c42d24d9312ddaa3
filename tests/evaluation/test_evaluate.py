"""`burnish.evaluate` and `burnish eval`, on tiny models."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from typer.testing import CliRunner

import burnish
from burnish import InputError, Interrupted
from burnish.cli.app import app
from burnish.config.task_loader import load_tasks, with_override
from burnish.evaluation.api import check_tasks, read_evaluation
from burnish.sampling.local.engine import LocalSession
from burnish.utils import interrupt
from burnish.utils.errors import ServiceUnavailable
from tests.helpers import tiny
from tests.helpers.engine_relay import RELAY, all_ended, eventually, started
from tests.helpers.fake_engines import Refusal, StandInEngine
from tests.helpers.paths import FIXTURES_DIR
from tests.helpers.training import lines, write_rows

pytestmark = pytest.mark.slow

FIXTURE = FIXTURES_DIR / "format-1" / "evaluation"
ROWS = [{"question": f"{n} + {n % 3}?", "answer": n % 10} for n in range(12)]
SUMS = {"name": "sums", "data": "sums.jsonl", "reward": "math", "max_new_tokens": 8}
FEW = SUMS | {"limit": 4}


@pytest.fixture(autouse=True)
def _sums(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows("sums.jsonl", ROWS)


@pytest.fixture
def drawn(monkeypatch):
    """The number of prompts in each call of the local engine."""
    calls, original = [], LocalSession.__call__

    def counting(self, requests, settings):
        calls.append(len(requests))
        return original(self, requests, settings)

    monkeypatch.setattr(LocalSession, "__call__", counting)
    return calls


def responses(evaluation, name="sums"):
    return list(evaluation.tasks[name].responses())


def texts(evaluation, name="sums"):
    return [record["response"] for record in responses(evaluation, name)]


def test_greedy_responses_are_those_of_transformers(model_folder):
    result = burnish.evaluate(model_folder(), SUMS | {"temperature": 0})
    model, tokenizer = tiny.plain(model_folder()), tiny.tokenizer()
    for row, record in zip(ROWS, responses(result), strict=True):
        chat = [{"role": "user", "content": row["question"]}]
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        new = model.generate(**prompt, max_new_tokens=8)[0, prompt["input_ids"].shape[1] :]
        assert record["response"] == tokenizer.decode(new, skip_special_tokens=True)
        assert (record["prompt"], record["tokens"]) == (row["question"], len(new))
    cut = sum(record["stop_reason"] == "length" for record in responses(result))
    assert result.tasks["sums"].counts["truncated"] == cut > 0
    assert read_evaluation(result.folder) == result


def test_a_response_depends_on_its_seed_problem_and_sample_alone(model_folder):
    many = burnish.evaluate(model_folder(), SUMS | {"samples": 3})
    few = burnish.evaluate(model_folder(), SUMS | {"limit": 5}, engine={"slots": 1})
    assert texts(few) == texts(many)[:15:3] != texts(many)[1:15:3]
    assert texts(burnish.evaluate(model_folder(), SUMS | {"limit": 5}, seed=1)) != texts(few)
    assert list(many.tasks["sums"].metrics) == ["accuracy", "pass@3", "majority@3"]


def test_an_interrupted_evaluation_resumes_to_the_same_result(model_folder, drawn):
    def evaluate(**options):
        return burnish.evaluate(
            model_folder(), SUMS | {"samples": 2}, engine={"slots": 2}, **options
        )

    def check():
        if len(drawn) == 2:
            raise Interrupted

    with pytest.raises(Interrupted), interrupt.checking_with(check):
        evaluate(output="cut")
    with pytest.raises(InputError, match="no finished evaluation"):
        read_evaluation("cut")
    (saved,) = Path("cut").glob("*/responses.jsonl")
    assert len(lines(saved)) == 8
    saved.write_bytes(saved.read_bytes()[:-9])  # As a crash would leave it.
    drawn.clear()
    resumed = evaluate(output="cut")
    assert drawn == [4, 4]
    assert evaluate(output="cut") == resumed and drawn == [4, 4]
    whole = evaluate(output="whole")
    assert responses(resumed) == responses(whole)
    assert resumed.tasks["sums"].metrics == whole.tasks["sums"].metrics


def test_nothing_stale_is_reused(model_folder, drawn):
    model = shutil.copytree(model_folder(), "model")

    def samples_anew(task=SUMS, **options):
        drawn.clear()
        burnish.evaluate(model, task, **options)
        return bool(drawn)

    assert samples_anew() and not samples_anew()
    for change in ({"top_p": 0.5}, {"system_prompt": "hi"}, {"prompt": "so {{ prompt }}"}):
        assert samples_anew(SUMS | change)
    assert samples_anew(seed=1) and samples_anew(precision="bf16")
    weights = safetensors.torch.load_file("model/model.safetensors")
    last = weights["model.norm.weight"]
    last[3] = torch.nextafter(last[3], last[3] + 1)
    safetensors.torch.save_file(weights, "model/model.safetensors", {"format": "pt"})
    assert samples_anew()


def test_a_changed_reward_or_answer_scores_the_same_responses_again(model_folder, drawn):
    def always(value):
        return lambda completions, **_: [value] * len(completions)

    for value in (2.0, 3.0):
        result = burnish.evaluate(model_folder(), SUMS | {"reward": always(value)})
        assert result.tasks["sums"].metrics["reward"].value == value
    greedy = SUMS | {"reward": "exact"}
    answers = texts(burnish.evaluate(model_folder(), greedy))
    write_rows(
        "sums.jsonl", [r | {"answer": a.strip() or "?"} for r, a in zip(ROWS, answers, strict=True)]
    )
    assert burnish.evaluate(model_folder(), greedy).tasks["sums"].metrics["accuracy"].value > 0.8
    assert drawn == [12]


def test_unscorable_responses_are_counted_and_tried_again(model_folder, drawn):
    broken = {"3 + 0?"}

    def flaky(prompts, **_):
        return [float("nan") if any(b in str(p) for b in broken) else 1.0 for p in prompts]

    write_rows("sums.jsonl", [*ROWS, {"question": "1" * 600}, {"answer": 1}])
    task = SUMS | {"reward": flaky, "skip_bad_rows": True}
    result = burnish.evaluate(model_folder(), task).tasks["sums"]
    assert result.by_problem["reward"] == [1, 1, 1, 0, *[1] * 8, 0]
    assert (result.counts["unscored"], result.counts["skipped_rows"]) == (2, 1)
    broken.clear()
    result = burnish.evaluate(model_folder(), task).tasks["sums"]
    assert [own["unscored"] for own in result.responses()] == [*[None] * 12, "too long"]
    assert drawn == [12]


def test_responses_end_within_the_context(tmp_path):
    model = tiny.save_model(tmp_path / "short", "gpt2", max_position_embeddings=32)
    result = burnish.evaluate(model, FEW | {"max_new_tokens": 64})
    assert 16 <= max(record["tokens"] for record in responses(result)) <= 32 - 12


def test_two_models_are_compared_on_paired_problems(model_folder):
    def length(completions, **_):
        return [float(len(str(text))) for text in completions]

    task = SUMS | {"reward": length, "max_new_tokens": 30}
    result = burnish.evaluate(model_folder(), task, against=model_folder("qwen3"))
    ours, theirs = (e.tasks["sums"].metrics["reward"].value for e in (result, result.against))
    assert result.differences()["sums"]["reward"].value == pytest.approx(ours - theirs)
    assert ours != theirs and "difference" in result.summary()
    itself = burnish.evaluate(model_folder(), SUMS, against=model_folder())
    assert itself.as_json()["differences"]["sums"]["accuracy"]["verdict"] == "inconclusive"
    with pytest.raises(InputError, match="not given the same problems"):
        result.differences(burnish.evaluate(model_folder(), task | {"limit": 3}))


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_a_server_gives_the_local_result(kind, offline, model_folder):
    burnish.train(offline(), ["optimizer.lr=0.05"])
    burnish.train(offline(), ["optimizer.lr=0.05", "model.lora.rank=2", "output=adapter"])
    with StandInEngine(kind, model_folder()) as server:
        seen = []
        for model in ("run", "adapter", model_folder()):  # Each finds the one before on the server.
            served = burnish.evaluate(model, FEW, engine={"name": kind, "url": server.url})
            seen.append(texts(served))
            assert seen[-1] == texts(burnish.evaluate(model, FEW))
        assert seen[0] != seen[1] != seen[2] and not server.adapters


def test_a_server_that_has_the_model_and_takes_no_weights_is_used_as_it_is(model_folder):
    class Ordinary(StandInEngine):
        def answer(self, route, body):
            if route == "/v1/models":
                return {"data": [{"id": "tiny", "root": model_folder(), "owned_by": "vllm"}]}
            if route != "/v1/completions":
                raise Refusal(404)
            return super().answer(route, body)

    with Ordinary("vllm", model_folder()) as server:
        engine = {"name": "vllm", "url": server.url}
        served = burnish.evaluate(model_folder(), FEW, engine=engine)
        with pytest.raises(InputError, match="precision: a running server"):
            burnish.evaluate(model_folder(), FEW, engine=engine, precision="bf16")
        with pytest.raises(ServiceUnavailable, match="did not take the weights"):
            burnish.evaluate(model_folder("qwen3"), FEW, engine=engine)
    assert texts(served) == texts(burnish.evaluate(model_folder(), FEW))


def test_a_server_is_started_on_the_model_and_stopped(model_folder):
    Path("server").write_text(f"#!{sys.executable} -S\n{RELAY}")
    Path("server").chmod(0o755)
    with StandInEngine("vllm", model_folder()) as server:
        engine = {"name": "vllm", "command": "./server", "args": ["--to", server.server_port]}
        served = burnish.evaluate(model_folder(), FEW, engine=engine | {"timeout": 3})
        burnish.evaluate(model_folder(), FEW, engine=engine | {"args": [*engine["args"], "--a", 1]})
    assert len(list(served.folder.glob("drawn/*"))) == 2  # Such as --quantization.
    assert started()[0]["options"]["serve"] == model_folder()
    assert texts(served) == texts(burnish.evaluate(model_folder(), FEW))
    eventually(all_ended)


def test_an_evaluation_of_format_1_opens(tmp_path):
    result = read_evaluation(FIXTURE).tasks["sums"]
    assert [record["correct"] for record in result.responses()] == [False, False, True, False]
    assert result.by_problem["accuracy"] == [0, 0.5] and result.metrics["pass@2"].value == 0.5
    stored = (FIXTURE / "evaluation.json").read_text()
    for text, message in [(stored.replace(": 1,", ": 2,", 1), "newer"), (stored[:50], "damaged")]:
        Path("evaluation.json").write_text(text)
        with pytest.raises(InputError, match=message):
            read_evaluation(tmp_path)


def test_the_command_line(model_folder):
    Path("mine.yaml").write_text("data: sums.jsonl\nreward: exact\nprompt: 'say {{ answer }}'\n")
    common = ["eval", model_folder(), "--limit", "3", "--max-new-tokens", "4"]
    tasks = ["--task", "mine.yaml", "--task", "task:addition"]
    done = CliRunner().invoke(app, [*common, *tasks, "top_k=5", "--json"])
    shown = json.loads(done.stdout)["tasks"]
    assert list(shown) == ["mine", "task:addition"] and shown["mine"]["settings"]["top_k"] == 5
    assert {*shown["mine"]["metrics"]["accuracy"]} == {"value", "low", "high"}
    assert lines(f"{shown['mine']['folder']}/responses.jsonl")[2]["prompt"] == "say 2"
    nested = [
        "reward.0.name=right",
        "columns.prompt=answer",
        "columns.answer=answer",
        "engine.slots=2",
        "--output",
        "out",
    ]
    done = CliRunner().invoke(app, [*common, "--task", "gsm8k", "--data", "sums.jsonl", *nested])
    assert "gsm8k: 3 problems" in done.stdout and "95% interval" in done.stdout
    record = next(read_evaluation("out").tasks["gsm8k"].responses())
    assert record["prompt"].startswith("0\nPlease") and [*record["rewards"]] == ["right"]
    refused = CliRunner().invoke(app, [*common, "--task", "gsm8", "--data", "sums.jsonl"])
    assert refused.exit_code == 2 and "Did you mean 'gsm8k'?" in refused.stderr


def test_the_command_fails_if_nothing_could_be_scored(model_folder):
    Path("own.py").write_text("def none(completions, **_):\n    return [None] * len(completions)\n")
    Path("mine.yaml").write_text("data: sums.jsonl\nreward: own.py:none\nmax_new_tokens: 2\n")
    done = CliRunner().invoke(app, ["eval", model_folder(), "--task", "mine.yaml"])
    assert done.exit_code == 1 and "has no score" in done.stdout


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sample": 2}, "sample: unknown key. Did you mean 'samples'"),
        ({"metrics": "pass@4"}, "needs 4 responses"),
        ({"metrics": "blue"}, "Did you mean 'bleu'"),
        ({"metrics": "judge"}, "needs judge among"),
        ({"metrics": "accuracy", "reward": []}, "accuracy needs a reward"),
        ({"metrics": "majority", "reward": "format"}, "needs a grader"),
        ({"data": "absent.jsonl"}, "task sums: data: there is no file or folder absent.jsonl"),
        ({"columns": {"answer": "result"}}, "no column 'result', which columns.answer names"),
        ({"prompt": "{{ topic }}"}, "sums.jsonl.*1.*'topic' is undefined"),
        ({"prompt": "{{ question"}, "not valid Jinja"),
        ({"reward": "maths"}, "Did you mean 'math'"),
        ({"name": "before_all"}, "cannot name a task's metrics"),
        ({"name": "absent.yaml"}, "absent.yaml: cannot be read"),
        ({"base": "mmlu_stem", "data": [ROWS[0] | {"choices": "[1, 2]"}]}, "choices_as_a_list"),
    ],
)
def test_bad_tasks_are_refused_without_a_model(change, message):
    with pytest.raises(InputError, match=message):
        check_tasks([SUMS | change])


def test_names_are_unique():
    with pytest.raises(InputError, match="two tasks are called sums"):
        check_tasks([SUMS, SUMS])
    check_tasks([SUMS, {"name": "again", "base": "gsm8k", "data": "sums.jsonl"}, "held_out"])
    check_tasks("task:shapes")


def test_a_run_that_would_play_no_part_is_refused(model_folder):
    with pytest.raises(InputError, match="the run would play no part"):
        burnish.evaluate(model_folder(), FEW, run=FIXTURE.with_name("run"))


def test_an_override_reaches_into_a_bundled_task_and_keeps_the_rest():
    (task,) = load_tasks("humaneval")
    changed = with_override(with_override(task, "reward.0.time_limit", 7), "data.split", "dev")
    assert (changed.reward[0].time_limit, changed.data.split) == (7, "dev")
    assert (changed.data.path, changed.prompt) == (task.data.path, task.prompt)
    for key, message in [("reward.1.weight", "counted from 0"), ("samples.k", "not a section")]:
        with pytest.raises(InputError, match=message):
            with_override(with_override(task, "samples", 2), key, 1)
