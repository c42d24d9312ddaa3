"""The rows that a run held out, as problems in the run's own prompt format."""

import logging
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any, NamedTuple

from burnish.data import Encoder, Part, Problem, load_examples, load_problems
from burnish.data.records import Tally
from burnish.data.replies import reply_problems
from burnish.errors import InputError
from burnish.recipe import Recipe
from burnish.recipe.data import Role
from burnish.recipe.methods import OnlineMethod, Sft

log = logging.getLogger(__name__)


class Asked(NamedTuple):
    problems: list[Problem]
    dropped: Mapping[str, Mapping[str, Any]]
    """For each reason: how many rows, and the first of them."""
    noted: Mapping[str, Mapping[str, Any]]


def held_out_problems(
    run: Recipe,
    recorded: Mapping[str, Any],
    encoder: Encoder,
    limit: int | None,
    check: Callable[[], None],
) -> Asked:
    """`run` is resolved. Its lengths decide which rows were dropped, and so the split."""
    role: Role = "eval" if run.data.has("eval") else "test"
    if not run.data.has(role):
        raise InputError(
            "the run held no rows out. Give rows that it did not train on as the task's data, "
            "or train with data.eval or data.eval_ratio."
        )
    length = int(run.train.max_length)
    if isinstance(run.method, OnlineMethod):
        reply = run.environment.max_tokens if run.environment else run.sampling.max_new_tokens
        part = load_problems(run.data, encoder, length - int(reply))[role]
        _compare(part, recorded.get(role))
        return Asked(list(part.first(limit)), part.events("dropped"), {})
    rows, tally = load_examples(run.data, run.method, encoder, length, check)[role], Tally(True)
    _compare(rows, recorded.get(role))
    pairs = not isinstance(run.method, Sft)
    problems = list(islice(reply_problems(run.data, role, rows, encoder, pairs, tally), limit))
    if not problems:
        raise InputError("the run's held-out rows hold no prompts with replies. Use another task.")
    return Asked(problems, tally.of("dropped"), {})


def _compare(part: Part[Any], recorded: Mapping[str, Any] | None) -> None:
    if recorded and recorded["fingerprint"] != part.fingerprint:
        log.warning(
            "The run's rows, or their tokens, have changed since it began. These may not be the "
            "rows that it held out, and it may have trained on some."
        )
