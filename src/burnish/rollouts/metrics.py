"""Describe a rollout, for metrics.jsonl and samples.jsonl."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor

from burnish.losses.advantages import has_signal
from burnish.rollouts.rollout import Rollout, RolloutGenerator
from burnish.rollouts.trajectory import Trajectory, flatten_groups

_HISTOGRAM_BINS = 16


def rollout_metrics(rollout: Rollout, generator: RolloutGenerator) -> dict[str, Any]:
    method, recipe = generator.method, generator.recipe
    kept, sampled = flatten_groups(rollout.groups), flatten_groups(rollout.sampled)
    metrics = {
        **_length_metrics(kept, generator.response_limit),
        "reward": mean_or_nan(t.score.reward for t in kept),
        "unscored": sum(t.unscored for t in sampled),
    }
    if method.learns_from_rewards(recipe):
        scores = generator.scores(rollout)
        # A response that is alone in its group can only stand out among the other prompts'.
        tied = ~has_signal(scores if method.group_size > 1 else scores.T).expand(len(scores))
        metrics |= {"tied_groups": int(tied.sum()), "tied_share": tied.double().mean().item()}
    for name in dict.fromkeys(name for t in kept for name in t.score.parts):
        metrics[f"reward_{name}"] = mean_or_nan(t.score.parts.get(name) for t in kept)
    if recipe.multi_turn:
        calls = (len(message.get("tool_calls", ())) for t in kept for message in t.messages)
        metrics["turns"] = fmean(len(t.turns) for t in kept)
        metrics["tool_calls"] = sum(calls) / len(kept)
        metrics["out_of_turns_share"] = fmean(t.finish_reason == "turns" for t in kept)
    if method.dynamic_sampling:
        metrics["dropped_groups"] = len(rollout.sampled) - len(rollout.groups)
        metrics["sampled_reward"] = mean_or_nan(t.score.reward for t in sampled)
        metrics["sampled_tokens"] = sum(len(t.tokens) for t in sampled)
    return metrics | rollout.context.counts


def sample_records(
    rollout: Rollout, penalties: Tensor, advantages: Tensor
) -> Iterator[dict[str, Any]]:
    """Yield a record of each trajectory, given [groups, samples] penalties and mean advantages."""
    for index, group in enumerate(rollout.groups):
        for t, penalty, advantage in zip(group, penalties[index], advantages[index], strict=True):
            record = {
                "step": rollout.step,
                "group": index,
                "prompt": t.problem.prompt,
                "response": t.text,
                **({"messages": list(t.messages)} if t.messages else {}),
                "reward": t.score.reward,
                **({"rewards": t.score.parts} if len(t.score.parts) > 1 else {}),
                "length_penalty": penalty.item() or 0.0,
                "advantage": advantage.item(),
                "tokens": len(t.tokens),
                "stop_reason": t.finish_reason,
            }
            yield with_logged(record, t.extras)


def with_logged(record: dict[str, Any], logged: Mapping[str, Any]) -> dict[str, Any]:
    """Add what a reward logged. It keeps its name, unless the record already uses that."""
    return record | {f"logged_{k}" if k in record else k: v for k, v in logged.items()}


def mean_or_nan(values: Iterable[float | None]) -> float:
    known = [value for value in values if value is not None]
    return fmean(known) if known else math.nan


def _length_metrics(trajectories: Sequence[Trajectory], limit: int) -> dict[str, Any]:
    lengths = [len(t.tokens) for t in trajectories]
    truncated = sum(t.finish_reason == "length" for t in trajectories)
    width = math.ceil(limit / _HISTOGRAM_BINS)
    edges = np.arange(0, limit + width, width)
    counts = np.histogram(lengths, edges + 0.5)[0]
    # Servers do not report the entropy.
    turns = [turn for t in trajectories for turn in t.turns if turn.entropy is not None]
    measured = sum(len(turn.tokens) for turn in turns)
    return {
        "tokens": sum(lengths),
        "response_length": fmean(lengths),
        "response_length_histogram": {"edges": edges.tolist(), "counts": counts.tolist()},
        "truncated": truncated,
        "truncated_share": truncated / len(trajectories),
        **({"entropy": sum(turn.entropy or 0 for turn in turns) / measured} if measured else {}),
    }
