"""A recipe's rewards, weighted and added up."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from burnish.config.rewards import RewardConfig, RewardItem
from burnish.data import Prompt
from burnish.rewards.base import NoScore, Reward, RewardContext, RewardInput, Score
from burnish.rewards.batched import BatchedReward
from burnish.rewards.early import EarlyCall
from burnish.rewards.inputs import TextDecoder
from burnish.rewards.monitor import FailureMonitor, TracebackLogger
from burnish.rewards.registry import load_rewards
from burnish.utils.calls import CallFailure
from burnish.utils.errors import InputError
from burnish.utils.secrets import unredact
from burnish.utils.user_code import LoadedFiles

_NOT_FINITE = CallFailure(NoScore("gave NaN, an infinity or no number"))


@dataclass(frozen=True)
class RewardResult:
    """A response's total reward, and each reward's score."""

    reward: float | None
    """None means that it could not be scored, unlike a wrong answer."""
    parts: dict[str, float | None]
    """The scores by name, before weighting."""
    gap: Literal["failed", "none applied"] | None = None
    """Why the reward is missing. Where no reward has a weight, there is none to miss."""


class WeightedRewards:
    """A recipe's rewards. `tokenizer` is the policy's.

    `recorded` is from `recorded_fingerprints`, and finds reward models as a run had them.
    """

    def __init__(
        self,
        items: Sequence[RewardItem],
        device: str = "cpu",
        *,
        tokenizer: Any = None,
        recorded: Mapping[str, str] | None = None,
    ) -> None:
        self._decoder = TextDecoder(tokenizer)
        configs = [RewardConfig.of(item) for item in items]
        self.files: LoadedFiles = {}
        """The files of its functions. An environment from one of them shares its classes."""
        self._rewards = load_rewards(configs, device, self._decoder, recorded, self.files)
        self._monitors = [FailureMonitor(reward) for reward in self._rewards]
        self.grader = next((reward.name for reward in self._rewards if reward.is_grader), None)
        """The name of the part that is 1 for a right answer."""

    @staticmethod
    def recorded_fingerprints(manifest: Mapping[str, Any]) -> dict[str, str]:
        """Return the fingerprint that a run took of each reward, by its source."""
        items = unredact(manifest["recipe"].get("reward", [])) if manifest else []
        sources = (str(item["source"] if isinstance(item, dict) else item) for item in items)
        return dict(zip(sources, manifest.get("rewards", {}).values(), strict=False))

    @property
    def fingerprints(self) -> dict[str, str]:
        return {reward.name: reward.fingerprint for reward in self._rewards}

    @property
    def models(self) -> list[Any]:
        """The `ModelSpec` of each reward model that is loaded here."""
        return [model for reward in self._rewards for model in getattr(reward, "models", ())]

    def pin_models(self) -> None:
        for reward in self._rewards:
            if pin := getattr(reward, "pin", None):
                pin()

    def load_models_with(self, load: Callable[[Any], Any]) -> None:
        """Have `load` make each reward model's `FrozenModel`, in place of this process alone."""
        for reward in self._rewards:
            if hasattr(reward, "load"):
                reward.load = load

    def check(self, problems: Sequence[Prompt]) -> None:
        for reward in self._rewards:
            reward.check(problems)

    def check_without_environments(self) -> None:
        for reward in (reward for reward in self._rewards if reward.needs_environments):
            raise InputError(
                f"reward: {reward.label} needs 'environments', which is not a column of the data. "
                "They are the objects of the class that environment.name gives, and there is none."
            )

    def dry_run(self, problem: Prompt, sample: RewardInput | None = None) -> list[str]:
        """Return a line for each reward. Functions and remote scorers score a response.

        Without a `sample`, that response is made up.
        """
        sample, lines = sample or self._decoder.example_input(problem), []
        for reward in self._rewards:
            trial = self._try_on(reward, sample) if isinstance(reward, BatchedReward) else ""
            weight = reward.settings.weight
            lines.append(f"{reward.name}: {reward.description}, weight {weight:g}{trial}")
        return lines

    def start(self, sample: RewardInput, context: RewardContext) -> dict[Reward, EarlyCall]:
        """Start the rewards that can work in the background. The result is the sample's `early`."""
        calls = {reward: reward.start(sample, context) for reward in self._rewards}
        return {reward: call for reward, call in calls.items() if call}

    def score(self, samples: Sequence[RewardInput], context: RewardContext) -> list[RewardResult]:
        columns = []
        for reward, monitor in zip(self._rewards, self._monitors, strict=True):
            columns.append([finite_or_failure(score) for score in reward(samples, context)])
            monitor.observe(samples, columns[-1], context)
        return [self._combine([column[i] for column in columns]) for i in range(len(samples))]

    def close(self) -> None:
        for reward in self._rewards:
            reward.close()

    def _try_on(self, reward: Reward, sample: RewardInput) -> str:
        (score,) = reward([sample], RewardContext(steps=1))
        if isinstance(score, CallFailure):
            TracebackLogger(reward.label).show([score])
            raise InputError(
                f"reward: {reward.label} {score.reason.rstrip('.')}. It was tried on "
                f"{sample.problem.place}, with the response {sample.text[:60]!r}."
            ) from score.error
        verdict = "does not apply to" if score is None else f"gives {score:g} to"
        return f"; {verdict} the response {sample.text[:40]!r}"

    def _combine(self, scores: Sequence[Score]) -> RewardResult:
        pairs = list(zip(self._rewards, scores, strict=True))
        weighted = [(r.settings.weight, score) for r, score in pairs if r.settings.weight]
        terms = [weight * score for weight, score in weighted if isinstance(score, float)]
        parts = {r.name: score if isinstance(score, float) else None for r, score in pairs}
        if any(isinstance(s, CallFailure) for _, s in weighted) or not math.isfinite(sum(terms)):
            return RewardResult(None, parts, "failed")
        if not terms:
            return RewardResult(None, parts, "none applied" if weighted else None)
        return RewardResult(sum(terms), parts)


def finite_or_failure(score: Score) -> Score:
    return _NOT_FINITE if isinstance(score, float) and not math.isfinite(score) else score
