"""`burnish plan`."""

import json
import os
import sys
from dataclasses import asdict
from typing import Annotated

import typer

import burnish
from burnish.cli.common import AsJson, Overrides, RecipeName, check_arguments, handle_errors


def plan(
    recipe: RecipeName,
    overrides: Overrides = None,
    target: Annotated[
        str | None, typer.Option(help="Plan for other GPUs, such as RTX4090 or 8xH100.")
    ] = None,
    show_recipe: Annotated[
        bool, typer.Option("--show-recipe", help="Also print every setting.")
    ] = False,
    samples: Annotated[int, typer.Option(min=0, help="Rows to show.")] = 3,
    weights: Annotated[
        bool, typer.Option(help="Load the model for an environment's or agent's trial episode.")
    ] = True,
    as_json: AsJson = False,
) -> None:
    """Check a recipe and its data, show what is trained on, and estimate memory and time."""
    with handle_errors():
        check_arguments(recipe, overrides)
        report = burnish.plan(recipe, overrides or (), samples, weights, target)
    color = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    ascii_only = not (sys.stdout.encoding or "utf-8").lower().startswith("utf")
    text = report.summary(color, ascii_only, show_recipe)
    print(json.dumps(asdict(report), indent=2) if as_json else text)
