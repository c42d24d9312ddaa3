"""`burnish train`."""

from typing import Annotated

import typer

import burnish
from burnish.cli.common import Overrides, RecipeName, handle_errors, load_recipe


def train(
    recipe: RecipeName,
    overrides: Overrides = None,
    accept_changed_reward: Annotated[
        bool,
        typer.Option(
            "--accept-changed-reward",
            help="Resume although a reward, environment or agent has changed.",
        ),
    ] = False,
) -> None:
    """Train a recipe. The same command again resumes it."""
    with handle_errors("Stopped. The same command resumes from the last checkpoint."):
        checked = load_recipe(recipe, overrides)
        result = burnish.train(checked, accept_changed_reward=accept_changed_reward)
    if result.metrics or checked.parallel.processes == 1:  # Of several ranks, only the first.
        print(result.summary())
