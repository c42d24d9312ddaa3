"""What a plan leads with, its estimate of the time, and plans for other GPUs."""

import json
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode
from typer.testing import CliRunner

import burnish
from benchmarks.gpu_report.inputs import QWEN_7B
from burnish.cli.app import app
from burnish.runs.plan.machine import Rates
from burnish.runs.plan.target import GPUS, Target, find_gpu
from tests.helpers import tiny
from tests.helpers.games import GAMES
from tests.helpers.training import write_rows

KEYS = {"overview", "recipe", "steps", "data", "warnings", "samples", "peak_bytes", "memory"}
KEYS |= {"limit_bytes", "fits", "advice", "disk_bytes", "rewards", "traffic_bytes"}


def printed(*arguments):
    result = CliRunner().invoke(app, ["plan", *arguments])
    assert result.exit_code == 0, result.stderr
    return result.stdout


@pytest.fixture
def large(tmp_path):
    """The settings of a model with 7B weights that has only its config, and of its rows."""
    config = QWEN_7B | {"max_position_embeddings": 4096, "eos_token_id": tiny.EOS}
    transformers.Qwen2Config(**config).save_pretrained(tmp_path / "7b")
    tiny.tokenizer(tiny.TEMPLATE).save_pretrained(tmp_path / "7b")
    write_rows(tmp_path / "long.jsonl", [{"text": f"{n:04}" * 1000} for n in range(64)])
    return ["model.name=7b", "data.train=long.jsonl", "precision=auto", "train.batch_size=64"]


def test_the_verdict_and_warnings_come_first_and_the_recipe_on_request(offline):
    arguments = offline(), "optimizer.warmup_steps=9"
    text = printed(*arguments)
    overview, verdict, estimate = text.splitlines()[:3]
    assert overview.startswith("Training") and verdict.startswith("It fits")
    assert estimate.startswith("Estimated time") and "not a measurement" in estimate
    assert text.index("# Warnings") < text.index("⟦") < text.index("# Memory")
    assert "betas:" not in text and "betas:" in printed(*arguments, "--show-recipe")
    assert json.loads(printed(*arguments, "--json")).keys() > KEYS
    verdict = printed(*arguments, "train.max_memory=10MB").splitlines()[1]
    assert verdict.startswith("It does not fit. The run needs about")


def test_the_arithmetic_is_what_torch_counts_in_plain_transformers(offline, monkeypatch):
    monkeypatch.setattr(Rates, "of", lambda plan, gpu: Rates(1.0, 1e30, 1e30))
    write_rows("texts.jsonl", [{"text": f"{n:04}" * 5} for n in range(8)])
    recipe, settings = offline(), ["data.train=texts.jsonl"]
    report = burnish.plan(recipe, settings)
    name = report.recipe["model"]["name"]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
    tokens = torch.ones(4, report.data["train"]["tokens"] // 8, dtype=torch.long)
    with FlopCounterMode(display=False) as counter:
        model(tokens, labels=tokens).loss.backward()
    # Eager attention also computes the half that its mask hides.
    assert 0.92 < report.step_seconds / counter.get_total_flops() < 1
    assert report.seconds == 4 * report.step_seconds
    scored = burnish.plan(recipe, [*settings, "data.eval_ratio=0.5", "eval.every=2"])
    assert scored.seconds == pytest.approx((4 + 3 / 3) * report.step_seconds)


def test_more_work_is_estimated_to_take_longer_whatever_the_clock_says(recipe, monkeypatch):
    usual = burnish.plan(recipe).seconds
    more = ["sampling.max_new_tokens=60", "method.kl.coef=0.1", "method.epochs=2"]
    more += ["method.name=ppo", "train.gradient_checkpointing=true", "data.eval=test.jsonl"]
    assert all(burnish.plan(recipe, [setting]).seconds > usual for setting in more)
    monkeypatch.setattr(time, "perf_counter", lambda: 0.0)
    assert burnish.plan(recipe).seconds == usual


def test_a_target_decides_the_memory_the_processes_and_the_time(offline, large):
    recipe = offline()
    one, eight, older = (burnish.plan(recipe, large, target=t) for t in ("H100", "8xh100", "8xT4"))
    assert not one.fits and "the H100 has 79.00 GiB" in one.advice[0]
    assert eight.fits and eight.limit_bytes == 79 * 2**30 and eight.target == "8 x H100"
    assert "on 8 x H100 in bf16" in eight.overview and "in fp32" in older.overview
    assert "parallel.processes=8" in eight.summary()
    by_hand = 6 * 7.1e9 * 64 * 4000 / (8 * 0.4 * 989e12)
    assert by_hand < eight.step_seconds < 1.6 * by_hand < older.step_seconds
    split = burnish.plan(recipe, [*large, "parallel.sequence=2"], target="8xH100")
    assert split.recipe["parallel"]["processes"] == 8
    capped = (burnish.plan(recipe, [f"train.max_memory={n}GiB"], target="L4") for n in (9, 78))
    assert [report.limit_bytes / 2**30 for report in capped] == [9, 22]
    unknown = burnish.plan(recipe, [*large, "device=cuda", "train.max_memory=80GB"])
    assert unknown.seconds is None and "--target H100" in unknown.summary()


def test_a_plan_for_a_target_says_nothing_of_this_machine(recipe, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    served = ["engine={name: vllm, command: ./none, devices: [3]}"]
    here = burnish.plan(recipe, [*served, "device=cuda", "train.max_memory=80GB"])
    assert len(here.warnings) == 3
    there = burnish.plan(recipe, served, target="4xA100-80GB")
    assert there.warnings == [] and there.recipe["parallel"]["processes"] == 3
    monkeypatch.setattr("burnish.utils.errors.find_spec", lambda name: None)
    assert burnish.plan(recipe, ["parallel.strategy=deepspeed"], target="2xL4").fits
    assert burnish.plan(recipe, ["optimizer.name=adamw8bit"], target="L4").fits


def test_a_trial_episode_is_played_for_a_target_without_weights(recipe, monkeypatch):
    monkeypatch.setattr("burnish.runs.plan.episode.load_frozen", None)
    Path("games.py").write_text(GAMES)
    text = printed(recipe, "environment=games.py:Echo", "reward=[]", "--target", "8xH100")
    assert "Row 1 took 2 turns" in text and "a plan for a target loads no weights" in text
    assert "this machine" not in text and "cpu" not in text


@pytest.mark.parametrize(
    ("target", "settings", "message"),
    [
        ("8xH1000", [], "one of B200, H200"),
        ("0xH100", [], "is not known"),
        ("A100", [], "A100-80GB, A100-40GB"),
        ("8xH100,fast", [], "neither the network's speed"),
        ("8xH100,50GB/s", [], "such as 200Gb/s"),
        ("2xH100", ["parallel.processes=4"], "needs 4 GPUs, but the target is 2 x H100"),
        ("2xH100", ["engine={name: vllm, devices: [2]}"], "engine: it needs 3 GPUs"),
    ],
)
def test_a_wrong_target_is_refused(recipe, target, settings, message):
    with pytest.raises(burnish.InputError, match=message):
        burnish.plan(recipe, settings, target=target)


@pytest.mark.parametrize("text", ["8 H100", "H100 x 8", "H100 x8", "RTX 4090 Laptop GPU"])
def test_a_target_is_not_taken_for_one_that_it_only_resembles(text):
    with pytest.raises(burnish.InputError, match="Write it like H100 or 8xH100"):
        Target.parse(text)


def test_gpus_are_found_by_their_own_and_their_drivers_names():
    assert [Target.parse(f"2 x {gpu.name.lower()}") for gpu in GPUS] == [
        Target(2, gpu) for gpu in GPUS
    ]
    names = ["NVIDIA A100-SXM4-40GB", "NVIDIA H100 80GB HBM3", "NVIDIA L40S", "Tesla T4", "RTX4090"]
    assert [find_gpu(n).name for n in names] == ["A100-40GB", "H100", "L40S", "T4", "RTX-4090"]
    assert find_gpu("NVIDIA L40") is None
