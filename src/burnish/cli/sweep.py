"""`burnish sweep`."""

import json
from typing import Annotated

import typer

import burnish
from burnish.cli.common import AsJson, RecipeName, check_arguments, handle_errors


def sweep(
    recipe: RecipeName,
    overrides: Annotated[
        list[str],
        typer.Argument(metavar="KEY=A,B,C", help="Settings, like optimizer.lr=1e-5,1e-4,1e-3."),
    ],
    metric: Annotated[
        str | None, typer.Option(help="The held-out metric to rank by, such as eval_accuracy.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Runs at a time. Default: as many as the GPUs hold.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Train every combination of some settings, and rank them. The same command again resumes."""
    with handle_errors("Stopped. The same command resumes."):
        check_arguments(recipe, overrides)
        result = burnish.sweep(recipe, overrides, metric=metric, workers=workers)
    print(json.dumps(result.as_dict(), indent=2) if as_json else result.summary())
    if result.failures:
        raise typer.Exit(burnish.TrainingError.exit_status)
