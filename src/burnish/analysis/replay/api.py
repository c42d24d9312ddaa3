"""`burnish.replay`."""

import logging
from collections.abc import Container, Iterator, Mapping
from contextlib import ExitStack
from itertools import groupby
from os import PathLike
from pathlib import Path
from typing import Any

from burnish.analysis.replay.samples import SampleReader, read_again
from burnish.analysis.replay.scoring import Scorer
from burnish.config.rewards import RewardItem
from burnish.rewards.api import grader_settings
from burnish.storage import RunDir
from burnish.storage.run_dir import FORMAT_VERSION, MANIFEST_FILE
from burnish.storage.samples import Record, with_repeats
from burnish.storage.summary import find_run
from burnish.utils.console import pluralize
from burnish.utils.errors import InputError, check_format

log = logging.getLogger(__name__)


def replay(
    run: str | PathLike[str],
    grader: RewardItem | Mapping[str, Any] | None = None,
    *,
    steps: Container[int] | None = None,
    data: Any = None,
    trust_remote_code: bool = False,
) -> Iterator[Record]:
    """Yield each of a run's samples with its `recorded` reward, and the `reward` that it gets now.

    By default the run's own rewards score them, as their code now stands. `grader` is another
    reward, written as a recipe's is. `data` stands in for the run's `data.train`.
    """
    folder = _open_run(Path(run).expanduser())
    given = None if grader is None else grader_settings(grader)
    recipe, encoder, rows = read_again(folder, data, trust_remote_code)
    reader, count = SampleReader(encoder, rows), 0
    with ExitStack() as stack:
        scorer = Scorer(folder.manifest, recipe, given, reader, stack)
        numbered = enumerate(with_repeats(folder.samples), start=1)
        for step, lines in groupby(numbered, key=lambda line: line[1]["step"]):
            if steps is None or step in steps:
                count += len(results := scorer.score(dict(lines), step))
                yield from results
    if not count:
        raise InputError(f"steps: {folder.path} has no samples from those steps.")
    if reader.changed_rows:
        changed = pluralize(len(reader.changed_rows), "row")
        log.warning("The data has changed, so %s were found only by the prompt.", changed)
    if scorer.retokenized:
        log.warning(
            "%s that differ had another number of tokens when they were sampled. A run does not "
            "keep the ids, so a reward that reads or counts them can differ for that alone.",
            pluralize(scorer.retokenized, "sample"),
        )


def _open_run(path: Path) -> RunDir:
    if (folder := find_run(path)) is None:
        raise InputError(f"{path} is not a run: it has no readable {MANIFEST_FILE}.")
    check_format(folder.manifest["format_version"], FORMAT_VERSION, path)
    if not any(folder.samples):
        raise InputError(f"{path} has no samples. Only RL writes them, after each step.")
    return folder
