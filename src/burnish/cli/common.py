"""What the commands share."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Annotated, Any

import typer

import burnish

RecipeName = Annotated[
    str, typer.Argument(help="A YAML or JSON file, or a name from burnish recipes, such as sft.")
]
ModelName = Annotated[str, typer.Argument(help="A Hub id, run, checkpoint, model or adapter.")]
Device = Annotated[str, typer.Option(metavar="auto|cpu|cuda|mps")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="KEY=VALUE", help="Settings to change, like train.steps=100."),
]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Allow the model's own Python code to run.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_DATA_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet", ".gz")


def given_options(context: typer.Context, *excluded: str) -> dict[str, Any]:
    """Return the command's parameters that have a value, to pass on under the same names."""
    return {k: v for k, v in context.params.items() if v not in (None, ()) and k not in excluded}


def load_recipe(recipe: str, overrides: list[str] | None) -> "burnish.Recipe":
    check_arguments(recipe, overrides)
    return burnish.load_recipe(recipe, overrides or ())


def check_arguments(recipe: str, overrides: list[str] | None) -> None:
    """Give advice for the habits that other trainers teach."""
    for flag in (word for word in (recipe, *(overrides or ())) if word.startswith("-")):
        raise burnish.InputError(
            f"{flag.partition('=')[0]}: no such option. Write settings after the recipe, without "
            "dashes, like: burnish train sft model.name=MODEL optimizer.lr=1e-5"
        )
    if recipe.lower().endswith(_DATA_SUFFIXES):
        raise burnish.InputError(
            f"{recipe}: this is data, where a recipe belongs. Name a recipe first, like: "
            f"burnish train sft data.train={recipe}"
        )


@contextmanager
def handle_errors(if_stopped: str = "Stopped.") -> Iterator[None]:
    """Keep standard output for results, whatever libraries and rewards print; explain failures."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except burnish.BurnishError as error:
        label = "" if isinstance(error, burnish.Interrupted) else "Error: "
        print(f"{label}{error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        raise typer.Exit(error.exit_status) from None
    except KeyboardInterrupt:
        print(if_stopped, file=sys.stderr)
        raise typer.Exit(burnish.Interrupted.exit_status) from None
