"""`burnish report`: what the page holds, and that users' text stays text in it."""

import base64
import json
import re
import shutil
from pathlib import Path
from statistics import fmean
from xml.etree import ElementTree

import pytest
from scipy import stats
from typer.testing import CliRunner

import burnish
from burnish.analysis.reports import plots
from burnish.analysis.reports.curves import band
from burnish.analysis.reports.inputs import read_inputs
from burnish.analysis.reports.scores import ScoreKey, scores_of_runs
from burnish.cli.app import app
from burnish.evaluation.intervals import Estimate
from burnish.models.files.fingerprints import sampled_fingerprint
from tests.helpers import tiny
from tests.helpers.paths import FIXTURES_DIR
from tests.helpers.report_page import Page
from tests.helpers.training import lines, train_with, write_rows

FIXTURES = FIXTURES_DIR / "format-1"
MARKUP = '</div><script>alert(1)</script><img src="x" onerror="alert(2)"> {{ 7 * 7 }} &amp;'
TASK = {"name": "new", "data": "test.jsonl", "reward": "rewards.py:digits", "max_new_tokens": 6}


@pytest.fixture
def old(tmp_path, monkeypatch):
    """A copy of the stored runs, seen from another folder than they were trained in."""
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copytree(FIXTURES, "old"))


def edit_manifest(run, **changes):
    path = Path(run, "manifest.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.slow
def test_an_rl_run_with_its_base_beside_it(recipe, model_folder):
    metrics = burnish.train(recipe, ["data.eval=test.jsonl", "optimizer.lr=0.01"]).metrics
    evaluation = burnish.evaluate("run", TASK, against="base")
    page = Page(burnish.report("run"))
    after = Estimate.from_metrics(metrics[-1], "eval_reward")
    assert f"{after.value:.4g} {after.low:.4g} to {after.high:.4g}" in page["scores"]
    tuned, base = (result.tasks["new"] for result in (evaluation, evaluation.against))
    assert f"{base.metrics['reward'].value:.4g}" in page["scores"]
    name = "model.layers.1.mlp.up_proj.weight"
    moved = burnish.diff(model_folder(), "run")
    assert f"{name}: {moved.tensors[name].sparsity:.2%}" in page.values("title")
    assert f"{moved.sparsity:.2%}" in page["weights"]
    (samples,) = page.data("samples")
    for card, *pair in zip(samples["cards"], base.responses(), tuned.responses(), strict=True):
        shown = [
            (e["opening"][0]["content"], e["messages"][0]["content"]) for e in card["episodes"]
        ]
        assert shown == [(response["prompt"], response["response"]) for response in pair]
    assert {"Chart: Reward", "Chart: Lengths on new"} <= {*page.values("alt")}
    assert "No evaluation holds" not in page["samples"]


@pytest.mark.slow
def test_seeds_of_one_recipe_make_a_band(offline):
    for name, change in {"a": "train.seed=1", "b": "train.seed=2", "c": "model.lora={}"}.items():
        burnish.train(offline(), [change, "data.eval_ratio=0.2", f"output={name}"])
    pair, other = read_inputs([Path(name) for name in "abc"]).groups
    assert [len(pair.runs), len(other.runs)] == [2, 1]
    losses = [lines(f"{name}/metrics.jsonl")[2]["loss"] for name in "ab"]
    assert band(pair.runs, "loss", 1)[3] == Estimate(fmean(losses), min(losses), max(losses))
    last = [lines(f"{name}/metrics.jsonl")[-1] for name in "ab"]
    values = [line["eval_loss"] for line in last]
    _, high = stats.t.interval(0.95, 1, fmean(values), stats.sem(values))
    found = scores_of_runs([pair])[ScoreKey("Held-out", "loss")][pair.name][4].estimate
    assert found.high == pytest.approx(max(high, fmean(line["eval_loss_high"] for line in last)))
    page = Page(burnish.report(["a", "b", "c"], "pages/all.html"))
    assert "Jaccard" in page["weights"] and "cannot be compared" not in page["weights"]
    assert "model.lora" in page["runs"] and "No response has been sampled" in page["lengths"]


@pytest.mark.slow
def test_tasks_in_training_and_the_showcase(offline, recipe):
    burnish.train(offline(), [f"eval.tasks=[{TASK}]", "showcase.prompts=[why]", "train.steps=1"])
    page = Page(burnish.report("run", weights=False))
    assert [name for name in page.values("alt") if ": reward" in name or "Held" in name] == [
        "Chart: new, 6 problems: reward"
    ]
    (reply,) = page.data("samples")[-1]["cards"][0]["episodes"]
    assert reply["opening"] == [{"role": "user", "content": "why"}]
    assert "No evaluation holds" not in page["samples"]


def test_a_method_that_it_has_never_heard_of(old):
    recipe = json.loads((old / "run/manifest.json").read_text())["recipe"]
    edit_manifest(old / "run", recipe=recipe | {"method": {"name": "novel", "beta": 2}})
    logged = {"loss": 0.7, "accuracy": 0.5, "margin": 0.1, "reward_chosen": 0.1}
    held_out = Estimate(0.75, 0.6, 0.9).as_metrics("eval_accuracy")
    write_rows(
        old / "run/metrics.jsonl", [{"step": 1, **logged}, {"step": 2, **logged, **held_out}]
    )
    page = Page(burnish.report("old/run", weights=False))
    assert {"Chart: Loss", "Chart: Accuracy", "Chart: Margin"} <= {*page.values("alt")}
    assert "novel" in page["top"] and "75.0% 60.0% to 90.0%" in page["scores"]


def test_every_reward_and_logged_metric_has_a_curve(old):
    logged = {"reward": 1, "reward_sql": 1, "turns": 2, "tool_errors": 0, "agent_failures": 0}
    logged |= {"test_pass_rate": 0.5, MARKUP: 3, "seconds": 1, "seconds_in_tools": 1, "lr": 0.1}
    held_out = Estimate(0.75, 0.6, 0.9).as_metrics("eval_reward") | {"eval_problems": 4}
    last = {"step": 2, "reward_sql_failures": 3, **logged, **held_out}
    write_rows(old / "run/metrics.jsonl", [{"step": 1, **logged}, last])
    charts = Page(burnish.report("old/run", weights=False)).values("alt")
    assert [title.removeprefix("Chart: ") for title in charts[1:-1]] == [
        *("Reward", "reward_sql", "reward_sql_failures", "Turns per episode"),
        *("Tool errors", "Episodes whose agent failed", "test_pass_rate", MARKUP),
        *("seconds_in_tools", "Learning rate"),
    ]
    failures = band(read_inputs([old / "run"]).runs, "reward_sql_failures", 1)
    assert [point.value for point in failures.values()] == [0, 3]


def test_a_long_run_is_averaged_in_blocks(old):
    write_rows(old / "run/metrics.jsonl", [{"step": n, "loss": n} for n in range(1, 701)])
    points = band(read_inputs([old / "run"]).runs, "loss", 3)
    assert (points[3].value, points[700].value) == (2, 700)
    assert "mean of 3 steps" in Page(burnish.report("old/run", weights=False))["training"]


@pytest.mark.slow
@pytest.mark.usefixtures("study", "started")
def test_a_study_shows_its_own_figures():
    result = burnish.study("study.json", ["checkpoints=[0]", "recipe.train.steps=2"])
    shutil.rmtree("out/runs/half-seed1/model")  # Its stored diff serves.
    page = Page(burnish.report("out"))
    (gap,) = (c for c in result.comparisons if c.verdict)
    assert f"{gap.difference:+.4g} {gap.low:+.4g} to {gap.high:+.4g}" in page["verdicts"]
    assert "inconclusive" in page["verdicts"]
    assert all(f"{s.mean:.4g} {s.low:.4g}" in page["scores"] for s in result.scores)
    files = [run.checkpoints[-1].diff for run in result.runs if run.arm == "half"]
    name = "model.embed_tokens.weight"
    mean = fmean(json.loads(file.read_text())["tensors"][name]["sparsity"] for file in files)
    assert f"{name}: {mean:.2%}" in page.values("title")
    shown = page.data("samples")[-1]["cards"][0]["episodes"]
    assert [e["model"][0] for e in shown] == ["Base", "usual, seed 2", "half, seed 2"]
    with pytest.raises(burnish.InputError, match="a page of its own"):
        burnish.report(["out", "out/runs/usual-seed1"])


def test_a_stored_study_without_its_runs(old):
    page = Page(burnish.report("old/study"))
    assert "inconclusive" in page["verdicts"] and "is missing" in page["top"]


def test_stored_runs_of_an_earlier_version(old):
    result = CliRunner().invoke(app, ["report", "old/run", "old/dpo-run"])
    assert result.stdout == "The report is in report.html\n"
    page, stored = Page("report.html"), json.loads((old / "diff.json").read_text())
    assert f"{stored['sparsity']:.2%}" in page["weights"]
    assert {"Chart: Reward", "Chart: Margin"} <= {*page.values("alt")}
    assert "Nothing has been scored" in page["scores"] and ":zr74b93" in page["episodes"]


def test_rewards_that_differ_are_shown(old):
    recipe = json.loads((old / "run/manifest.json").read_text())["recipe"]
    edit_manifest("old/run", recipe=recipe | {"reward": ["mine.py:first"]})
    edit_manifest(shutil.copytree("old/run", "other"), recipe=recipe | {"reward": ["exact"]})
    page = Page(burnish.report(["old/run", "other"], weights=False))
    assert "reward.0.source mine.py:first exact" in page["runs"]


def test_text_stays_text_and_nothing_comes_from_outside(old):
    run = (old / "run").rename(old / '<u onclick="x">$\\frac$ 模型')
    records = lines(run / "samples.jsonl")
    chat = [{"role": "user", "content": MARKUP}]
    write_rows(
        run / "samples.jsonl",
        [record | {"prompt": chat, "response": f"{MARKUP}\x1b\x00\ud800"} for record in records],
    )
    page = Page(burnish.report(run, weights=False))
    (reply,) = page.data("episodes")[0]["episodes"][0]["messages"]
    assert reply["content"] == MARKUP + r"\x1b\x00\ud800" and run.name in page.texts["top"]
    tags = [tag for tag, _ in page.elements]
    assert tags.count("script") == 2 and not {"u", "link"} & {*tags}
    assert not page.values("onerror") + page.values("onclick")
    assert all(source.startswith("data:image/svg+xml") for source in page.values("src"))
    assert all(target.startswith("#") for target in page.values("href"))
    assert not re.search(r"url\(|@import", page["top"])


def test_a_name_in_a_plot_is_neither_maths_nor_markup():
    name = "$\\frac$ <b> 模型\x01"
    image = plots.differences({name: Estimate(0.1, float("-inf"), 0.3)}, "accuracy")
    drawing = ElementTree.fromstring(base64.b64decode(image.partition(",")[2]))
    assert "$\\frac$ <b> 模型\\x01" in drawing.itertext()


def test_what_cannot_be_shown_is_said(old):
    shutil.rmtree(old / "run/model")
    edit_manifest(old / "run", status="running", steps=9)
    with (old / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "loss": null, "skipped": 1}\n{"step": 4, "lo')
    page = Page(burnish.report("old/run"))
    assert "run is unfinished (stopped), at step 3 of 9" in page["top"]
    assert "checkpoint at step 2" in page["weights"] and "skipped updates" in page["training"]
    tiny.save_model(old / "base")
    assert "has changed since training began" in Page(burnish.report("old/run"))["weights"]
    shutil.rmtree(old / "run/checkpoints")
    (old / "run/metrics.jsonl").unlink()
    page = Page(burnish.report("old/run"))
    assert "holds no weights" in page["weights"] and "No step has been" in page["training"]


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({}, ["absent"], "There is no folder absent"),
        ({}, ["old"], "Did you mean old/dpo-run?"),
        ({}, ["old/run", "--to", "old/run/metrics.jsonl"], "is not an HTML file"),
        ({}, ["old/run", "--no-weights", "--to", "old/rows.jsonl/a.html"], "cannot use"),
        ({}, ["old/run", "--episodes", "0"], "give 1 or more"),
        ({"format_version": 2}, ["old/run"], "newer Burnish"),
        ({"recipe": []}, ["old/run"], "is damaged"),
    ],
)
def test_bad_input_is_explained(old, changes, arguments, message):
    edit_manifest(old / "run", **changes)
    result = CliRunner().invoke(app, ["report", *arguments])
    assert result.exit_code == 2 and message in result.stderr


@pytest.mark.slow
def test_the_scores_are_those_of_the_model_that_eval_best_delivered(offline):
    settings = ["data.eval_ratio=0.2", "eval.every=1", "eval.best=eval_loss", "eval.goal=max"]
    metrics = burnish.train(offline(), settings).metrics
    best, last = metrics[metrics[-1]["best_step"] - 1], metrics[-1]
    scores = Page(burnish.report("run", weights=False))["scores"]
    assert f"{best['eval_loss']:.4g}" in scores and f"{last['eval_loss']:.4g}" not in scores


@pytest.mark.slow
def test_a_run_is_called_running_only_while_its_process_lives(recipe):
    def reporting(completions, **_):
        pages.append(Page(burnish.report("run", weights=False))["top"])
        return [float(index % 4) for index in range(len(completions))]

    pages = []
    train_with(recipe, reporting, "train.steps=2")
    assert "unfinished (running)" in pages[-1]
    edit_manifest("run", status="running")  # As a kill leaves it.
    assert "unfinished (stopped)" in Page(burnish.report("run", weights=False))["top"]


@pytest.mark.slow
def test_runs_with_different_rewards_are_not_pooled_as_seeds(recipe):
    burnish.train(recipe, ["train.steps=1", "output=a"])
    Path("rewards.py").write_text(Path("rewards.py").read_text().replace("isdigit", "isalpha"))
    burnish.train(recipe, ["train.steps=1", "train.seed=5", "output=b"])
    assert "a + 1" not in burnish.report(["a", "b"], weights=False).read_text()


@pytest.mark.slow
def test_a_seed_from_the_first_release_is_pooled_with_a_new_one(recipe, model_folder):
    for seed, name in enumerate("ab"):
        burnish.train(recipe, ["train.steps=1", f"train.seed={seed}", f"output={name}"])
    stored = json.loads(Path("a/manifest.json").read_text())
    sampled = sampled_fingerprint(Path(model_folder(), "config.json"))
    rewards = {name: code.partition("&")[0] for name, code in stored["rewards"].items()}
    edit_manifest("a", rewards=rewards, model=stored["model"] | {"fingerprint": sampled})
    assert "a + 1" in burnish.report(["a", "b"], weights=False).read_text()
    edit_manifest("a", model=stored["model"] | {"fingerprint": "another"})
    assert "a + 1" not in burnish.report(["a", "b"], weights=False).read_text()
