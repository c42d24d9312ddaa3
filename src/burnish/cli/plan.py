"""`burnish plan`."""

import json
import os
import sys
from dataclasses import asdict
from typing import Annotated

import typer

import burnish
from burnish.cli.common import AsJson, Overrides, RecipeName, handle_errors, load_recipe


def plan(
    recipe: RecipeName,
    overrides: Overrides = None,
    samples: Annotated[int, typer.Option(min=0, help="Rows to show.")] = 3,
    weights: Annotated[
        bool, typer.Option(help="Load the model for an environment's or agent's trial episode.")
    ] = True,
    as_json: AsJson = False,
) -> None:
    """Check a recipe and its data, show what is trained on, and predict memory."""
    with handle_errors():
        report = burnish.plan(load_recipe(recipe, overrides), samples=samples, load_weights=weights)
    color = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    ascii_only = not (sys.stdout.encoding or "utf-8").lower().startswith("utf")
    print(json.dumps(asdict(report), indent=2) if as_json else report.summary(color, ascii_only))
