"""Each command is a thin call of a public function."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Annotated

import typer

import burnish

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"burnish {version('burnish')}")
        raise typer.Exit


@app.callback()
def _burnish(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Post-train Hugging Face language models. To start: burnish train quickstart"""


@app.command()
def train(
    recipe: Annotated[
        str, typer.Argument(help="A YAML or JSON file, or a bundled recipe such as quickstart.")
    ],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change, like train.steps=100."),
    ] = None,
) -> None:
    """Train a recipe. The same command again resumes it."""
    with _explaining_failures():
        checked = burnish.load_recipe(recipe, overrides or ())
        with redirect_stdout(sys.stderr):  # Standard output is for results, whatever rewards print.
            result = burnish.train(checked)
    print(result.summary())


@contextmanager
def _explaining_failures() -> Iterator[None]:
    try:
        yield
    except burnish.BurnishError as error:
        label = "" if isinstance(error, burnish.Interrupted) else "Error: "
        print(f"{label}{error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        raise typer.Exit(error.exit_status) from None
    except KeyboardInterrupt:
        print("Stopped. The same command resumes from the last checkpoint.", file=sys.stderr)
        raise typer.Exit(burnish.Interrupted.exit_status) from None


def main() -> None:
    app(prog_name="burnish")
