"""`burnish.report`."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from burnish.storage.atomic import atomic_write_text
from burnish.utils.console import ConsoleLogHandler
from burnish.utils.errors import InputError

_FILE = "report.html"


def report(
    runs: str | PathLike[str] | Sequence[str | PathLike[str]],
    to: str | PathLike[str] | None = None,
    *,
    weights: bool = True,
    episodes: int | None = None,
    trust_remote_code: bool = False,
) -> Path:
    """Write the page for a run, several runs or a study, finished or not, and return its path.

    By default that is report.html, in the folder if there is only one. `weights` compares each
    run's weights with its base's, which reads them all; a study has done that already. `episodes`
    is how many of each run's episodes the page holds; by default, as many as keep it small.
    """
    given = [runs] if isinstance(runs, str | PathLike) else runs
    if not given:
        raise InputError("Give at least one run, or a study.")
    if episodes is not None and episodes < 1:
        raise InputError(f"episodes: give 1 or more, not {episodes}.")
    path = None if to is None else Path(to).expanduser()
    # A slip must not overwrite a run's records.
    if path and (path.is_dir() or path.suffix.lower() not in (".html", ".htm")):
        raise InputError(f"to: {path} is not an HTML file. Give a name such as {_FILE}.")
    with ConsoleLogHandler():
        from burnish.analysis.reports.inputs import read_inputs
        from burnish.analysis.reports.page import render

        inputs = read_inputs([Path(folder).expanduser() for folder in given])
        page = render(inputs, weights, trust_remote_code, episodes)
    path = path or inputs.folder / _FILE
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"to: cannot use {path.parent}: {error.strerror}.") from None
    atomic_write_text(path, page)
    return path
