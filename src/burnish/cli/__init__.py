"""The command line: arguments in, text out."""

from burnish.cli.commands import main

__all__ = ["main"]
