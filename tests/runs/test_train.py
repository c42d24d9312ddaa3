"""Whole runs, through `burnish.train`."""

import json
import math
import shutil
from functools import wraps
from pathlib import Path
from statistics import fmean

import datasets
import peft
import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import burnish
from burnish.algorithms import policy_gradient
from burnish.models import choose_hardware
from burnish.trainer import Trainer
from tests.helpers import reference, tiny
from tests.helpers.training import by_position, command, lines, outcome, train_with

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "settings",
    [
        [],
        ["method.name=dapo", "method.updates=2", "train.steps=8"],
        ["model.lora.rank=8", "optimizer.lr=2e-2", "method.average=sequence"],
        ["precision=bf16"],
        ["precision=bf16-pure", "optimizer.rounding=stochastic"],
        ["precision=fp16", "train.gradient_checkpointing=true", "train.deterministic=true"],
    ],
    ids=lambda settings: "-".join(settings[:1]) or "grpo",
)
def test_a_tiny_model_learns(recipe, settings):
    common = ["train.steps=16", "train.batch_size=4", "method.group_size=8", "optimizer.lr=4e-3"]
    first, *_, last = burnish.train(
        recipe, [*common, "data.eval=test.jsonl", "eval.samples=8", *settings]
    ).metrics
    assert first["eval_before_reward_high"] < last["eval_reward_low"]
    assert last["eval_reward"] > first["eval_before_reward"] + 0.3
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("average", ["token", "sequence"])
def test_a_whole_run_equals_a_naive_loop(recipe, model_folder, average):
    """Two updates a rollout, with a tied group, a length penalty and a clip that binds."""
    rollouts = []

    def reward(prompts, completion_ids, **_):
        rollouts.append((prompts, completion_ids))
        return [0.0] * 4 + [float(sum(ids) % 5) for ids in completion_ids[4:]]

    settings = ["train.steps=2", "train.batch_size=4", "method.updates=2", "optimizer.eps=1e-3"]
    settings += ["optimizer.lr=1e-2", "optimizer.warmup_steps=3", "sampling.temperature=1.3"]
    settings += ["method.overlong_buffer=10", "sampling.max_new_tokens=30"]
    result = train_with(recipe, reward, *settings, f"method.average={average}")

    plain, tokenizer = reference.plain_model(model_folder()), tiny.tokenizer()
    optimizer = torch.optim.AdamW(plain.parameters(), eps=1e-3, weight_decay=0.0)
    rates = iter([1e-2 / 3, 2e-2 / 3, 1e-2, 1e-2])
    for line, (prompts, responses) in zip(result.metrics, list(rollouts), strict=True):
        encoded = tokenizer([f"u:{prompt}\na:" for prompt in prompts]).input_ids
        pairs = list(zip(encoded, responses, strict=True))
        penalties = torch.tensor([-max(0, len(ids) - 20) / 10 for ids in responses])
        rewards = (torch.tensor(reward(prompts, responses)) + penalties).double().view(4, 4)
        advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-6)
        old, losses = [row.detach() for row in reference.logprobs(plain, pairs, 1.3)], []
        for part in (slice(0, 8), slice(8, 16)):
            new = reference.logprobs(plain, pairs[part], 1.3)
            loss = reference.ppo_loss(
                new, old[part], advantages.flatten()[part], 0.2, 0.2, 3, average
            )
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
            optimizer.param_groups[0]["lr"] = next(rates)
            optimizer.step()
            losses.append(loss.item())
        assert line["loss"] == pytest.approx(fmean(losses), abs=1e-5)
        assert line["clip_fraction"] > 0
        assert line["sampler_gap"] < 1e-5
    for name, weight in load_file(result.model / "model.safetensors").items():
        torch.testing.assert_close(weight.double(), plain.state_dict()[name], atol=5e-5, rtol=0)


def test_tied_groups_are_skipped_but_stay_in_the_denominator(recipe):
    def norm(tied_reward):
        def reward(completions, **_):
            return [0.0, 1.0, 2.0, 3.0, *[tied_reward] * (len(completions) - 4)]

        size = 1 if tied_reward is None else 2
        (line,) = train_with(
            recipe, reward, "train.steps=1", f"train.batch_size={size}", f"output=r{size}"
        ).metrics
        return line["grad_norm"] * line["tokens"], line["tied_groups"]

    (alone, _), (beside_a_tie, tied) = norm(None), norm(0.3)
    assert tied == 1
    assert beside_a_tie == pytest.approx(alone, rel=1e-5)


def test_the_fused_layers_stay_in_use_through_a_run(recipe, monkeypatch):
    """transformers puts a layer's own forward back when it manages Hub kernels."""
    if choose_hardware("cpu", "fp32").matmul.native is None:
        pytest.skip("needs the native kernels")
    hf_model, calls = LlamaRMSNorm.forward, []
    counting = wraps(hf_model)(lambda *arguments: calls.append(1) or hf_model(*arguments))
    monkeypatch.setattr(LlamaRMSNorm, "forward", counting)

    def reward(completions, **_):
        counts.append(len(calls))
        return by_position(completions)

    counts = []
    train_with(recipe, reward)
    assert counts == [counts[0]] * 4


def test_layout_settings_change_only_rounding(recipe):
    expected = burnish.train(recipe).metrics
    layout = ["train.micro_batch_tokens=14", "engine.slots=3", "train.gradient_checkpointing=true"]
    for ours, theirs in zip(
        burnish.train(recipe, [*layout, "output=b"]).metrics, expected, strict=True
    ):
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-4)
        assert ours["reward"] == theirs["reward"]


def test_runs_repeat_and_the_seed_matters(recipe):
    for output, seed in (("a", 0), ("b", 0), ("c", 1)):
        burnish.train(recipe, [f"output={output}", f"train.seed={seed}", "model.lora.rank=2"])
    assert outcome("a") == outcome("b") != outcome("c")


def test_an_epochs_short_last_batch_is_not_underweighted(recipe):
    rows = [{"prompt": "same"}] * 7
    settings = ["train.epochs=1", "train.batch_size=4", "optimizer.lr=0", "sampling.temperature=0"]

    # Greedy responses are all alike, so only an uneven baseline leaves a gradient to compare.
    Path("uneven.py").write_text("def uneven(experience, method): return experience.totals + 1")
    settings.append("method.advantage=uneven.py:uneven")
    full, short = train_with(recipe, by_position, *settings, train=rows).metrics
    assert short["tokens"] * 4 == full["tokens"] * 3
    assert short["loss"] == pytest.approx(full["loss"])
    assert short["grad_norm"] == pytest.approx(full["grad_norm"], rel=1e-5)
    assert full["grad_norm"] > 0


def test_sampled_ids_are_trained_on_as_they_are(recipe, monkeypatch):
    """The tiny tokenizer's decoding drops special tokens, so a round trip would show."""
    sampled, trained, update = [], [], Trainer.forward_backward

    def reward(completion_ids, completions, **_):
        sampled.extend(map(tuple, completion_ids))
        return by_position(completions)

    def watched(trainer, episodes, *arguments, **options):
        trained.extend(s.tokens[s.targets[0] :] for e in episodes for s in e.sequences)
        return update(trainer, episodes, *arguments, **options)

    monkeypatch.setattr(Trainer, "forward_backward", watched)
    train_with(recipe, reward, "sampling.temperature=3")
    assert trained == sampled
    assert any({0, 1, 3} & set(tokens) for tokens in sampled)


def test_the_checkpoints_generation_defaults_do_not_apply_but_are_kept(recipe, model_folder):
    shutil.copytree(model_folder(), "narrow")
    Path("narrow/generation_config.json").write_text('{"top_k": 1, "repetition_penalty": 9.0}')
    burnish.train(recipe, ["model.name=narrow", "output=a"])
    burnish.train(recipe)
    assert outcome("a") == outcome("run")
    assert json.loads(Path("a/model/generation_config.json").read_text())["top_k"] == 1


def test_what_weakens_a_run_is_reported(recipe, caplog):
    rows = [{"prompt": "short"}, {"prompt": "long" * 9}]
    settings = [
        "train.max_length=20",
        "sampling.top_p=0.9",
        "train.tf32=true",
        "precision=bf16-pure",
    ]

    def reward(completions, **_):
        return [None] + [1.0] * (len(completions) - 1)

    data = {"train": rows, "eval": [rows[0], {"prompt": "new"}, {"prompt": "other"}]}
    result = train_with(recipe, reward, *settings, "optimizer.lr=1e-6", **data)
    for phrase in (
        "dropped 1 row as too long",
        "dropped 1 row as also in the training data",
        "biases the gradient",
        "acts only on CUDA",
        "round away",
        "1 responses got no score",
        "no group has had signal",
    ):
        assert phrase in caplog.text
    assert (
        json.loads(Path("run/manifest.json").read_text())["data"]["train"]["dropped"]["too long"]
        == 1
    )
    assert (result.metrics[0]["unscored"], result.metrics[0]["reward"]) == (1, 1.0)


def poison_steps(monkeypatch, steps):
    learn = policy_gradient.PolicyGradient.update_policy

    def poisoned(algorithm, batch):
        if batch.step in steps:
            batch["advantage"] = batch["advantage"].index_fill(0, torch.tensor(0), math.inf)
        return learn(algorithm, batch)

    monkeypatch.setattr(policy_gradient.PolicyGradient, "update_policy", poisoned)


def test_a_non_finite_step_is_skipped_and_reported(recipe, monkeypatch, caplog):
    poison_steps(monkeypatch, {2, 3, 5})
    metrics = burnish.train(recipe, ["train.steps=6"]).metrics
    assert [line["skipped"] for line in metrics] == [0, 1, 1, 0, 1, 0]
    assert metrics[1]["loss"] is None
    assert "Step 2 was not finite" in caplog.text


def test_several_in_a_row_stop_the_run_with_its_checkpoint_intact(recipe, monkeypatch):
    settings = ["train.steps=9", "train.save_every=1"]
    burnish.train(recipe, [*settings, "output=whole"])
    with monkeypatch.context() as patch:
        poison_steps(patch, range(3, 10))
        with pytest.raises(burnish.TrainingError, match=r"3 steps in a row.*step-2 is intact"):
            burnish.train(recipe, settings)
    assert json.loads(Path("run/manifest.json").read_text())["status"] == "failed"
    burnish.train(recipe, settings)
    assert outcome("run") == outcome("whole")


def test_weights_that_blow_up_stop_the_run(recipe):
    with pytest.raises(burnish.TrainingError, match=r"Lower optimizer\.lr"):
        burnish.train(recipe, ["optimizer.lr=1e30", "train.steps=9", "precision=fp16"])
    assert not Path("run/model").exists()


def test_the_command_line_and_the_run_folder(recipe, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hush-hush")
    Path("hush-hush.jsonl").write_text('{"question": "[red]1+1", "answer": 2}')
    settings = ["reward=[math, 'rewards.py:digits']", "data.eval=${env.MY_TOKEN}.jsonl"]
    run = command("train", recipe, *settings, "eval.every=2", "train.save_every=1")
    assert run.returncode == 0, run.stderr
    before, after, last = run.stdout.splitlines()
    assert before.startswith("Held-out accuracy before: ")
    assert "95% interval" in after
    assert last == "The model is in run/model"
    assert "step 4/4  reward" in run.stderr
    metrics = lines("run/metrics.jsonl")
    assert [line["step"] for line in metrics] == [1, 2, 3, 4]
    assert ["eval_accuracy" in line for line in metrics] == [False, True, False, True]
    promised = {"loss", "grad_norm", "lr", "tokens", "seconds", "reward", "response_length"}
    assert all(promised | {"reward_math", "reward_digits"} <= line.keys() for line in metrics)
    assert {"step", "prompt", "response", "reward"} <= lines("run/samples.jsonl")[0].keys()
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["step-3", "step-4"]
    resolved = Path("run/recipe.yaml").read_text()
    # This run has no router, best metric, other process, turns or server for these to act on.
    still_open = {line.split(":")[0].strip() for line in resolved.splitlines() if "auto" in line}
    layout = {"shard", "expert", "frozen_shards", "group", "cpu_offload", "offload_while_sampling"}
    servers = {"replicas", "tensor_parallel", "memory_share", "sleep", "sync"}
    assert still_open == {"router_replay", "goal", "lockstep", *layout, *servers}
    assert yaml.safe_load(resolved)["train"]["max_length"] == 512
    assert "hush-hush" not in resolved + run.stderr + Path("run/manifest.json").read_text()
    assert burnish.train("run/recipe.yaml").metrics == metrics


@pytest.mark.parametrize("lora", [False, True])
def test_plain_libraries_load_the_result_with_its_own_config_and_template(
    recipe, model_folder, lora
):
    settings = [f"model.name={model_folder('gpt2')}", "precision=bf16", "optimizer.lr=1e-5"]
    folder = burnish.train(recipe, settings + ["model.lora.rank=2"] * lora).model
    loader = peft.AutoPeftModelForCausalLM if lora else transformers.AutoModelForCausalLM
    assert lora or loader.from_pretrained(folder).dtype == torch.bfloat16
    model = loader.from_pretrained(folder, dtype=torch.float32)
    assert model.config.resid_pdrop == 0.1
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == tiny.TEMPLATE


def test_a_separate_tokenizer_is_used_and_saved(recipe):
    template = "{{ messages[0].content }}?"
    tiny.tokenizer(template).save_pretrained("words")
    result = burnish.train(recipe, ["model.tokenizer=words", "train.max_length=12"])
    assert transformers.AutoTokenizer.from_pretrained(result.model).chat_template == template


def test_a_dataset_from_python_and_warm_up_as_a_ratio(recipe):
    rows = datasets.Dataset.from_list([{"prompt": "a"}, {"prompt": "b"}])
    settings = ["optimizer.warmup_ratio=0.5", "optimizer.schedule=linear", "optimizer.lr=0.5"]
    metrics = train_with(recipe, by_position, *settings, train=rows).metrics
    assert [line["lr"] for line in metrics] == [0.25, 0.5, 0.5, 0.25]
