"""Score replayed samples, and set the result beside the recorded one."""

import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

from burnish.analysis.replay.samples import SampleReader
from burnish.config import Recipe
from burnish.config.rewards import RewardConfig
from burnish.data import Prompt
from burnish.rewards import RewardContext, WeightedRewards
from burnish.rewards.base import Reward, Score
from burnish.rewards.inputs import TextDecoder
from burnish.rewards.monitor import TracebackLogger
from burnish.rewards.registry import load_rewards
from burnish.rewards.weighted import finite_or_failure
from burnish.storage.samples import Record
from burnish.storage.summary import REWARD_CHANGES
from burnish.utils.calls import CallError, CallFailure
from burnish.utils.errors import InputError
from burnish.utils.secrets import redact

log = logging.getLogger(__name__)

_FAILED = CallFailure(CallError("failed during the run"))


class _Part(NamedTuple):
    weight: float
    score: Score


class Scorer:
    """Scores a step's samples in one call of each reward, since a reward may compare them."""

    def __init__(
        self,
        manifest: Mapping[str, Any],
        recipe: Recipe,
        given: RewardConfig | None,
        reader: SampleReader,
        stack: ExitStack,
    ) -> None:
        own = [RewardConfig.of(item) for item in recipe.reward]
        self._weights = {
            n: c.weight for n, c in zip(manifest.get("rewards", {}), own, strict=False)
        }
        self._reader, self._steps, self._is_whole = reader, manifest["steps"], given is None
        self.retokenized = 0
        decoder = TextDecoder(reader.encoder.tokenizer)
        recorded = None if given else WeightedRewards.recorded_fingerprints(manifest)
        rewards = load_rewards([given] if given else own, "cpu", decoder, recorded)
        for reward in rewards:
            stack.enter_context(closing(reward))
        self._rewards = [reward for reward in rewards if _can_replay(reward, reader.rows)]
        self._tracebacks = [TracebackLogger(reward.label) for reward in self._rewards]
        if not self._rewards:
            raise InputError(
                "There is no reward to replay: an environment's and an agent's own rewards need "
                "the live episode. Give another as --grader."
            )
        for change in manifest.get(REWARD_CHANGES, ()):
            log.warning("Steps up to %d were scored before the reward changed.", change["step"])

    def score(self, records: Mapping[int, Record], step: int) -> list[Record]:
        read = {line: self._reader.read(record) for line, record in records.items()}
        samples = {line: sample for line, sample in read.items() if not isinstance(sample, str)}
        context, columns = RewardContext(step - 1, self._steps), []
        for reward, tracebacks in zip(self._rewards, self._tracebacks, strict=True):
            scores = reward([*samples.values()], context) if samples else ()
            columns.append([*map(finite_or_failure, scores)])
            tracebacks.show(columns[-1])
        results: dict[int, Record] = {
            line: {"differs": False, "skipped": why} for line, why in read.items()
        }
        for index, (line, sample) in enumerate(samples.items()):
            scored = {r: column[index] for r, column in zip(self._rewards, columns, strict=True)}
            logged = {
                k: values[index] for k, values in context.extras.items() if index < len(values)
            }
            result = self._compare(records[line], scored, len(sample.tokens))
            results[line] = result | {
                "place": sample.problem.place,
                "answer": sample.problem.answer,
            }
            results[line] |= {"logged": logged} if logged else {}
        shown = ("step", "group", "prompt", "response")
        return [
            {"line": line} | results[line] | {key: record[key] for key in shown}
            for line, record in records.items()
        ]

    def _compare(self, record: Record, scored: Mapping[Reward, Score], tokens: int) -> Record:
        before, total = self._recorded_parts(record), record["reward"]
        now = {r.name: score if isinstance(score, float) else None for r, score in scored.items()}
        parts = [_Part(reward.settings.weight, score) for reward, score in scored.items()]
        if self._is_whole:
            own = record.get("own_rewards", {"environment"} - self._weights.keys())
            weights = self._weights | dict.fromkeys(own, 1.0)
            kept = before | {n: _FAILED for n in weights if record.get(f"reward_{n}_failure")}
            parts += [_Part(w, kept.get(name)) for name, w in weights.items() if name not in now]
        else:
            total = before.get(next(iter(now)), total)
        common = now.keys() & before.keys()
        pairs = [(total, new := _total(parts)), *((before[name], now[name]) for name in common)]
        result = {"recorded": total, "reward": new, "differs": not all(map(_are_equal, pairs))}
        if self._is_whole and len(before) > 1:
            result |= {"recorded_rewards": before, "rewards": before | now}
        self.retokenized += bool(common and result["differs"] and tokens != record["tokens"])
        failures = (
            f"{r.label} {s.reason}" for r, s in scored.items() if isinstance(s, CallFailure)
        )
        return result | ({"unscorable": redact(why)} if (why := "; ".join(failures)) else {})

    def _recorded_parts(self, record: Record) -> dict[str, float | None]:
        """A record leaves out the score of a lone reward, which the total gives."""
        if "rewards" in record or len(self._weights) != 1:
            return record.get("rewards", {})
        ((name, weight),) = self._weights.items()
        return {name: record["reward"] and record["reward"] / weight} if weight else {}


def _can_replay(reward: Reward, rows: Sequence[Prompt]) -> bool:
    reward.check(rows)
    if reward.needs_environments:
        log.warning("%s reads the live environments, so it cannot be replayed.", reward.label)
    return not reward.needs_environments


def _total(parts: Sequence[_Part]) -> float | None:
    weighted = [part for part in parts if part.weight and part.score is not None]
    terms = [weight * score for weight, score in weighted if isinstance(score, int | float)]
    return sum(terms) if terms and len(terms) == len(weighted) else None


def _are_equal(pair: tuple[float | None, float | None]) -> bool:
    old, new = pair
    if old is None or new is None:
        return old is new
    return math.isclose(old, new, rel_tol=1e-6, abs_tol=1e-9)
