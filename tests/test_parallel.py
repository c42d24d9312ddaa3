"""The contract of every strategy: real processes give what one process gives."""

import json
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import burnish
from tests import pictures, reference, tiny
from tests.conftest import REWARDS
from tests.ranks import moments_in, train_all
from tests.running import lines, outcome, write_rows

RL = ["data.train=prompts.jsonl", "reward=rewards.py:digits", "sampling.max_new_tokens=6"]
RL += ["method.group_size=4", "train.batch_size=3"]
LORA = ["model.lora.rank=2", "optimizer.lr=1e-2"]
CASES = {
    # With 8 tokens a micro-batch and three rows a step, one rank has more passes than the other.
    "sft": ["method.name=sft", "train.batch_size=3", "train.micro_batch_tokens=8"],
    "one-row": ["method.name=sft", "train.batch_size=1", "train.gradient_checkpointing=true"],
    "dpo": [
        "method.name=dpo",
        *LORA,
        "data.eval_ratio=0.2",
        "eval={every: 1, best: eval_loss, goal: max}",
    ],
    "reward": ["method.name=reward"],
    "showcase": ["method.name=sft", "showcase.prompts=[hi, there]", "sampling.max_new_tokens=4"],
    "grpo": ["method.name=grpo", *RL, "method.kl.coef=0.1", "method.entropy_bonus=0.1"],
    "ppo": ["method.name=ppo", *RL, "method.updates=2", "method.kl.where=reward"],
    "ppo-lora": ["method.name=ppo", *RL, *LORA, "method.pretrain.data=pairs.jsonl"],
    "distill": [
        "method.name=distill",
        *RL,
        "method.teacher=odd-heads",
        "method.loss=gspo",
        "method.epochs=2",
    ],
    "odd-heads": ["method.name=dpo", "model.name=odd-heads"],
    "experts": ["method.name=sft", "model.name=gpt_oss", "model.router_loss=0.1"],
    "packed": [
        "method.name=sft",
        "model.name=mxfp4",
        *LORA,
        "model.lora.target_parameters=[down_proj]",
    ],
    "nf4": ["method.name=sft", *LORA, "model.quantization=nf4"],
    "recurrent": ["method.name=dpo", "model.name=lfm2", "train.batch_size=3"],
    "images": [
        "method.name=sft",
        "model.name=idefics3",
        "data.train=mixed.jsonl",
        "train.batch_size=2",
    ],
    "bf16": ["method.name=grpo", *RL, "precision=bf16"],
    "bf16-pure": ["method.name=sft", "precision=bf16-pure"],
    "fp16": ["method.name=sft", "precision=fp16", *LORA],
}
MAIN = ["sft", "one-row", "dpo", "grpo", "ppo"]
STRATEGIES = {
    "full": ("{}", list(CASES)),
    "gradients": ("{shard: gradients, cpu_offload: true}", ["sft", "grpo"]),
    "none": ("{shard: none}", ["sft", "dpo", "ppo", "images", "bf16"]),
    "ulysses": ("{sequence: 2}", [*MAIN, "odd-heads", "experts"]),
    "ulysses-whole": ("{sequence: 2, shard: none}", ["grpo"]),
}
RUNS = [(strategy, case) for strategy, (_, cases) in STRATEGIES.items() for case in cases]
BASE = {
    "model": {"name": "llama"},
    "data": {"train": "pairs.jsonl", "shuffle": False},
    "train": {"steps": 2, "batch_size": 4, "save_every": 1},
    "optimizer": {"lr": 1e-3, "eps": 1e-3},
    "device": "cpu",
    "precision": "fp32",
}


def recipe_of(case, output, *others):
    return burnish.load_recipe(BASE, [*CASES[case], f"output={output}", *others])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):

    with chdir(path := tmp_path_factory.mktemp("parallel")):
        for kind in ("llama", "gpt_oss", "mxfp4", "lfm2"):
            Path(kind).mkdir()
            tiny.save_model(Path(kind), kind)
        tiny.save_model(
            "odd-heads", "qwen2", hidden_size=72, num_attention_heads=9, num_key_value_heads=3
        )
        pictures.save_model(Path("idefics3"), "idefics3")
        pictures.noise(0).save("noise.png")
        shown = {"prompt": "<image>what?", "images": ["noise.png"], "completion": "noise"}
        write_rows("mixed.jsonl", [shown, {"prompt": "and?", "completion": "text"}])
        rows = [
            {"prompt": f"row {n}", "chosen": "yes" + " yes" * (n % 3), "rejected": f"no {n * 7}"}
            for n in range(20)
        ]
        write_rows("pairs.jsonl", rows)
        write_rows("prompts.jsonl", [{"prompt": row["prompt"]} for row in rows])
        Path("rewards.py").write_text(REWARDS)
        yield path


@pytest.fixture(scope="module")
def two_ranks(folder):
    recipes = [
        recipe_of(c, f"{s}-{c}", f"parallel={STRATEGIES[s][0]}", "parallel.processes=2")
        for s, c in RUNS
    ]
    recipes += [recipe_of("ppo", "resumed", "train.steps=1")]
    burnish.train(recipe_of("ppo", "from-one", "train.steps=1"))
    recipes += [recipe_of("ppo", output) for output in ("resumed", "from-one")]
    recipes += [recipe_of("ppo", "to-one", "train.steps=1")]
    train_all(recipes, 2)


def assert_like_one_process(case, output):
    assert not Path(f"{output}.error").exists(), Path(f"{output}.error").read_text()
    expected, tolerance = f"one-{case}", 1e-4 if "16" not in case else 0.05
    metrics = burnish.train(recipe_of(case, expected)).metrics
    for ours, theirs in zip(lines(f"{output}/metrics.jsonl"), metrics, strict=True):
        keys = {"loss", "grad_norm", "critic_loss", "kl", "eval_loss", "router_loss", "best_step"}
        for key in keys & theirs.keys() if ours["step"] == 1 or "16" not in case else ():
            assert ours[key] == pytest.approx(theirs[key], rel=tolerance, abs=tolerance / 10), key
    for part in ("", "/critic")[: 1 + ("ppo" in case)]:
        first, own = (f"{run}/checkpoints/step-1{part}" for run in (expected, output))
        reference.assert_gradients_close(
            moments_in(own, first), moments_in(first, first), tolerance
        )
    ours, theirs = (
        load_file(next(Path(run, "model").glob("*.safetensors"))) for run in (output, expected)
    )
    torch.testing.assert_close(ours, theirs, atol=tolerance / 10, rtol=tolerance)


@pytest.mark.parametrize(("strategy", "case"), RUNS)
def test_two_ranks_equal_one(two_ranks, strategy, case):
    assert_like_one_process(case, f"{strategy}-{case}")


def test_the_ranks_show_what_one_process_shows(two_ranks):
    burnish.train(recipe_of("showcase", "one-showcase"))
    assert lines("full-showcase/showcase.jsonl") == lines("one-showcase/showcase.jsonl") != []


def test_a_resume_on_the_same_ranks_is_exact(two_ranks):
    assert outcome("resumed") == outcome("full-ppo")


def test_a_checkpoint_resumes_at_another_count(two_ranks):
    shards = json.loads(Path("to-one/checkpoints/step-1/state.json").read_text())["files"]
    assert {"optimizer.0.safetensors", "critic/optimizer.1.safetensors"} <= shards.keys()
    burnish.train(recipe_of("ppo", "to-one"))
    for output in ("to-one", "from-one"):
        assert_like_one_process("ppo", output)


def test_four_ranks_combine_sharding_and_ulysses(folder):
    layouts = {"sharded": "{sequence: 2", "hybrid": "{sequence: 2, shard: hybrid, group: 2"}
    runs = [
        (f"{name}-{case}", case, layout)
        for name, layout in layouts.items()
        for case in ("odd-heads", "grpo")
    ]
    train_all(
        [
            recipe_of(case, output, f"parallel={layout}, processes: 4}}")
            for output, case, layout in runs
        ],
        4,
    )
    for output, case, _ in runs:
        assert_like_one_process(case, output)


@pytest.mark.parametrize(
    ("case", "reason"), [("images", "has images"), ("recurrent", "layers other")]
)
def test_plan_refuses_ulysses_where_it_cannot_work(folder, case, reason):
    with pytest.raises(burnish.InputError, match=rf"parallel\.sequence: .*{reason}"):
        burnish.plan(recipe_of(case, "refused", "parallel={processes: 2, sequence: 2}"))
