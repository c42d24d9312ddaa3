"""Rows as problems: a prompt in token ids, and what rewards need to judge a response."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from typing import Any

import xxhash
from jinja2 import TemplateError

from burnish.data.columns import Prompt, find_column, no_column_error, read_answer, read_prompt
from burnish.data.files import Record
from burnish.data.sources import Role, read_source
from burnish.errors import InputError, first_line
from burnish.recipe.schema import Columns, Rows, Source

_TOKENISED_TOGETHER = 1024
# Some templates print the date, and a run must repeat and resume on any day.
_TODAY = datetime(2026, 1, 1)
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


@dataclass(frozen=True, slots=True)
class Problem:
    prompt: Prompt
    tokens: tuple[int, ...]
    answer: str | None
    row: Mapping[str, Any]
    place: str


@dataclass(frozen=True)
class ProblemSet:
    problems: list[Problem]
    overlong: int
    """Rows that were dropped because their prompt is too long."""
    fingerprint: str
    """Changes with the rows, and with how the tokenizer and its template render them."""


def load_problems(
    source: Source | Rows, role: Role, columns: Columns, tokenizer: Any, longest_prompt: int
) -> ProblemSet:
    problems, overlong, digest = [], [], xxhash.xxh3_128()
    for problem in _problems(read_source(source, role), columns, tokenizer):
        digest.update(json.dumps([problem.row, problem.tokens], default=_stable_text).encode())
        if len(problem.tokens) > longest_prompt:
            overlong.append(len(problem.tokens))
        else:
            problems.append(problem)
    if overlong and not problems:
        raise InputError(
            f"data.{role}: all {len(overlong)} prompts are too long: the shortest has "
            f"{min(overlong)} tokens, and there is room for {longest_prompt}. "
            "Raise train.max_length or lower sampling.max_new_tokens."
        )
    if not problems:
        name = "the list" if isinstance(source, Rows) else source.path
        raise InputError(f"data.{role}: {name} holds no rows.")
    return ProblemSet(problems, len(overlong), digest.hexdigest())


def _stable_text(value: Any) -> str:
    """An object's default text holds its address, which would change the fingerprint each time."""
    return type(value).__name__ if " at 0x" in str(value) else str(value)


def _problems(records: Iterator[Record], columns: Columns, tokenizer: Any) -> Iterator[Problem]:
    prompt_column = answer_column = None
    while chunk := list(islice(records, _TOKENISED_TOGETHER)):
        for place, row in chunk:
            if not isinstance(row, Mapping):
                raise InputError(f'{place}: a row must be an object, like {{"prompt": "..."}}.')
        if prompt_column is None:
            place, first = chunk[0]
            prompt_column = find_column(first, "prompt", columns.prompt, place)
            answer_column = find_column(first, "answer", columns.answer, place)
            if prompt_column is None:
                raise no_column_error("prompt", first, place)
        prompts = [read_prompt(row, prompt_column, place) for place, row in chunk]
        encoded = _encode(prompts, [place for place, _ in chunk], tokenizer)
        for (place, row), prompt, tokens in zip(chunk, prompts, encoded, strict=True):
            if not tokens:
                raise InputError(f"{place}: the tokenizer makes no tokens of this prompt.")
            yield Problem(prompt, tuple(tokens), read_answer(row, answer_column), row, place)


def _encode(prompts: Sequence[Prompt], places: Sequence[str], tokenizer: Any) -> list[list[int]]:
    template = tokenizer.get_chat_template() if tokenizer.chat_template else ""
    template = _DATE_CALL.sub(lambda call: json.dumps(_TODAY.strftime(call[2])), template)
    texts = [_render(*pair, tokenizer, template) for pair in zip(prompts, places, strict=True)]
    # A template writes its own special tokens, and adding them again would double the first.
    return tokenizer(texts, add_special_tokens=not template, verbose=False).input_ids


def _render(prompt: Prompt, place: str, tokenizer: Any, template: str) -> str:
    if template:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        try:
            prompt = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False, chat_template=template
            )
        except TemplateError as error:
            raise InputError(
                f"{place}: the chat template refuses it: {first_line(error)}."
            ) from None
    if not isinstance(prompt, str):
        raise InputError(
            f"{place}: the prompt is a chat, but the tokenizer has no chat template. "
            "Use text prompts, or set model.tokenizer to one that has a template."
        )
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise InputError(f"{place}: the prompt holds half of a Unicode surrogate pair.") from None
    return prompt
