"""Run one task: sample and score its responses in batches, store them, and compute its metrics."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from itertools import groupby, product
from pathlib import Path
from statistics import fmean
from typing import Any

from burnish.evaluation import intervals, metrics, text_metrics
from burnish.evaluation.intervals import Estimate
from burnish.evaluation.metrics import Groups, Scores
from burnish.evaluation.results import CORPUS_BLEU, RESPONSES_FILE, TaskResult
from burnish.evaluation.tasks import EvalTask
from burnish.rewards import RewardContext
from burnish.rewards.base import TIME_LIMIT
from burnish.rollouts.metrics import conversation_fields
from burnish.rollouts.trajectory import Trajectory
from burnish.sampling import SamplingParams, Session
from burnish.storage.jsonl import JsonlFile
from burnish.utils.errors import report_write_errors
from burnish.utils.secrets import redact, redact_samples
from burnish.utils.seeds import derive_seed

log = logging.getLogger(__name__)

# Slots stand idle as a batch ends, and an interruption loses the batch in progress.
_RESPONSES_PER_SLOT = 4
# A missing score of these kinds is a failure, even where it has no weight in the total.
_ALWAYS_APPLY = ("judge", "code", "model")


@dataclass(frozen=True)
class TaskRunner:
    task: EvalTask
    session: Session
    slots: int
    """Responses that the engine works on at a time."""
    seed: int
    steps_done: int = 0
    """This and `steps` are for rewards that ask where training stands."""
    steps: int = 0

    def run(self, folder: Path) -> TaskResult:
        """Return the task's result. Records that `folder` holds are taken to be of this work.

        A batch is sampled whole, since its makeup affects rounding. Of one that was scored before,
        only the responses on which a reward failed are scored again.
        """
        journal, config = JsonlFile(folder / RESPONSES_FILE), self.task.config
        with report_write_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
        done = {(r["problem"], r["sample"]): r for r in journal if self.task.keeps_scores}
        journal.replace(done.values())  # Without any line that a crash cut short.
        total, indices = len(self.task.problems), range(len(self.task.problems))
        size = max(1, _RESPONSES_PER_SLOT * self.slots // config.samples)
        for batch in (indices[start : start + size] for start in indices[::size]):
            keys = list(product(batch, range(config.samples)))
            due = {key for key in keys if key not in done or done[key]["unscored"] == "failed"}
            if not due:
                continue
            context = RewardContext(self.steps_done, self.steps, is_retry=len(due) < len(keys))
            records = redact_samples(list(self._sample_and_score(batch, due, context)))
            journal.append(records)
            journal.sync()
            done |= {(r["problem"], r["sample"]): r for r in records}
            if total > size:
                log.info("%s: %d of %d problems are answered.", config.name, batch.stop, total)
        journal.replace(done[key] for key in sorted(done))
        groups = [[done[index, n] for n in range(config.samples)] for index in indices]
        return _aggregate(self.task, groups, folder)

    def _sample_and_score(
        self, batch: Sequence[int], due: set[tuple[int, int]], context: RewardContext
    ) -> Iterator[dict[str, Any]]:
        task, config = self.task, self.task.config
        limits = {index: task.limit(task.problems[index]) for index in batch}
        for limit, alike in groupby(sorted(batch, key=limits.__getitem__), limits.__getitem__):
            indices = list(alike)
            keys = list(product(indices, range(config.samples)))
            if not limit:
                yield from (self._record(*key) for key in keys if key in due)
                continue
            work = self._play(indices, due, replace(task.sampling, max_new_tokens=limit), context)
            for key, trajectory in task.generator.scheduler.run(work, self.session).items():
                yield self._record(*key) | self._scored_fields(trajectory)

    async def _play(
        self,
        indices: Sequence[int],
        due: set[tuple[int, int]],
        params: SamplingParams,
        context: RewardContext,
    ) -> dict[tuple[int, int], Trajectory]:
        task, config = self.task, self.task.config
        seeded = [(derive_seed(self.seed, config.slug, i), task.problems[i]) for i in indices]
        async with AsyncExitStack() as after_scoring:
            keys = list(product(indices, range(config.samples)))
            early = context if due.issuperset(keys) else None  # No judge is asked in vain.
            sampled = await task.generator.generate(
                seeded, config.samples, params, early, after_scoring
            )
            pairs = zip(keys, sampled, strict=True)
            unscored = {key: trajectory for key, trajectory in pairs if key in due}
            scored = await task.generator.score([*unscored.values()], context)
        return dict(zip(unscored, scored, strict=True))

    def _record(self, index: int, sample: int) -> dict[str, Any]:
        """Return the record of a prompt that leaves no room for a response, or has no tokens."""
        problem = self.task.problems[index]
        return {
            "problem": index,
            "sample": sample,
            "prompt": problem.prompt,
            "response": "",
            "reference": problem.answer,
            "score": None,
            "correct": None,
            "rewards": {},
            "tokens": 0,
            "stop_reason": None,
            "unscored": "too long" if problem.tokens else "refused by the template",
            **({"reference_calls": calls} if (calls := problem.row.get("tool_calls")) else {}),
        }

    def _scored_fields(self, trajectory: Trajectory) -> dict[str, Any]:
        score, grader = trajectory.score, self.task.generator.rewards.grader
        required = [name for name, r in self.task.reward_configs.items() if r.kind in _ALWAYS_APPLY]
        verdict = score.parts.get(grader) if grader else score.reward
        failed = any(
            name in required or trajectory.extras.get(f"reward_{name}_failure")
            for name, part in score.parts.items()
            if part is None
        )
        reply = trajectory.reward_input.reply
        return {
            "response": trajectory.text,
            **({"content": reply.content} if reply.content != trajectory.text else {}),
            **({"tool_calls": list(reply.tool_calls)} if reply.tool_calls else {}),
            "score": score.reward,
            "correct": None if verdict is None else verdict == 1,  # Partial credit is not right.
            "rewards": score.parts,
            "tokens": len(trajectory.tokens),
            "stop_reason": trajectory.finish_reason,
            "unscored": "failed" if failed else score.gap,
            **conversation_fields(trajectory),
            **({"logged": trajectory.extras} if trajectory.extras else {}),
        }


def _aggregate(task: EvalTask, groups: Groups, folder: Path) -> TaskResult:
    by_problem: dict[str, Scores] = {}
    estimates, chats = {}, task.problem_set.chats
    for name in task.config.metrics:
        if name == CORPUS_BLEU:
            estimates[name], by_problem[name] = text_metrics.bleu(*_texts(groups), chats)
            found = {"sentence_bleu": by_problem[name]}
        else:
            found = dict(_scores(name, task, groups))
        by_problem |= found
        estimates |= {key: _estimate(key, scores, chats) for key, scores in found.items()}
    records = [record for group in groups for record in group]
    counts = {
        "problems": len(groups),
        "responses": len(records),
        "response_length": fmean(record["tokens"] for record in records if record["stop_reason"]),
        "truncated": sum(record["stop_reason"] == "length" for record in records),
        "unscored": sum(record["unscored"] is not None for record in records),
        "timed_out": sum(TIME_LIMIT in record.get("logged", {}).values() for record in records),
        "skipped_rows": sum(entry["rows"] for entry in task.problem_set.dropped.values()),
        "trained_on": task.problem_set.trained_on,
    }
    return TaskResult(
        name=task.config.name,
        headline=next(iter(estimates)),
        metrics=estimates,
        by_problem=by_problem,
        counts=counts,
        settings=redact(task.config.model_dump(mode="json")),
        rows=task.rows_fingerprint,
        folder=folder,
        scoring=task.scoring_fingerprint,
        chats=list(chats),
    )


def _scores(name: str, task: EvalTask, groups: Groups) -> Iterator[tuple[str, Scores]]:
    kind, _, count = name.partition("@")
    rewards = task.reward_configs
    if name == "rouge":
        yield from text_metrics.rouge(*_texts(groups))
    elif kind == "majority":
        grader = rewards[task.generator.rewards.grader or ""]
        voters = [group[: int(count)] for group in groups]
        yield name, metrics.majority_vote(grader, task.problems, voters)
    elif name == "judge":
        judge = next(part for part, config in rewards.items() if config.kind == "judge")
        yield name, metrics.measure_part(judge, groups)
    else:
        with_tools = task.problem_set.with_tools
        if with_tools and [config.kind for config in rewards.values()] == ["tool_call"]:
            # Making no call is no merit in a chat that offers no tool.
            groups = [group if n in with_tools else () for n, group in enumerate(groups)]
        yield from metrics.measure(name, groups)


def _texts(groups: Groups) -> tuple[text_metrics.Texts, list[str]]:
    """Return the replies and references. A missing or failed response is an empty reply."""
    references = [group[0]["reference"] or "" for group in groups]
    texts = [
        ["" if r["stop_reason"] == "failure" else metrics.content(r) for r in group if reference]
        for group, reference in zip(groups, references, strict=True)
    ]
    return texts, references


def _estimate(name: str, scores: Scores, chats: Sequence[int]) -> Estimate:
    if not (values := intervals.cluster_scores(scores, chats)):
        return Estimate(math.nan, -math.inf, math.inf)
    if intervals.is_proportion(name):
        estimate = intervals.proportion_estimate(values)
    else:
        estimate = intervals.mean_estimate(values)
    return replace(estimate, value=fmean(score for score in scores if score is not None))
