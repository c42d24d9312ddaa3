"""A recipe's rewards, added up."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.data import Problem
from burnish.errors import InputError, did_you_mean
from burnish.rewards.functions import from_callable, from_file
from burnish.rewards.maths import MathReward
from burnish.rewards.model import ModelReward
from burnish.rewards.protocol import Attempt, Context, Reward

_BUILT_IN = {"math": MathReward}
_MODEL_PREFIX = "model:"


@dataclass(frozen=True)
class Scored:
    reward: float | None
    """None where no reward applied or one failed. That is not the same as a wrong answer."""
    parts: dict[str, float | None]


class Rewards:
    def __init__(self, specs: Sequence[str | Callable[..., Any]], device: str = "cpu") -> None:
        self._rewards: dict[str, Reward] = {}
        for position, reward in enumerate((_load(spec, device) for spec in specs), start=1):
            name = reward.name if reward.name not in self._rewards else f"{reward.name}_{position}"
            self._rewards[name] = reward

    @property
    def fingerprints(self) -> dict[str, str]:
        return {name: reward.fingerprint for name, reward in self._rewards.items()}

    @property
    def memory_bytes(self) -> int:
        return sum(r.memory_bytes for r in self._rewards.values() if isinstance(r, ModelReward))

    def check(self, problems: Sequence[Problem]) -> None:
        for reward in self._rewards.values():
            reward.check(problems)

    def score(self, attempts: Sequence[Attempt], context: Context) -> list[Scored]:
        columns = [reward(attempts, context) for reward in self._rewards.values()]
        return [self._add(scores) for scores in zip(*columns, strict=True)]

    def close(self) -> None:
        for reward in self._rewards.values():
            reward.close()

    def _add(self, scores: Sequence[float | None]) -> Scored:
        applied = [score for score in scores if score is not None]
        usable = applied and math.isfinite(sum(applied))
        finite = [s if s is not None and math.isfinite(s) else None for s in scores]
        return Scored(
            sum(applied) if usable else None, dict(zip(self._rewards, finite, strict=True))
        )


def _load(spec: str | Callable[..., Any], device: str) -> Reward:
    if not isinstance(spec, str):
        return from_callable(spec)
    if spec in _BUILT_IN:
        return _BUILT_IN[spec]()
    if spec.startswith(_MODEL_PREFIX) or Path(spec).expanduser().is_dir():
        return ModelReward(spec.removeprefix(_MODEL_PREFIX), device)
    path, _, function = spec.rpartition(":")
    if path.endswith(".py") and function:
        return from_file(path, function)
    hint = "Write your own as file.py:function, and a reward model as model:NAME."
    if ".py" not in spec:
        hint = f"{did_you_mean(spec, _BUILT_IN)} {hint}"
    raise InputError(f"reward: {spec!r} is not a reward. {hint}")
