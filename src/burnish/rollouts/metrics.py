"""Describe a rollout, for metrics.jsonl and samples.jsonl."""

import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from statistics import fmean
from typing import Any

import numpy as np
import xxhash
from torch import Tensor

from burnish.data import Prompt
from burnish.data.prompts import fingerprint_bytes
from burnish.losses.advantages import has_signal
from burnish.rollouts.rollout import Rollout, RolloutGenerator
from burnish.rollouts.trajectory import Trajectory, flatten_groups
from burnish.storage.samples import Record, as_chat, is_tool_error, without_repeats
from burnish.templates import Message

_HISTOGRAM_BINS = 16
# Readers would misread a logged value under one of these names, in a record that lacks the key.
_RESERVED = ("opening", "tools", "tool_calls", "branches", "failure", "own_rewards")


def rollout_metrics(rollout: Rollout, generator: RolloutGenerator) -> dict[str, Any]:
    method, recipe = generator.method, generator.recipe
    kept, sampled = flatten_groups(rollout.groups), flatten_groups(rollout.sampled)
    counts = rollout.context.counts.copy()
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
        metrics["turns"] = fmean(len(t.turns) for t in kept)
        metrics["tool_calls"] = fmean(map(_count_calls, kept))
        # An environment that runs the tools also counts errors that no turn was left to read.
        counts["tool_errors"] = max(counts["tool_errors"], sum(map(_count_errors, sampled)))
        metrics["out_of_turns_share"] = fmean(t.finish_reason == "turns" for t in kept)
    if method.dynamic_sampling:
        metrics["dropped_groups"] = len(rollout.sampled) - len(rollout.groups)
        metrics["sampled_reward"] = mean_or_nan(t.score.reward for t in sampled)
        metrics["sampled_tokens"] = sum(len(t.tokens) for t in sampled)
    return metrics | counts


def sample_records(
    rollout: Rollout, generator: RolloutGenerator, advantages: Tensor
) -> Iterator[Record]:
    """Yield a record of each trajectory, given [groups, samples] mean advantages."""
    penalties, means = generator.length_penalties(rollout).tolist(), advantages.tolist()
    for index, group in enumerate(rollout.groups):
        problem = group[0].problem
        shared = {"step": rollout.step, "group": index, "row": row_key(problem)}
        shared |= {"prompt": problem.prompt} | _if_any(answer=problem.answer)
        yield from without_repeats(
            with_logged(shared | _record(t, generator, penalty, advantage), t.extras, _RESERVED)
            for t, penalty, advantage in zip(group, penalties[index], means[index], strict=True)
        )


def row_key(problem: Prompt) -> str:
    """Return a hash of the row's columns, which finds it again wherever it has moved."""
    return xxhash.xxh3_64_hexdigest(fingerprint_bytes(replace(problem, tokens=())))


def conversation_fields(t: Trajectory) -> Record:
    """Return what an episode adds to its row's prompt and its last reply."""
    opening = [] if [*t.opening] == as_chat(t.problem.prompt) else [*t.opening]
    tools = {"tools": t.tools} if t.messages and t.tools != t.problem.tools else {}
    rest = _if_any(messages=[*t.messages], branches=_branches(t), failure=t.failure)
    return _if_any(opening=opening) | tools | rest


def with_logged(record: Record, logged: Mapping[str, Any], reserved: Sequence[str] = ()) -> Record:
    """Add what a reward logged. It keeps its name, unless the record uses or reserves that."""
    taken = {*record, *reserved}
    return record | {f"logged_{k}" if k in taken else k: v for k, v in logged.items()}


def mean_or_nan(values: Iterable[float | None]) -> float:
    known = [value for value in values if value is not None]
    return fmean(known) if known else math.nan


def _record(t: Trajectory, generator: RolloutGenerator, penalty: float, advantage: float) -> Record:
    trajectories, problem = generator.trajectories, t.problem
    reward, parts = t.score.reward, t.score.parts
    own = [name for name in parts if name not in trajectories.rewards.fingerprints]
    calls: Sequence[Any] = ()
    if problem.tools and not trajectories.multi_turn:  # The text may lack their special tokens.
        reply = t.turns[0].content_tokens
        calls = trajectories.parser.parse_tokens(problem.tokens, reply, problem.tools).tool_calls
    is_implied = not own and reward is not None and [*parts.values()] == [reward]
    return {
        "response": t.text,
        **_if_any(tool_calls=calls),
        **conversation_fields(t),
        "reward": reward,
        **_if_any(rewards={} if is_implied else parts, own_rewards=own),
        "length_penalty": penalty or 0.0,
        "advantage": advantage,
        "tokens": len(t.tokens),
        "stop_reason": t.finish_reason,
    }


def _branches(t: Trajectory) -> list[Record]:
    """Write each other conversation from where it leaves an earlier one. The main one is 0."""
    chats, branches = [[*t.opening, *t.messages], *t.branches], []
    for number, chat in enumerate(t.branches, start=1):
        shared = [_count_shared(chat, earlier) for earlier in chats[:number]]
        fork = {"parent": shared.index(most := max(shared)), "shared": most}
        branches.append(fork | {"messages": [*chat[most:]]})
    return branches


def _count_shared(first: Sequence[Message], second: Sequence[Message]) -> int:
    return sum(takewhile(bool, map(operator.eq, first, second)))


def _count_calls(t: Trajectory) -> int:
    """Calls and errors are counted by their ids, since a rewritten history shows them again."""
    return len({c.get("id", id(c)) for m in _all_messages(t) for c in m.get("tool_calls", ())})


def _count_errors(t: Trajectory) -> int:
    return len({m.get("tool_call_id", id(m)) for m in _all_messages(t) if is_tool_error(m)})


def _all_messages(t: Trajectory) -> list[Message]:
    return [*t.messages, *(message for branch in _branches(t) for message in branch["messages"])]


def _if_any(**fields: Any) -> Record:
    return {name: value for name, value in fields.items() if value}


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
