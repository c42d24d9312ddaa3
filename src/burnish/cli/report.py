"""`burnish report`."""

from typing import Annotated

import typer

import burnish
from burnish.cli.common import TrustRemoteCode, handle_errors


def report(
    runs: Annotated[list[str], typer.Argument(help="A run, several runs, or a study's folder.")],
    to: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Default: report.html, in the folder if there is one."),
    ] = None,
    weights: Annotated[bool, typer.Option(help="Compare each run's weights with its base.")] = True,
    episodes: Annotated[
        int | None,
        typer.Option(metavar="N", help="Episodes of each run to include. Default: about 8 MB."),
    ] = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Write one self-contained HTML page: curves, scores, sparsity, lengths and episodes."""
    with handle_errors():
        path = burnish.report(
            runs, to, weights=weights, episodes=episodes, trust_remote_code=trust_remote_code
        )
    print(f"The report is in {path}")
