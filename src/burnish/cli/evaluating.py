"""`burnish eval`."""

import typer

app = typer.Typer()
