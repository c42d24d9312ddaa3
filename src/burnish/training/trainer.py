"""What the loop needs from a method."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from burnish.learner import Learner
from burnish.recipe.data import Role


@dataclass(frozen=True)
class StepResult:
    metrics: dict[str, Any]
    rows_used: int
    samples: list[dict[str, Any]] = field(default_factory=list)


class Trainer(Protocol):
    learner: Learner

    def step(self, step: int, cursor: int) -> StepResult:
        """If this raises a `BurnishError`, the learner is as it was before the step."""

    def evaluate(self, role: Role, step: int) -> dict[str, float]: ...
