"""Expert parallelism, a sharded optimizer, and the weights that trainer and sampler share."""

import shutil
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers

import burnish
from burnish.models.moe import parallel
from burnish.trainer.parallel.sampling_copy import policy_for_sampling
from tests.helpers import frozen_models, gpu_ranks, layouts, reference, tiny
from tests.helpers.parallel_cases import ZERO, assert_like_one_process, case_folder, recipe_of
from tests.helpers.ranks import train_all
from tests.helpers.training import lines, outcome

pytestmark = pytest.mark.slow

CHECKPOINTED = {"gradient_checkpointing": True, "tiled_feed_forward": True}
LORA = {"lora": {"rank": 4}}
ALL = len(layouts.EPISODES)
# The processes, model, layout, trainer's options and number of episodes.
UPDATES = {
    "full": (2, "ergo", {"expert": 2, "shard": "full"}, {}, ALL),
    "idle-rank": (2, "idle", {"expert": 2, "shard": "none"}, CHECKPOINTED, ALL),
    "one-row": (2, "deepseek_v3", {"expert": 2, "shard": "optimizer"}, {}, 1),
    "adapter": (2, "idle", {"expert": 2, "shard": "full"}, LORA | CHECKPOINTED, ALL),
    "sequence": (2, "gpt_oss", {"expert": 2, "sequence": 2, "shard": "gradients"}, {}, ALL),
    "optimizer": (2, "gpt_oss", {"shard": "optimizer"}, {}, ALL),
    "4-idle": (4, "idle", {"expert": 4, "sequence": 2, "shard": "optimizer"}, {}, ALL),
    "4-full": (4, "idle", {"expert": 2, "shard": "full"}, CHECKPOINTED, ALL),
    "4-none": (4, "llama", {"expert": 2, "shard": "none"}, {}, ALL),
    "4-hybrid": (4, "llama", {"expert": 2, "shard": "hybrid", "group": 2}, {}, ALL),
    "4-optimizer": (4, "llama", {"expert": 2, "shard": "optimizer"}, CHECKPOINTED, ALL),
    "4-adapter": (4, "llama", {"expert": 2, "shard": "full"}, LORA, ALL),
}
SPLIT = "expert: 2, shard: optimizer"
RUNS = {
    "ppo": SPLIT,
    "replay": "expert: 2, shard: full",
    "experts": "expert: 2, shard: none",
    "packed": "expert: 2, shard: full",
    "nf4": "expert: 2, shard: none",
    "bf16": SPLIT,
    "bf16-pure": "shard: optimizer",
    "grpo": "shard: optimizer, offload_while_sampling: [reference, optimizer]",
    "ppo-lora": "shard: full, offload_while_sampling: weights",
}
DENSE_CRITIC = "method.critic.model=dense", "train.steps=1"
TRAFFIC = {
    "few": ({"shard": "optimizer"}, {"micro_batch_tokens": 64}),
    "many": ({"shard": "optimizer"}, {}),
    "split": ({"shard": "none", "expert": 2}, {}),
}
# The model, layout, trainer's options, and whether the trainer knows of its sampler in advance.
SAMPLERS = {
    "none": ("llama", {"shard": "none"}, LORA, False),
    "optimizer": ("llama", {"shard": "optimizer"}, LORA, False),
    "full": ("llama", {"shard": "full"}, LORA, True),
    "zero3": ("llama", {"strategy": "deepspeed", "stage": 3}, LORA, True),
    "late": ("llama", {"shard": "full"}, LORA, False),
    "late-zero3": ("llama", {"strategy": "deepspeed", "stage": 3}, LORA, False),
    "packed-none": ("mxfp4", {"shard": "none"}, LORA, False),
    "packed-full": ("mxfp4", {"shard": "full"}, LORA, True),
    "split": ("llama", {"shard": "none", "expert": 2}, {}, True),
    "refused": ("llama", {"shard": "none", "expert": 2}, LORA, False),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The usual cases, with four experts in each of their models."""
    with case_folder(tmp_path_factory.mktemp("layouts")) as path:
        for name, kind in {"llama": "qwen3_moe", "gpt_oss": "gpt_oss", "mxfp4": "mxfp4"}.items():
            shutil.rmtree(name)
            Path(name).mkdir()
            tiny.save_model(Path(name), kind, num_local_experts=4)
        idle = tiny.plain("gpt_oss")
        # No token chooses the second half of the first layer's experts, nor one of the next's.
        idle.model.layers[0].mlp.router.bias.data[2:] = -100
        idle.model.layers[1].mlp.router.bias.data[1] = -100
        idle.save_pretrained("idle")
        tiny.tokenizer().save_pretrained("idle")
        save_with_a_norm_for_each_expert("ergo")
        frozen_models.save_reward_model("dense", "odd-heads")
        yield path


def save_with_a_norm_for_each_expert(folder):
    sizes = {"first_dense_intermediate_size": 32, "moe_intermediate_size": 32, "hidden_size": 32}
    sizes |= {"shared_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.ErgoConfig(vocab_size=len(tiny.VOCABULARY), **sizes)
    torch.manual_seed(0)
    model = transformers.ErgoForCausalLM(config)
    model.model.layers[1].mlp.experts.post_expert_norm.weight.data.uniform_(0.5, 1.5)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)


def under(layout, case, output, *others, processes=2):
    return recipe_of(case, output, f"parallel={{processes: {processes}, {layout}}}", *others)


def updates(processes):
    return [
        partial(layouts.save_update, f"{name}.pt", *case)
        for name, (count, *case) in UPDATES.items()
        if count == processes
    ]


@pytest.fixture(scope="module")
def two_ranks(folder):
    recipes = [under(layout, case, f"two-{case}") for case, layout in RUNS.items()]
    recipes += [under(SPLIT, "bf16", "resumed", "train.steps=1"), under(SPLIT, "bf16", "resumed")]
    recipes += [under("expert: 2", "ppo", "two-dense", *DENSE_CRITIC)]
    others = updates(2)
    others += [
        partial(layouts.save_traffic, f"sent-{n}.pt", "llama", *c) for n, c in TRAFFIC.items()
    ]
    others += [partial(layouts.save_storages, f"held-{n}.pt", *c) for n, c in SAMPLERS.items()]
    rehearsed = [under(RUNS[case], case, f"gpu-{case}") for case in ("experts", "packed")]
    train_all(recipes, 2, [*others, partial(gpu_ranks.rehearse, rehearsed)], forked=True)


@pytest.fixture(scope="module")
def four_ranks(folder):
    first = under("expert: 2, shard: full", "sft", "from-four", "train.steps=1", processes=4)
    train_all([first], 4, updates(4), forked=True)


@pytest.mark.parametrize("name", UPDATES)
def test_the_gradient_is_that_of_plain_transformers(request, name):
    processes, folder, layout, options, episodes = UPDATES[name]
    request.getfixturevalue("two_ranks" if processes == 2 else "four_ranks")
    seen, model = torch.load(f"{name}.pt"), reference.plain_model(folder)
    if "lora" in options:
        policy, _ = tiny.load(folder, **LORA)
        model = peft.get_peft_model(model, policy.model.active_peft_config).double()
        assert any("experts" in weight for weight in seen["weights"])
    for weight, values in seen["weights"].items():
        model.get_parameter(weight.removeprefix("model.")).data.copy_(values)
    (-torch.cat(reference.logprobs(model, layouts.PAIRS[:episodes])).sum() / 20).backward()
    expected = reference.gradients_of(model)
    reference.assert_gradients_close(seen["gradient"], expected)
    norm = torch.cat([gradient.flatten() for gradient in expected.values()]).norm()
    assert seen["norm"] == pytest.approx(norm.item(), rel=1e-4)
    if folder == "idle" and "lora" not in options:
        assert not seen["gradient"]["model.model.layers.0.mlp.experts.down_proj"][2:].any()
    stack = next(weight for weight in seen["held"] if weight.endswith("down_proj"))
    parts = layout.get("expert", 1) if layout["shard"] in ("none", "hybrid") else processes
    whole = model.get_parameter(stack.removeprefix("model.")).numel()
    held, updated = seen["held"][stack]
    assert held == whole // (parts if "expert" in layout else 1)
    assert updated == (0 if "lora" in options else whole // parts)


@pytest.mark.parametrize("case", RUNS)
def test_runs_equal_those_of_one_process(two_ranks, case):
    assert_like_one_process(case, f"two-{case}")


@pytest.mark.parametrize("case", ["experts", "packed"])
def test_a_gpus_grouped_products_work_on_split_experts(two_ranks, case):
    assert_like_one_process(case, f"gpu-{case}")


def test_a_dense_critic_trains_beside_split_experts(two_ranks):
    assert not Path("two-dense.error").exists(), Path("two-dense.error").read_text()
    (alone,) = burnish.train(recipe_of("ppo", "one-dense", *DENSE_CRITIC)).metrics
    (ours,) = lines("two-dense/metrics.jsonl")
    for key in ("grad_norm", "critic_loss", "critic_grad_norm"):
        assert ours[key] == pytest.approx(alone[key], rel=1e-4), key


def test_a_resume_on_the_same_ranks_is_exact(two_ranks):
    assert outcome("resumed") == outcome("two-bf16")


def test_split_and_sharded_experts_resume_in_one_process(four_ranks):
    burnish.train(recipe_of("sft", "from-four"))
    assert_like_one_process("sft", "from-four")


def test_a_token_goes_to_a_rank_once(monkeypatch):
    """Both ranks have the same tokens here, so each receives twice what it sends to itself."""
    ids, weights = torch.tensor([[0, 1], [1, 2], [3, 2]]), torch.rand(3, 2)
    counts = []

    def exchange(tensors, group, sent, received):
        counts.append(sent)
        return [torch.cat([rows[: sent[0]]] * 2)[: sum(received)] for rows in tensors]

    monkeypatch.setattr(parallel, "_all_to_all", exchange)
    group = parallel.ExpertGroup(None, rank=0, size=2, count=2)
    found = group.forward(
        lambda rows, ids: rows * (1 + ids[:, None]), torch.ones(3, 1), ids, weights
    )
    assert counts[1:] == [[2, 2]] * 2
    assert found[0].item() == pytest.approx((weights[0, 0] + 2 * weights[0, 1]).item())


def test_a_sharded_optimizer_sends_the_model_once_whatever_the_micro_batches(two_ranks):
    few, many = (torch.load(f"sent-{n}.pt") for n in ("few", "many"))
    size = sum(weight.nbytes for weight in tiny.plain("llama").parameters())
    assert few == many == {"reduce_scatter_tensor": size, "all_gather_into_tensor": size // 2}


def test_split_experts_are_never_sent(two_ranks):
    sent, weights = torch.load("sent-split.pt"), tiny.plain("llama").named_parameters()
    others = sum(weight.nbytes for name, weight in weights if ".experts." not in name)
    assert sent.keys() == {"alltoall_base", "allreduce"}
    assert sent["allreduce"] == pytest.approx(others, rel=0.25)  # The buffer pads each weight.


@pytest.mark.parametrize("name", [name for name in SAMPLERS if name != "refused"])
def test_the_sampler_follows_the_trainer(two_ranks, name):
    seen = torch.load(f"held-{name}.pt")
    torch.testing.assert_close(seen["sampled"], seen["scored"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "alone", "copies"),
    [
        ("optimizer", "none", 1),
        ("full", "none", 1.5),
        ("zero3", "none", 1.5),
        ("late", "none", 1.5),
        ("late-zero3", "none", 1.5),
        ("packed-full", "packed-none", 1.5),
    ],
)
def test_frozen_weights_are_held_once(two_ranks, name, alone, copies):
    seen, once = (torch.load(f"held-{layout}.pt") for layout in (name, alone))
    assert seen["frozen"] == once["frozen"]
    assert once["trained"] <= seen["trained"] <= copies * once["trained"]
    if alone == "none":
        assert once["frozen"] == sum(weight.nbytes for weight in tiny.plain("llama").parameters())


def test_weights_that_the_sampler_reads_are_never_offloaded(folder):
    """With one process on each node, `hybrid` may offload weights, but shards none."""
    trainer = burnish.Trainer("llama", parallel={"offload_while_sampling": "weights"}, device="cpu")
    trainer.worker.offload()
    policy = policy_for_sampling(trainer.worker)
    trainer.worker.offload()
    assert all(weight.untyped_storage().nbytes() for weight in policy.parameters())


def test_the_local_engine_is_refused_for_split_frozen_experts(two_ranks):
    assert "needs all experts on every process" in torch.load("held-refused.pt")["error"]


@pytest.mark.parametrize(
    ("case", "layout", "message"),
    [
        ("unpacked", "processes: 2, expert: 2", "has no experts"),
        ("sft", "processes: 3, expert: 3", "3 does not divide the 4 experts"),
        ("sft", "processes: 3, expert: 2", r"must divide processes"),
        ("sft", "processes: 8, expert: 2, shard: full", "cannot be sharded evenly over 4"),
        ("sft", f"processes: 2, expert: 2, {ZERO}: 2", "expert needs strategy: fsdp"),
    ],
)
def test_plan_refuses_experts_that_cannot_be_split(folder, case, layout, message):
    with pytest.raises(burnish.InputError, match=message):
        burnish.plan(recipe_of(case, "refused", f"parallel={{{layout}}}"))
