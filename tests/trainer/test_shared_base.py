"""Several adapters on one copy of the base, targets of one's own, and a step's settings."""

import gc

import pytest
import torch

import burnish
from burnish import Episode, InputError
from burnish.sampling import Adapter
from tests.helpers import reference

EPISODES = [Episode([*p, *r], [0] * len(p) + [0.1] * len(r)) for p, r in reference.random_pairs()]
CPU = {"device": "cpu", "precision": "fp32"}


def trained(trainer):
    return torch.cat([p.detach().flatten() for p in trainer.worker.optimizer.parameters.values()])


def tensor_bytes():
    gc.collect()
    tensors = (t for t in gc.get_objects() if type(t) in (torch.Tensor, torch.nn.Parameter))
    storages = (t.untyped_storage() for t in tensors if t.is_cpu and t.layout == torch.strided)
    return {storage.data_ptr(): storage.nbytes() for storage in storages}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("llama", {"precision": "bf16"}),
        ("llama", {"quantization": "nf4"}),
        ("qwen3_moe", {}),
        ("mxfp4", {}),
    ],
)
def test_adapters_that_take_turns_end_as_they_do_alone(model_folder, kind, settings):
    folder, settings = model_folder(kind), CPU | settings
    loras = [{"rank": 2}, {"rank": 5, "target_modules": ["q_proj", "lm_head"]}]
    base = burnish.SharedBase(folder, **settings)
    shared = [burnish.Trainer(base, lora=lora, seed=i) for i, lora in enumerate(loras)]
    alone = [burnish.Trainer(folder, lora=lora, seed=i, **settings) for i, lora in enumerate(loras)]
    for _ in range(2):
        for index, trainer in enumerate([*shared, *alone]):
            trainer.forward_backward(EPISODES[index % 2 :: 2])
        for trainer in (*shared, *alone):
            trainer.optim_step(1e-2)
    for ours, theirs in zip(shared, alone, strict=True):
        assert torch.equal(trained(ours), trained(theirs))
    samples = [
        t.sampler().sample([[5, 6]], seed=0, max_new_tokens=4) for t in (shared[0], alone[0])
    ]
    assert samples[0] == samples[1]

    before = tensor_bytes()
    another = burnish.Trainer(base, lora={"rank": 1})
    added = [size for address, size in tensor_bytes().items() if address not in before]
    gradients = another.worker.gradients.flat.nbytes
    assert sum(added) - gradients <= 6 * 4 * len(trained(another))


def test_a_shared_base_refuses_what_would_change_it(model_folder):
    base = burnish.SharedBase(model_folder(), **CPU)
    for options, message in [
        ({}, "a shared base is frozen"),
        ({"lora": {"bias": "all"}}, "biases are shared"),
        ({"lora": {}, "precision": "bf16"}, "precision: give it to the SharedBase"),
        ({"lora": {}, "parallel": {"offload_while_sampling": ["weights"]}}, "parallel"),
    ]:
        with pytest.raises(InputError, match=message):
            burnish.Trainer(base, **options)


def test_only_plain_adapters_can_share_a_batch(model_folder):
    def copied(kind, **lora):
        return Adapter.of_policy(
            burnish.Trainer(model_folder(kind), lora=lora, **CPU).worker.policy
        )

    assert len(copied("llama").layers) == 14
    assert copied("llama", dora=True) is copied("qwen3_moe") is None


def test_targets_need_not_be_the_next_inputs(model_folder):
    trainer = burnish.Trainer(model_folder(), **CPU)
    generator, inputs = torch.Generator().manual_seed(0), [5, 9, 7, 7, 20]
    targets = torch.randint(3, 8, (5, 3), generator=generator)  # Some rows repeat a target.
    weights = torch.randn(5, 3, generator=generator)
    episodes = [Episode.from_targets(inputs, targets, weights), Episode.from_targets([5], [30], 0)]
    result = trainer.forward_backward(episodes)
    model = reference.plain_model(model_folder(), trainer.worker.policy)
    table = model(torch.tensor([inputs])).logits[0].log_softmax(-1)
    (-(table.gather(1, targets) * weights).sum()).backward()
    expected = [table.gather(1, targets).flatten().float(), table[:1, 30].float()]
    torch.testing.assert_close(result.target_logprobs, expected)
    reference.assert_gradients_close(
        trainer.worker.gradients.by_name, reference.gradients_of(model)
    )
    with pytest.raises(InputError, match="target_logprobs"):
        trainer.logprobs(episodes)
    with pytest.raises(InputError, match="token id 999"):
        trainer.target_logprobs([Episode.from_targets([5], [999])])
    with pytest.raises(InputError, match=r"shape \[2\]"):
        Episode.from_targets([5], [6, 7])


def test_a_steps_settings_act_on_that_step_alone(model_folder):
    settings = {"betas": (0.5, 0.6), "eps": 1e-3, "weight_decay": 0.3, "max_grad_norm": None}
    given, built, usual = (
        burnish.Trainer(model_folder(), lora={}, optimizer=optimizer, **CPU)
        for optimizer in ({}, settings, {})
    )

    def step(trainer, **options):
        trainer.forward_backward(EPISODES)
        trainer.optim_step(1e-2, **options)
        return trained(trainer)

    for _ in range(2):
        assert torch.equal(step(given, **settings), step(built))
        assert not torch.equal(trained(given), step(usual))
    assert not torch.equal(step(given), step(built))
    with pytest.raises(InputError, match="no option rounding"):
        step(given, rounding="stochastic")
    with pytest.raises(InputError, match="eps"):
        step(given, eps=0)
