"""`burnish sweep`, against plain transformers and SciPy."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from typer.testing import CliRunner

import burnish
from burnish.analysis.sweeps.grid import load_grid, split_values
from burnish.cli.app import app
from tests.helpers import reference, tiny
from tests.helpers.training import lines, write_rows

RATES = "optimizer.lr=1e-5,3e-3,3e-4"
VALUES = ["1e-5", "8", "null", "cosine", "[0.9,0.99]", "{a: 1,b: [2,3]}", "'a,b'", "Hi, you"]


@given(st.lists(st.sampled_from([*VALUES, "${env.X}"]), min_size=1, unique=True))
def test_only_commas_between_values_separate_them(values):
    assert split_values("a.b=" + ",".join(values)) == [f"a.b={value}" for value in values]


def row_losses(run, rows):
    """Each row's summed loss and its number of tokens, in plain transformers."""
    pairs = [([1], [*map(tiny.VOCABULARY.index, text), tiny.EOS]) for text in rows]
    found = reference.logprobs(reference.plain_model(Path(run, "model")), pairs)
    return np.array([-row.sum().item() for row in found]), np.array([len(row) for row in found])


def test_sft_is_ranked_by_held_out_loss_with_paired_intervals(offline, started):
    recipe, texts = offline(), [f"yes {'no ' * (n % 4)}{n}" for n in range(30)]
    write_rows("train.jsonl", [{"text": text} for text in texts[:20]])
    write_rows("eval.jsonl", [{"text": text} for text in texts[20:]])
    result = burnish.sweep(recipe, [RATES, "data={train: train.jsonl, eval: eval.jsonl}"])
    assert [arm.settings["optimizer.lr"] for arm in result.ranking] == [3e-3, 3e-4, 1e-5]
    losses = [row_losses(f"sweeps/sft/runs/{a.name}-seed0", texts[20:]) for a in result.ranking]
    for arm, (totals, counts) in zip(result.ranking, losses, strict=True):
        assert arm.score.value == pytest.approx(totals.sum() / counts.sum(), rel=1e-4)
    for arm, (totals, counts) in zip(result.ranking[1:], losses[1:], strict=True):
        gaps = totals - losses[0][0]
        mean = gaps.sum() / counts.sum()
        rows = mean + (gaps - mean * counts) / counts.mean()
        margin = stats.t.ppf(1 - 0.05 / 3 / 2, 9) * stats.sem(rows) + abs(rows).min() / 10
        assert arm.difference.value == pytest.approx(mean, rel=1e-3)
        assert arm.difference.high - mean == pytest.approx(margin, rel=1e-2)
    summary = result.summary()
    assert summary.count("worse") == 2 and "try a value beyond 0.003" in summary
    assert json.loads(Path("sweeps/sft/sweep.json").read_text()) == result.as_dict()
    page = Path("sweeps/sft/report.html").read_text()
    assert all(arm.name in page for arm in result.ranking)


def test_rows_are_held_out_the_winner_trains_further_and_the_sweep_resumes(offline, started):
    recipe = offline()
    first = CliRunner().invoke(app, ["sweep", recipe, "optimizer.lr=1e-5,3e-3"])
    assert first.exit_code == 0 and "a tenth of data.train is held out" in first.stderr
    further = shlex.split(first.stdout.partition("further: burnish ")[2].replace("MORE", "6"))
    assert CliRunner().invoke(app, further).exit_code == 0
    burnish.train(recipe, ["optimizer.lr=3e-3", "train.steps=6", "data.eval_ratio=0.1"])
    winner, weights = Path("sweeps/sft/winner-lr-0.003-seed0"), "model/model.safetensors"
    assert (winner / weights).read_bytes() == Path("run", weights).read_bytes()
    started.clear()
    result = burnish.sweep(recipe, ["optimizer.lr=0.00001,0.003,1e-4"])
    assert [*started] == ["lr-0.0001-seed0"] and result.winner == winner
    assert len(lines(winner / "metrics.jsonl")) == 6
    assert len(lines("sweeps/sft/runs/lr-0.003-seed0/metrics.jsonl")) == 4
    with pytest.raises(burnish.InputError, match="began differently"):
        burnish.sweep(recipe, [RATES, "train.batch_size=2"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "swept", "metric"),
    [
        ("dpo", "optimizer.lr=1e-5,1e-3", "eval_loss"),
        ("dpo", "method.beta=0.1,0.5", "eval_accuracy"),
        ("kto", "optimizer.name=adamw,muon", "eval_loss"),
        ("reward", "optimizer.lr=1e-5,1e-3", "eval_loss"),
    ],
)
def test_preference_runs_are_ranked_by_what_compares(offline, started, method, swept, metric):
    result = burnish.sweep(offline(method), [swept, "data.eval_ratio=0.3"])
    runs = (result.folder / "runs" / f"{arm.name}-seed0" for arm in result.ranking)
    scores = [lines(run / "metrics.jsonl")[-1][metric] for run in runs]
    assert result.metric == metric and [arm.score.value for arm in result.ranking] == scores
    assert scores == sorted(scores, reverse=metric == "eval_accuracy")
    assert result.ranking[1].difference.value == pytest.approx(scores[1] - scores[0])
    assert metric == "eval_accuracy" or np.isfinite(result.ranking[1].difference.low)


@pytest.mark.slow
@pytest.mark.parametrize("metric", [None, "new_reward"])
def test_rl_is_ranked_by_reward_or_a_task_over_seeds(recipe, started, metric):
    task = "eval.tasks=[{name: new, data: test.jsonl, reward: 'rewards.py:digits'}]"
    scoring = task if metric else "data.eval=test.jsonl"
    result = burnish.sweep(
        recipe, ["optimizer.lr=0,1e-2", "train.seed=1,2", scoring], metric=metric
    )
    assert len(started) == 4 and result.metric == f"eval_{metric or 'reward'}"
    for arm in result.ranking:
        runs = (result.folder / "runs" / f"{arm.name}-seed{seed}" for seed in (1, 2))
        scores = [lines(run / "metrics.jsonl")[-1][result.metric] for run in runs]
        assert arm.score.value == pytest.approx(np.mean(scores))
    assert result.ranking[1].difference.value < 0


def test_rl_arms_must_be_scored_alike(recipe):
    def metric(*overrides):
        return load_grid(recipe, overrides, None, None).metric

    for swept in ("sampling.temperature=0.5,1", "sampling.top_k=5,50"):
        with pytest.raises(burnish.InputError, match="held-out responses in different ways"):
            metric(swept, "data.eval=test.jsonl")
        assert metric(swept, "data.eval=test.jsonl", "eval.temperature=0") == "eval_reward"
    distill = ["method={name: distill, teacher: a}", "reward=[]"]
    assert metric(*distill, "method.coef=0.5,1") == "eval_teacher_divergence"
    for swept in ("method.teacher=a,b", "method.divergence=jsd,forward_kl"):
        with pytest.raises(burnish.InputError, match="change what eval_teacher_divergence means"):
            metric(*distill, swept)


def test_the_best_step_is_ranked_and_a_diverged_arm_is_left_out(offline, started):
    best = ["data.eval_ratio=0.3", "eval={every: 1, best: eval_loss, goal: max}"]
    arguments = ["sweep", offline(), "optimizer.lr=1e-4,1e30,1e-3", *best, "--json"]
    printed = CliRunner().invoke(app, arguments)
    result = json.loads(printed.stdout)
    assert printed.exit_code == 1 and [*result["failures"]] == ["lr-1e+30-seed0"]
    assert [arm["name"] for arm in result["ranking"]] == ["lr-0.0001", "lr-0.001"]
    first_step = lines("sweeps/sft/runs/lr-0.0001-seed0/metrics.jsonl")[0]
    assert result["ranking"][0]["score"]["value"] == first_step["eval_loss"]
    assert result["ranking"][1]["difference"]["high"] is not None


@pytest.mark.parametrize(
    ("method", "overrides", "metric", "message"),
    [
        ("sft", ["optimizer.lr=1e-3"], None, "Give a setting several values"),
        ("sft", ["optimizer.lr=1e-3,0.001"], None, "empty or repeated"),
        ("sft", ["optimizer.lr=1e-3,"], None, "empty or repeated"),
        ("sft", ["optimizer.rl=1,2"], None, "optimizer.rl"),
        ("sft", [RATES], "los", "Did you mean 'eval_loss'"),
        ("sft", [RATES, "output=."], None, "is not a sweep"),
        ("sft", ["data.eval_ratio=0.1,0.3"], None, "different held-out rows"),
        ("sft", ["method.train_on=assistant,everything"], None, "different held-out rows"),
        ("sft", [RATES, "data.eval=chats.jsonl"], None, "no held-out row is left"),
        ("dpo", ["method.beta=0.1,0.2"], "loss", "change what eval_loss means"),
    ],
)
def test_bad_input_is_refused_before_training(offline, started, method, overrides, metric, message):
    with pytest.raises(burnish.InputError, match=message):
        burnish.sweep(offline(method), overrides, metric=metric)
    assert not started and not Path("sweeps").exists()


@pytest.mark.slow
def test_runs_train_in_processes_of_their_own(offline):
    result = burnish.sweep(offline(), ["optimizer.lr=1e-5,3e-3", "data.eval_ratio=0.3"], workers=2)
    assert result.ranking[1].difference.verdict == "higher" and not result.failures
    assert "Held-out loss" in Path("sweeps/sft/logs/lr-0.003-seed0.log").read_text()
