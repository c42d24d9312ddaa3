"""Rows as problems: a prompt in token ids, and what rewards need to judge a response."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import xxhash

from burnish.batch import Image
from burnish.data.columns import as_text, first_present, lookup, plain_name, scalar_text
from burnish.data.detection import NAMES
from burnish.data.messages import as_messages, as_tools, is_chat
from burnish.data.parts import FACTS, Keys, Part, Table, assemble
from burnish.data.records import BadRow, Record, Tally
from burnish.data.screening import Screen
from burnish.data.sources import find_origin, stable_json
from burnish.data.tokenising import Encoder
from burnish.errors import did_you_mean
from burnish.recipe.data import Columns, Data, Role, Rows, Source
from burnish.templates import Message

Prompt = str | list[Message]
"""Text, or chat messages."""

# In order of preference: verl's, GSM8K's and MATH's names, and common variants.
_PROMPTS = ("prompt", "question", "problem")
ANSWER_COLUMNS = (
    "reward_model.ground_truth",
    "answer",
    "ground_truth",
    "expected_answer",
    "solution",
)
_TOKENISED_TOGETHER = 1024


@dataclass(frozen=True, slots=True)
class Problem:
    prompt: Prompt
    tokens: tuple[int, ...]
    answer: str | None
    row: Mapping[str, Any]
    place: str
    images: tuple[Image, ...] = ()


def load_problems(settings: Data, encoder: Encoder, room: int) -> dict[Role, Part[Problem]]:
    """`room` is the longest prompt that is kept."""

    def prepare(source: Source | Rows, role: Role) -> Table[Problem]:
        origin, columns = find_origin(source, role), settings.columns_of(source)
        tally, digest = Tally(settings.skip_bad_rows), xxhash.xxh3_128()
        screen, kept = Screen(columns, settings.drop_if, tally), []
        names = filter(None, [*_PROMPTS, *ANSWER_COLUMNS, columns.prompt, columns.answer])
        for stream in origin.streams({*map(plain_name, names)}):
            for problem in _problems(screen.filter(stream), columns, encoder, tally):
                digest.update(stable_json([problem.row, problem.tokens]))
                if (length := len(problem.tokens)) > room:
                    fit = f"where {room} fit beside sampling.max_new_tokens"
                    tally.count(
                        "dropped", "too long", f"{problem.place}, with {length} tokens {fit}"
                    )
                else:
                    kept.append(problem)
        screen.check_columns_were_seen(origin.name)
        facts = np.array([_facts(problem) for problem in kept], FACTS)
        flags = sorted(screen.flags_seen)
        return Table(origin.name, kept.__getitem__, facts, tally, digest.hexdigest(), flags)

    return assemble(settings, prepare)


def _facts(problem: Problem) -> tuple[int, ...]:
    prompt, length = problem.prompt, len(problem.tokens)
    texts = [prompt] if isinstance(prompt, str) else [message["content"] for message in prompt]
    return *Keys.of(texts, texts), length, 0, length


def _problems(
    records: Iterator[Record], named: Columns, encoder: Encoder, tally: Tally
) -> Iterator[Problem]:
    prompt_column, answer_column = named.prompt, named.answer
    while chunk := list(islice(records, _TOKENISED_TOGETHER)):
        rendered = []
        for place, row in chunk:
            prompt_column = prompt_column or first_present(row, _PROMPTS)
            answer_column = answer_column or first_present(row, ANSWER_COLUMNS)
            with tally.reading(place):
                prompt = _read_prompt(row, prompt_column)
                column = named.system or first_present(row, NAMES["system"])
                system = as_text(lookup(row, column), repr(column), required=False)
                rendering = encoder.renderer.prompt(
                    prompt, as_tools(row.get("tools"), "'tools'"), system
                )
                answer = (scalar_text(lookup(row, answer_column)) or "").strip() or None
                rendered.append((rendering, prompt, answer, row, place))
                columns = ", ".join(filter(None, [prompt_column, answer_column]))
                tally.count("format", f"prompt ({columns})", place)
        encoded = encoder.encode([item[0].passages[0] for item in rendered], close=False)
        for tokens, (rendering, prompt, answer, row, place) in zip(encoded, rendered, strict=True):
            with tally.reading(place):
                if isinstance(tokens, BadRow):
                    raise tokens
                for note in rendering.notes:
                    tally.count("noted", note, place)
                yield Problem(prompt, tuple(tokens.ids), answer, row, place)


def _read_prompt(row: Mapping[str, Any], column: str | None) -> Prompt:
    if column is None:
        raise BadRow(
            f"no prompt column (looked for {', '.join(_PROMPTS)}). "
            f"Set data.columns.prompt to one of: {', '.join(map(str, row))}"
        )
    value = lookup(row, column)
    if value is None:
        raise BadRow(f"the column {column!r} is missing. {did_you_mean(column, map(str, row))}")
    if not is_chat(value) and not isinstance(value, list):
        return as_text(value, f"the prompt in {column!r}")
    messages = as_messages(value, repr(column))
    if messages[-1]["role"] == "assistant":
        raise BadRow("the prompt ends with the assistant's turn. Remove that turn")
    return messages
