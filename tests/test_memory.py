"""What `plan` predicts, and what `train` does about it. `make bench-memory` checks its accuracy."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import burnish
from burnish.learner import Learner
from burnish.model import Policy
from burnish.objectives import cross_entropy
from burnish.recipe.schema import Optimizer
from burnish.sampling import LocalSampler, Request, SamplingSettings
from tests import reference, tiny
from tests.running import command, write_rows
from tests.test_adapters import EPISODES, gradients

GIB = 2**30
EIGHT_B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


def without_weights(config):
    config.save_pretrained("large")
    tiny.tokenizer().save_pretrained("large")
    write_rows("long.jsonl", [{"text": "a" * 1023}])
    return ["model.name=large", "data.train=long.jsonl", "precision=bf16"]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "bf16-pure"])
@pytest.mark.parametrize(
    ("kind", "lora"),
    [("llama", None), ("gpt2", {}), ("mxfp4", {"target_parameters": ["down_proj"]})],
)
def test_the_static_parts_are_what_a_learner_holds(offline, model_folder, kind, lora, precision):
    report = burnish.plan(
        offline("sft", kind), [f"model.lora={json.dumps(lora)}", f"precision={precision}"]
    )
    policy, masters = tiny.load(model_folder(kind), precision, lora=lora)
    learner = Learner(policy, masters, Optimizer(), 64)
    held = {
        "weights": [*policy.parameters(), *(b for b in policy.buffers() if b.dtype == torch.uint8)],
        "gradients": learner.gradients.by_name.values(),
        "optimizer": [*masters.values(), *learner.optimizer.moments.values()],
    }
    for part, tensors in held.items():
        assert report.memory[part] == sum(tensor.nbytes for tensor in tensors), part


def test_the_disk_is_predicted(offline):
    settings = ["train.save_every=2", "train.keep_checkpoints=all"]
    burnish.train(offline(), settings)
    used = sum(path.stat().st_size for path in Path("run").rglob("*.safetensors"))
    assert burnish.plan(offline(), settings).disk_bytes == pytest.approx(used, rel=0.02)


def test_gpt_oss_20b_fits_a_24_gb_card_only_while_packed(offline):
    config = transformers.GptOssConfig(num_hidden_layers=24, num_local_experts=32)
    config.quantization_config = {"quant_method": "mxfp4"}
    offline()
    settings = [
        *without_weights(config),
        "data={train: long.jsonl}",
        "eval={}",
        "device=cuda",
        "train.max_memory=24GB",
    ]
    report = json.loads(command("plan", "gpt-oss-20b-reasoning", *settings, "--json").stdout)
    assert report["fits"] and 13.7e9 < report["memory"]["weights"] < 13.9e9 < report["peak_bytes"]
    assert report["memory"]["gradients"] == 4 * 7_520_256
    expanded = burnish.plan("gpt-oss-20b-reasoning", [*settings, "model.quantization=none"])
    assert expanded.peak_bytes > 41e9 and "model.quantization=mxfp4" in expanded.advice[1]


def test_following_the_advice_makes_a_run_fit(offline):
    settings = [
        *without_weights(transformers.LlamaConfig(**EIGHT_B)),
        "device=cuda",
        "train.max_memory=12GiB",
    ]
    report = burnish.plan(offline(), [*settings, "train.gradient_checkpointing=false"])
    changes = [line.split()[1].rstrip(",") for line in report.advice[1:]]
    assert (
        not report.fits and "model.lora.rank=16" in changes and "model.quantization=nf4" in changes
    )
    followed = burnish.plan(offline(), [*settings, "train.gradient_checkpointing=false", *changes])
    assert followed.fits and f"{followed.peak_bytes / GIB:.2f} GiB" in report.advice[-1]


def test_less_memory_means_smaller_micro_batches_and_then_checkpointing(offline):
    settings = [
        *without_weights(transformers.LlamaConfig(**EIGHT_B)),
        "device=cuda",
        "model.lora={}",
        "train.batch_size=64",
    ]
    reports = [
        burnish.plan(offline(), [*settings, f"train.max_memory={n}GiB"]) for n in (200, 40, 20)
    ]
    chosen = [report.recipe["train"] for report in reports]
    assert all(report.fits for report in reports)
    assert chosen[0]["micro_batch_tokens"] > chosen[1]["micro_batch_tokens"]
    assert [train["gradient_checkpointing"] for train in chosen] == [False, False, True]


def test_a_run_that_cannot_fit_is_refused_before_any_weights_are_read(offline):
    settings = [*without_weights(transformers.LlamaConfig(**EIGHT_B)), "train.max_memory=20GiB"]
    with pytest.raises(
        burnish.InputError, match=r"needs about 1\d\d.* allows 20.00 GiB.\n  Set model.lora"
    ):
        burnish.train(offline(), settings)
    assert not Path("run").exists()


def test_running_out_of_memory_redoes_the_update_in_smaller_pieces(
    model_folder, monkeypatch, caplog
):
    policy, _ = tiny.load(model_folder())
    expected, read, calls = {k: g.clone() for k, g in gradients(policy).items()}, Policy.read, []

    def cramped(self, tree, *arguments):
        calls.append(len(tree))
        if len(calls) == 2:
            raise torch.OutOfMemoryError
        return read(self, tree, *arguments)

    monkeypatch.setattr(Policy, "read", cramped)
    learner = Learner(policy, {}, Optimizer(), 40)
    learner.accumulate(EPISODES, cross_entropy)
    reference.assert_gradients_close(learner.gradients.by_name, expected)
    assert "micro-batches of 20 tokens" in caplog.text


def test_running_out_of_memory_samples_the_same_with_fewer_slots(model_folder, monkeypatch):
    policy, _ = tiny.load(model_folder())
    sampler, logits = LocalSampler(policy, 8, 64), Policy.logits

    def cramped(self, hidden):
        if len(hidden) > 2:
            raise torch.OutOfMemoryError
        return logits(self, hidden)

    def tokens():
        with sampler.serving(0) as sample:
            return [
                r.tokens for r in sample([Request((1, 5), tuple(range(8)))], SamplingSettings(5))[0]
            ]

    expected = tokens()
    monkeypatch.setattr(Policy, "logits", cramped)
    assert tokens() == expected and sampler.slots == 2


def test_a_size_set_back_to_auto_is_chosen_anew_and_a_showcase_may_be_added(offline):
    burnish.train(offline(), ["train.micro_batch_tokens=7"])
    burnish.train(offline(), ["showcase.prompts=[hi]", "sampling.max_new_tokens=2"])
    assert burnish.load_recipe("run/recipe.yaml").train.micro_batch_tokens > 7
    assert json.loads(Path("run/showcase.jsonl").read_text())["prompt"] == "hi"
