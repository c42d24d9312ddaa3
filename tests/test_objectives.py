import json
import math

import pytest
import torch

from burnish.objectives import (
    ClippedPolicyLoss,
    group_advantages,
    has_signal,
    loss_weights,
    overlong_penalties,
)


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def assert_near(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual.double(), tensor(expected), atol=tolerance, rtol=0)


@pytest.fixture
def vector(shared):
    examples = json.loads(shared("reference/rl-vectors.json").read_text())["examples"]
    return lambda name: next((e["inputs"], e["outputs"]) for e in examples if e["id"] == name)


def test_group_advantages_match_the_worked_examples(vector):
    inputs, outputs = vector("group_norm")
    assert_near(group_advantages(tensor(inputs["rewards"])), outputs["verl_easyr1"])
    assert_near(group_advantages(tensor(inputs["rewards"]), False), outputs["no_std_dr_grpo"])
    inputs, outputs = vector("group_norm_edge")
    assert_near(group_advantages(tensor(inputs["near_tie"])), outputs["near_tie_verl_easyr1"])
    assert_near(group_advantages(tensor(inputs["constant"])), outputs["constant"])


def test_the_length_penalty_matches_the_worked_example(vector):
    given, outputs = vector("overlong_penalty")
    lengths = torch.tensor(given["lengths"])
    penalties = overlong_penalties(lengths, given["max_len"], given["buffer"], given["factor"])
    assert_near(penalties, outputs["lightrft_verl"])


@pytest.mark.parametrize("name", ["ppo_clip", "ppo_clip_higher_dual"])
def test_clipped_losses_and_gradients_match_the_worked_examples(vector, name):
    given, outputs = vector(name)
    low, high = given.get("low", given.get("eps")), given.get("high", given.get("eps"))
    objective = ClippedPolicyLoss(low, high, given.get("c"))
    log_ratio, advantage = tensor(given["ratio"]).log().requires_grad_(), tensor(given["advantage"])
    losses = objective.per_token(log_ratio, advantage)
    assert_near(losses, outputs["token_loss"])
    assert_near(*torch.autograd.grad(losses.sum(), log_ratio), outputs["grad"])
    assert objective.binds(log_ratio, advantage).tolist() == [g == 0 for g in outputs["grad"]]


def test_averages_match_the_worked_example(vector):
    given, outputs = vector("loss_aggregation")
    mask = tensor(given["mask"])
    sums = (tensor(given["token_loss"]) * mask).sum(1)
    assert_near(sums @ loss_weights(mask.sum(1), "token"), outputs["token_mean"])
    assert_near(sums @ loss_weights(mask.sum(1), "sequence"), outputs["seq_mean_token_mean"])


def test_the_denominator_is_the_whole_updates():
    sums, lengths = tensor([4, 3]), torch.tensor([1, 3])
    assert sums @ loss_weights(lengths, "token") == 1.75
    assert sums @ loss_weights(lengths, "sequence") == 2.5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_a_constant_group_has_exactly_no_advantage(dtype):
    assert group_advantages(torch.full((2, 7), 0.3, dtype=dtype)).eq(0).all()


def test_close_half_precision_rewards_are_not_skewed():
    rewards = torch.tensor([2, 2, 2.015625], dtype=torch.bfloat16)
    assert_near(group_advantages(rewards), [-0.577, -0.577, 1.155], 1e-3)


def test_an_unscored_response_is_left_out_of_the_baseline():
    rewards = tensor([[-1, -3, math.nan], [math.nan, 5, math.nan], [math.nan] * 3])
    assert_near(group_advantages(rewards, normalise=False), [[1, -1, 0], [0] * 3, [0] * 3])
    assert_near(group_advantages(rewards)[0], [0.5**0.5, -(0.5**0.5), 0])
    assert has_signal(rewards).tolist() == [True, False, False]


def test_a_huge_ratio_gives_a_finite_gradient():
    log_ratio = torch.tensor([119.0, 119.0], requires_grad=True)
    ClippedPolicyLoss(0.2, 0.2, None).per_token(log_ratio, torch.tensor([1, -1.0])).sum().backward()
    assert log_ratio.grad.isfinite().all()
