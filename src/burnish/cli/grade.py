"""`burnish grade`."""

import json
import re
import shutil
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Annotated, Any, TextIO

import typer

import burnish
from burnish.cli.common import TrustRemoteCode, handle_errors
from burnish.config.serialization import parse_yaml
from burnish.utils.console import ConsoleLogHandler, escape_control, pluralize


def grade(
    file: Annotated[
        str,
        typer.Argument(help="Rows with a response and an answer, - for stdin, or a run's folder."),
    ],
    settings: Annotated[
        list[str] | None,
        typer.Argument(metavar="KEY=VALUE", help="The grader's settings, like time_limit=5."),
    ] = None,
    grader: Annotated[
        str | None,
        typer.Option(
            help="math, exact, choice, tool_call, code, judge or any other reward. "
            "Default: math, or a run's own rewards."
        ),
    ] = None,
    response_column: Annotated[str | None, typer.Option(help="Default: response.")] = None,
    answer_column: Annotated[str | None, typer.Option(help="Default: answer.")] = None,
    steps: Annotated[
        str | None, typer.Option(metavar="N|N-M", help="Replay only these steps of a run.")
    ] = None,
    data: Annotated[str | None, typer.Option(help="A run's training rows, if they moved.")] = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Grade a file's responses, or replay a run's samples and show which score differently."""
    is_run, out = file != "-" and Path(file).expanduser().is_dir(), sys.stdout
    columns = {"response_column": response_column, "answer_column": answer_column}
    for_runs = {"steps": steps, "data": data, "trust_remote_code": trust_remote_code}
    with handle_errors(), ConsoleLogHandler():
        for name in (name for name, value in (columns if is_run else for_runs).items() if value):
            kind = "a file" if is_run else "a run's folder"
            raise burnish.InputError(f"--{name.replace('_', '-')} applies only to {kind}.")
        if is_run and settings and not grader:
            raise burnish.InputError(
                f"{settings[0]!r}: name the reward that it sets with --grader."
            )
        source = grader or "math"
        item = {**dict(map(_parse_setting, settings or ())), "source": source}
        if is_run:
            results = burnish.replay(
                file,
                item if grader else None,
                steps=None if steps is None else _parse_steps(steps),
                data=data,
                trust_remote_code=trust_remote_code,
            )
            lines, has_scores = _print_differences(results, out)
        else:
            with _as_file(file) as path:
                rows = burnish.grade(path, item, **columns)
            for row in rows:
                print(json.dumps(row, default=str), file=out)
            lines, has_scores = _summary(rows, source), any(r["correct"] is not None for r in rows)
    print(*map(escape_control, lines), sep="\n", file=sys.stderr)
    if not has_scores:
        raise typer.Exit(1)


def _print_differences(
    results: Iterator[dict[str, Any]], out: TextIO
) -> tuple[Iterator[str], bool]:
    """Return the summary's lines, and whether any sample got a score."""
    from burnish.analysis.replay.summary import ReplaySummary

    summary, has_scores = ReplaySummary(), False
    for result in results:
        summary.add(result)
        has_scores |= not {"skipped", "unscorable"} & result.keys()
        if result["differs"]:
            print(json.dumps(result, default=str), file=out)
    return summary.lines(), has_scores


def _parse_steps(written: str) -> range:
    if not (found := re.fullmatch(r"(\d+)(?:-(\d+))?", written)):
        raise burnish.InputError(f"--steps: write one step or a range like 10-20, not {written!r}.")
    return range(int(found[1]), int(found[2] or found[1]) + 1)


def _parse_setting(written: str) -> tuple[str, Any]:
    key, equals, text = written.partition("=")
    if not (key and equals):
        raise burnish.InputError(f"{written!r}: write a setting as key=value, like time_limit=5.")
    if key == "source":
        raise burnish.InputError(f"{written!r}: write it as --grader {text}.")
    # Prose and patterns are full of what YAML would take for its own syntax.
    return key, text if key in ("rubric", "pattern") else parse_yaml(text, key)


@contextmanager
def _as_file(name: str) -> Iterator[str]:
    """Yield the path of a file, or of a copy of a pipe, since readers go over it twice."""
    if name not in ("-", "/dev/stdin") and not Path(name).is_fifo():
        yield name
        return
    with NamedTemporaryFile(suffix=".jsonl") as copy:
        with sys.stdin.buffer if name == "-" else open(name, "rb") as pipe:
            shutil.copyfileobj(pipe, copy)
        copy.flush()
        try:
            yield copy.name
        except burnish.InputError as error:
            error.args = (str(error).replace(copy.name, "stdin" if name == "-" else name),)
            raise


def _summary(rows: Sequence[Mapping[str, Any]], grader: str) -> Iterator[str]:
    from burnish.evaluation.intervals import ratio_estimate
    from burnish.rewards.api import PASS_OR_FAIL, group_by_prompt

    scored = [row for row in rows if row["correct"] is not None]
    if scored:
        yield _describe_accuracy(rows)
    if scored and grader not in PASS_OR_FAIL:
        groups = group_by_prompt(scored)
        totals = [sum(row["score"] for row in group) for group in groups]
        mean = ratio_estimate(totals, [*map(len, groups)])
        yield f"Mean score of {pluralize(len(scored), 'row')}: {mean.describe(percent=False)}"
    reasons = Counter(row["unscorable"] for row in rows if row["correct"] is None)
    unscorable = f"{pluralize(reasons.total(), 'row')} unscorable"
    yield f"{unscorable}, and counted as not correct:" if reasons else unscorable
    yield from (f"  {count:,}: {reason}" for reason, count in reasons.most_common(5))
    if scored and reasons:
        yield f"Without them, {_describe_accuracy(scored)}"


def _describe_accuracy(rows: Sequence[Mapping[str, Any]]) -> str:
    """Describe the accuracy, with an interval over problems, whose responses are correlated."""
    from burnish.evaluation.intervals import proportion_estimate
    from burnish.rewards.api import group_by_prompt

    groups = group_by_prompt(rows)
    totals = [sum(bool(row["correct"]) for row in group) for group in groups]
    rate, size = Fraction(sum(totals), len(rows)), Fraction(len(rows), len(groups))
    # These are the problems' accuracies, if all have equally many rows.
    weighted = [rate + (t - rate * len(g)) / size for t, g in zip(totals, groups, strict=True)]
    estimate = proportion_estimate([*map(float, weighted)]).describe(percent=True)
    problems = f", over {pluralize(len(groups), 'problem')}" if len(groups) < len(rows) else ""
    return f"{sum(totals):,} of {pluralize(len(rows), 'row')} correct: {estimate}{problems}"
