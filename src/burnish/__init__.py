"""Burnish post-trains Hugging Face language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from burnish.errors import BurnishError, InputError, Interrupted, TrainingError

if TYPE_CHECKING:
    from burnish.recipe import Recipe, load_recipe
    from burnish.training import RunResult, train

__all__ = [
    "BurnishError",
    "InputError",
    "Interrupted",
    "Recipe",
    "RunResult",
    "TrainingError",
    "load_recipe",
    "train",
]

_HOMES = {"Recipe": "recipe", "load_recipe": "recipe", "RunResult": "training", "train": "training"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'burnish' has no attribute {name!r}")
    return getattr(import_module(f"burnish.{_HOMES[name]}"), name)
