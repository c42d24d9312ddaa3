"""KTO, ORPO and SimPO, against their papers' formulas in float64 and against TRL's trainers."""

from pathlib import Path

import datasets
import pytest
import torch
import torch.nn.functional as F

import burnish
from burnish.algorithms.common.offline import OfflineAlgorithm
from tests.helpers import reference, tiny
from tests.helpers.ranks import train_all
from tests.helpers.training import interrupt_at, lines, outcome, write_rows

NAMES = ["kto", "orpo", "simpo"]
PAIRS = [
    {"prompt": f"row {n}:", "chosen": " yes" * (1 + n % 3), "rejected": f" no {n * 77}"}
    for n in range(4)
]
LABELED = [
    {
        "prompt": row["prompt"],
        "completion": row["chosen" if n % 3 else "rejected"],
        "label": n % 3 > 0,
    }
    for n, row in enumerate(PAIRS)
]
KTO = ["method.beta=0.3", "method.desirable_weight=1.5", "method.undesirable_weight=0.7"]


def sums_and_lengths(model, pairs):
    tokenizer = tiny.tokenizer()
    ids = [
        (tokenizer.encode(prompt), [*tokenizer.encode(text, add_special_tokens=False), tiny.EOS])
        for prompt, text in pairs
    ]
    rows = reference.logprobs(model, ids)
    return torch.stack([row.sum() for row in rows]), torch.tensor([len(row) for row in rows])


def mean_logprobs(model, side):
    sums, lengths = sums_and_lengths(model, [(row["prompt"], row[side]) for row in PAIRS])
    return sums / lengths


def orpo(model, start):
    chosen, rejected = (mean_logprobs(model, side).exp() for side in ("chosen", "rejected"))
    odds_ratio = (chosen / (1 - chosen)) / (rejected / (1 - rejected))
    return (-chosen.log() - 0.1 * F.logsigmoid(odds_ratio.log())).mean()


def simpo(model, start):
    chosen, rejected = (mean_logprobs(model, side) for side in ("chosen", "rejected"))
    return -F.logsigmoid(2.0 * chosen - 2.0 * rejected - 0.5).mean()


def kto(model, start):
    def log_ratios(pairs):
        return sums_and_lengths(model, pairs)[0] - sums_and_lengths(start, pairs)[0].detach()

    prompts, completions = ([row[key] for row in LABELED] for key in ("prompt", "completion"))
    rewards = log_ratios(list(zip(prompts, completions, strict=True)))
    shifted = list(zip(prompts, completions[-1:] + completions[:-1], strict=True))
    z0 = log_ratios(shifted).mean().clamp(min=0).detach()
    assert z0 > 0.1
    losses = [
        1.5 * (1 - (0.3 * (r - z0)).sigmoid())
        if row["label"]
        else 0.7 * (1 - (0.3 * (z0 - r)).sigmoid())
        for r, row in zip(rewards, LABELED, strict=True)
    ]
    return torch.stack(losses).mean()


def second_step(offline, name, *settings):
    """Return the metrics of step 2, and the model before it. Every step has all four rows."""
    write_rows("rows.jsonl", LABELED if name == "kto" else PAIRS)
    common = ["data.train=rows.jsonl", "data.shuffle=false", "model.chat_template=none"]
    common += ["train.steps=2", "train.keep_steps=[1]", *(KTO if name == "kto" else [])]
    return burnish.train(offline(name), [*common, *settings]).metrics[1], "run/checkpoints/step-1"


@pytest.mark.parametrize("budget", [1, 999])
@pytest.mark.parametrize("formula", [kto, orpo, simpo])
def test_the_loss_and_gradient_are_the_papers(offline, model_folder, formula, budget):
    line, folder = second_step(offline, formula.__name__, f"train.micro_batch_tokens={budget}")
    model = reference.plain_model(folder)
    (loss := formula(model, reference.plain_model(model_folder()))).backward()
    norm = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm()
    assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)


def trl_loss(trainer):
    batch = trainer.data_collator([*trainer.train_dataset])
    return trainer.compute_loss(trainer.model, batch).item()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NAMES)
def test_the_loss_is_trls(offline, model_folder, name):
    from trl import KTOConfig, KTOTrainer
    from trl.experimental.cpo import CPOConfig, CPOTrainer
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    line, folder = second_step(offline, name, *["method.sft_average=token"] * (name == "orpo"))
    options = {"output_dir": "trl", "use_cpu": True, "bf16": False, "report_to": []}
    options |= {"per_device_train_batch_size": 4, "gradient_checkpointing": False}
    rows = datasets.Dataset.from_list(LABELED[::-1] if name == "kto" else PAIRS)
    given = {
        "model": tiny.plain(folder),
        "processing_class": tiny.tokenizer(),
        "train_dataset": rows,
    }
    expected = line["loss"]
    if name == "kto":
        config = KTOConfig(beta=0.3, desirable_weight=1.5, undesirable_weight=0.7, **options)
        trainer = KTOTrainer(ref_model=tiny.plain(model_folder()), args=config, **given)
        # Its shuffle reverses four rows, and their order decides which responses are mismatched.
        assert [*trainer.train_dataset["prompt"]] == [row["prompt"] for row in LABELED]
    elif name == "simpo":
        config = CPOConfig(loss_type="simpo", cpo_alpha=0.0, beta=2.0, simpo_gamma=0.5, **options)
        trainer = CPOTrainer(args=config, **given)
    else:
        trainer = ORPOTrainer(args=ORPOConfig(beta=0.1, **options), **given)
        # TRL's SFT term also covers the prompt, which the paper's does not.
        model, tokenizer = reference.plain_model(folder), tiny.tokenizer()
        sums, lengths = sums_and_lengths(model, [(row["prompt"], row["chosen"]) for row in PAIRS])
        ids = [[*tokenizer.encode(row["prompt"] + row["chosen"]), tiny.EOS] for row in PAIRS]
        whole = torch.cat(reference.logprobs(model, [(row[:1], row[1:]) for row in ids]))
        expected += (sums.sum() / lengths.sum() - whole.mean()).item()
    assert trl_loss(trainer) == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_it_learns_resumes_bit_for_bit_and_is_reported(offline, monkeypatch, name):
    recipe, settings = offline(name), ["data.eval_ratio=0.2", "train.steps=8"]
    settings += ["model.lora={}", "optimizer.lr=1e-2"] * (name == "kto")
    result = burnish.train(recipe, [*settings, "output=straight"])
    first, last = result.metrics[0], result.metrics[-1]
    assert last["eval_loss"] < first["eval_before_loss"] and last["eval_margin_low"] > 0
    assert last["eval_accuracy"] == 1 and "Held-out accuracy after" in result.summary()
    interrupt_at(monkeypatch, OfflineAlgorithm, "step", 3)
    with pytest.raises(burnish.Interrupted):
        burnish.train(recipe, settings)
    burnish.train(recipe, settings)
    assert outcome("run") == outcome("straight")
    burnish.report("run", "report.html")
    assert name in Path("report.html").read_text().lower()


@pytest.mark.slow
def test_two_processes_train_as_one_does(offline):
    settings = ["data.eval_ratio=0.2", "optimizer.eps=1e-3"]
    sharded = [*settings, "parallel.shard=full"]
    train_all([burnish.load_recipe(offline(n), [*sharded, f"output={n}2"]) for n in NAMES], 2)
    for name in NAMES:
        alone = burnish.train(offline(name), [*settings, f"output={name}"]).metrics[-1]
        for key in ("loss", "grad_norm", "eval_loss"):
            assert lines(f"{name}2/metrics.jsonl")[-1][key] == pytest.approx(alone[key], rel=1e-3)


@pytest.mark.slow
def test_kto_learns_from_a_spreadsheet_without_pairs(offline):
    votes = [("yes yes", "TRUE")] * 3 + [("no 77", "FALSE")]
    rows = [f"row {n};{votes[n % 4][0]};{votes[n % 4][1]}" for n in range(80)]
    Path("votes.csv").write_text("\r\n".join(["Prompt;Completion;Label", *rows]), "utf-8-sig")
    settings = ["data.train=votes.csv", "data.eval_ratio=0.25", "train.steps=6"]
    plan = burnish.plan(offline("kto"), settings, samples=20)
    assert {row[0]["label"] for row in plan.samples} == {"desirable", "undesirable"}
    first, *_, last = burnish.train(offline("kto"), settings).metrics
    assert (first["eval_before_accuracy"], last["eval_accuracy"]) == (0.5, 1)


@pytest.mark.slow
def test_kto_weighs_rare_desirable_responses_up_unless_told_otherwise(offline):
    rows = [{"prompt": f"row {n}", "completion": "yes", "label": n == 0} for n in range(4)]
    settings = [f"data.train={write_rows('rare.jsonl', rows)}", "train.steps=1"]
    # At the start each row's loss is half its weight: one desirable row weighs 4/3 of three others.
    assert burnish.train(offline("kto"), settings).metrics[0]["loss"] == pytest.approx(7 / 8)
    assert not burnish.plan(offline("kto"), settings).warnings
    (warning,) = burnish.plan(offline("kto"), [*settings, "method.desirable_weight=1"]).warnings
    assert "3 undesirable responses outweigh the 1" in warning


def test_kto_needs_two_rows_in_a_batch(offline):
    with pytest.raises(burnish.InputError, match="so it needs 2"):
        burnish.load_recipe(offline("kto"), ["train.batch_size=1"])
