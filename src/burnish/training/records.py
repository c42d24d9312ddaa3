"""A step's line in metrics.jsonl, and its lines in samples.jsonl."""

import math
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any

import torch

from burnish.learner import Update
from burnish.objectives import ClippedPolicyLoss
from burnish.training.rollout import Rollout


def update_metrics(updates: Sequence[Update], objective: ClippedPolicyLoss) -> dict[str, Any]:
    """Averages over the step's updates. A step that got no update at all counts as skipped."""
    metrics = {
        "loss": _mean(update.loss for update in updates if update.finite),
        "grad_norm": _mean(update.grad_norm for update in updates if update.finite),
        "skipped": sum(not update.finite for update in updates) if updates else 1,
    }
    if imbalances := [update.imbalance for update in updates if update.imbalance]:
        metrics["router_loss"] = fmean(imbalances)
    if updates and (first := updates[0].values):
        metrics["sampler_gap"] = (first["logprob"] - first["sampler_logprob"]).abs().mean().item()
    if later := [update.values for update in updates[1:] if update.values]:
        clipped = [objective.binds(v["logprob"] - v["old_logprob"], v["advantage"]) for v in later]
        metrics["clip_fraction"] = torch.cat(clipped).float().mean().item()
    return metrics


def rollout_metrics(rollout: Rollout | None, dynamic: bool) -> dict[str, Any]:
    if rollout is None:
        return {"tokens": 0, "reward": math.nan, "response_length": math.nan}
    outcomes = [outcome for group in rollout.groups for outcome in group]
    sampled = [outcome for group in rollout.sampled for outcome in group]
    tokens = sum(len(outcome.response.tokens) for outcome in outcomes)
    metrics = {
        "tokens": tokens,
        "reward": _mean(outcome.score.reward for outcome in outcomes),
        "response_length": tokens / len(outcomes),
        "truncated": sum(outcome.response.stop_reason == "length" for outcome in outcomes),
        "unscored": sum(outcome.score.reward is None for outcome in sampled),
        "tied_groups": int((rollout.advantages == 0).all(-1).sum()),
    }
    if len(names := outcomes[0].score.parts) > 1:
        metrics |= {f"reward_{n}": _mean(o.score.parts[n] for o in outcomes) for n in names}
    if dynamic:
        metrics["dropped_groups"] = len(rollout.sampled) - len(rollout.groups)
        metrics["sampled_reward"] = _mean(outcome.score.reward for outcome in sampled)
        metrics["sampled_tokens"] = sum(len(outcome.response.tokens) for outcome in sampled)
    return metrics


def sample_records(step: int, rollout: Rollout) -> Iterator[dict[str, Any]]:
    penalties, advantages = rollout.penalties.tolist(), rollout.advantages.tolist()
    for index, group in enumerate(rollout.groups):
        for sample, outcome in enumerate(group):
            record = {
                "step": step,
                "group": index,
                "prompt": outcome.problem.prompt,
                "response": outcome.text,
                "reward": outcome.score.reward,
                "length_penalty": penalties[index][sample] or 0.0,
                "advantage": advantages[index][sample],
                "tokens": len(outcome.response.tokens),
                "stop_reason": outcome.response.stop_reason,
            }
            yield with_additions(record, outcome.extras)


def with_additions(record: dict[str, Any], additions: dict[str, Any]) -> dict[str, Any]:
    """What a reward logs keeps its name, unless the record already uses that."""
    return record | {f"logged_{k}" if k in record else k: v for k, v in additions.items()}


def _mean(values: Iterable[float | None]) -> float:
    known = [value for value in values if value is not None]
    return fmean(known) if known else math.nan
