"""Progress and notices, on standard error: a live bar in a terminal, or else a line per step."""

import logging
from collections import deque
from collections.abc import Mapping
from datetime import timedelta
from statistics import fmean
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from burnish.recipe.environment import redact

_STEPS_FOR_PACE = 5


class Display(logging.Handler):
    """While open, it also shows what the package logs."""

    def __init__(self) -> None:
        super().__init__()
        # Users' text is never markup.
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(bar_width=16),
            TextColumn("{task.fields[status]}"),
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", status="")
        self._recent_seconds: deque[float] = deque(maxlen=_STEPS_FOR_PACE)
        self._log = logging.getLogger("burnish")
        self._log_level = self._log.level

    def __enter__(self) -> Self:
        self._log.addHandler(self)
        self._log.setLevel(self._log_level or logging.INFO)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
        self._log.removeHandler(self)
        self._log.setLevel(self._log_level)

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        text = ("Warning: " if warning else "") + redact(record.getMessage())
        self._console.print(text, style="yellow" if warning else None, soft_wrap=True)

    def step(self, metrics: Mapping[str, Any], steps: int) -> None:
        step, seconds = metrics["step"], metrics["seconds"]
        self._recent_seconds.append(seconds)
        left = timedelta(seconds=round(fmean(self._recent_seconds) * (steps - step)))
        reward = metrics.get("sampled_reward", metrics["reward"])
        speed = metrics.get("sampled_tokens", metrics["tokens"]) / seconds
        title = f"step {step}/{steps}"
        status = f"reward {reward:.3f}  {seconds:.1f} s/step  {speed:.0f} tokens/s  {left} left"
        if self._console.is_interactive:
            self._bar.update(
                self._task, description=title, completed=step, total=steps, status=status
            )
            self._bar.start()
            self._bar.refresh()
        else:
            self._console.print(f"{title}  {status}", soft_wrap=True)
