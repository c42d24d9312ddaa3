"""Call the user's code as a run goes on."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from burnish.utils.errors import InputError, did_you_mean, join_names

if TYPE_CHECKING:
    from burnish.trainer import Trainer

_HOOKS = ("on_start", "on_step", "on_evaluate", "on_checkpoint", "on_end")


@dataclass(frozen=True)
class Event:
    """What a callback is given."""

    step: int
    """The number of steps that are done."""
    steps: int
    metrics: Mapping[str, Any]
    """The step's line of metrics.jsonl, or in `on_evaluate` its held-out metrics."""
    path: Path
    """The checkpoint in `on_checkpoint`, the model in `on_end`, and otherwise the run's folder."""
    trainer: "Trainer" = field(repr=False)
    stop: Callable[[], None] = field(repr=False)
    """Ends the run after this step. It is evaluated and saved as if it had been the last."""
    row_scores: Mapping[str, Sequence[float]] = field(default_factory=dict, repr=False)
    """In `on_evaluate`, each held-out row's score, for the metrics that are their means."""


class Callbacks:
    """Each callback is an object with some of the hooks, or a function that serves as `on_step`."""

    def __init__(self, callbacks: Iterable[Any] = ()) -> None:
        if not isinstance(callbacks, Iterable):
            raise InputError("callbacks: expected a list. Put a single callback in brackets.")
        self._hooks: list[tuple[str, Callable[[Event], object]]] = []
        for callback in callbacks:
            if isinstance(callback, type):
                raise InputError(
                    f"callbacks: pass an instance of {callback.__name__}, not the class."
                )
            names = [name for name in dir(callback) if name.startswith("on_")]
            if unknown := [name for name in names if name not in _HOOKS]:
                hint = did_you_mean(unknown[0], _HOOKS)
                raise InputError(f"callbacks: {unknown[0]} would never be called. {hint}")
            if not (names or callable(callback)):
                raise InputError(
                    f"callbacks: {callback!r:.60} is no function, and has none of the methods "
                    f"{join_names(_HOOKS)}."
                )
            self._hooks += [(n, getattr(callback, n)) for n in names] or [("on_step", callback)]

    def has(self, hook: str) -> bool:
        return any(name == hook for name, _ in self._hooks)

    def __call__(self, hook: str, event: Event) -> None:
        for name, function in self._hooks:
            if name == hook:
                function(event)
