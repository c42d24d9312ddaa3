"""The `burnish` program. Each command is in the module of its name."""

import io
import sys
from typing import Annotated

import typer

from burnish.cli import (
    chat,
    diff,
    eval,
    export,
    grade,
    import_,
    jobs,
    plan,
    recipes,
    report,
    schema,
    serve,
    study,
    sweep,
    train,
)
from burnish.utils.console import GuardedStream
from burnish.utils.imports import enable_fast_imports

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

# Other trainers take settings as flags, which get a better answer than "no such option".
for _command in (train.train, plan.plan):
    app.command(context_settings={"ignore_unknown_options": True})(_command)
app.command("export")(export.export)
app.command("chat")(chat.chat)
app.command("eval")(eval.evaluate)
app.command("grade")(grade.grade)
app.command("diff")(diff.diff)
app.command("report")(report.report)
app.command("sweep")(sweep.sweep)
app.command("study")(study.study)
app.command("import")(import_.import_config)
app.command("serve")(serve.serve)
app.command("recipes")(recipes.recipes)
app.command("schema")(schema.schema)
app.add_typer(jobs.app)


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


def main() -> None:
    enable_fast_imports()
    if isinstance(sys.stdout, io.TextIOWrapper):  # What its encoding lacks is escaped.
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.stderr = GuardedStream(sys.stderr)  # It stays, so that a last traceback is masked too.
    app(prog_name="burnish")
