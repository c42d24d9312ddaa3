"""Track which step is the best so far, and whether it is time to stop.

Both follow from the lines of metrics.jsonl, so a resumed run needs no other state.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

from burnish.config.schema import EvalConfig
from burnish.storage.summary import EVAL_PREFIX, eval_metrics_of
from burnish.utils.errors import InputError, did_you_mean

_HIGHER_IS_BETTER = ("accuracy", "reward", "margin", "@", "bleu", "rouge", "judge")


class EarlyStopping:
    def __init__(self, settings: EvalConfig) -> None:
        self._settings = settings
        metric = settings.best or ""
        for task in settings.tasks:  # A task's own name says nothing of the direction.
            metric = metric.removeprefix(f"{EVAL_PREFIX}{task.slug}_")
        self.follows_a_task = metric != (settings.best or "")
        rising = any(word in metric for word in _HIGHER_IS_BETTER)
        self.sign = 1 if settings.goal == "max" or (settings.goal == "auto" and rising) else -1
        self._best = self._last_real_gain = -math.inf
        self._stale = 0
        self.best_step: int | None = None

    @property
    def should_stop(self) -> bool:
        return self._stale >= (self._settings.patience or math.inf)

    def check_metric(self, names: Collection[str]) -> None:
        best, known = self._settings.best, [EVAL_PREFIX + name for name in names]
        if best and best not in known:
            raise InputError(
                f"eval.best: this run has no metric {best}. {did_you_mean(best, known)}"
            )

    def update(self, line: Mapping[str, Any]) -> None:
        if not self._settings.best or not eval_metrics_of(line):
            return
        value = line.get(self._settings.best)
        score = -math.inf if value is None else self.sign * value
        if score > self._best:
            self._best, self.best_step = score, line["step"]
        if score > self._last_real_gain + self._settings.min_delta:
            self._last_real_gain, self._stale = score, 0
        else:
            self._stale += 1
