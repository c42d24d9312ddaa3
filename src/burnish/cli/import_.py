"""`burnish import`."""

import sys
from typing import Annotated

import typer

import burnish
from burnish.cli.common import Overrides, handle_errors
from burnish.utils.console import escape_control


def import_config(
    file: Annotated[str, typer.Argument(help="A config, a script or a notebook.")],
    overrides: Overrides = None,
) -> None:
    """Print another tool's config as a recipe or a study. The file is read, and never run.

    It may be of TRL, Unsloth, Axolotl, LLaMA-Factory, verl, SmolFactory, LightRFT, EasyR1, NeMo
    Customizer, Llama Stack or a precision study.
    """
    with handle_errors():
        imported = burnish.import_config(file, overrides or ())
    typer.echo(imported.as_yaml().encode(), nl=False)  # A recipe is UTF-8, whatever the locale.
    print(escape_control(imported.summary()), file=sys.stderr)
