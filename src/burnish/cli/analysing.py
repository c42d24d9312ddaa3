"""`burnish diff` and `burnish report`."""

import typer

app = typer.Typer()
