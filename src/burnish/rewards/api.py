"""Grade responses that already exist."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from burnish.config import Recipe
from burnish.config.data import ColumnsConfig
from burnish.config.env_vars import expand_env_vars
from burnish.config.error_messages import explain_errors
from burnish.config.rewards import RewardConfig, RewardItem
from burnish.data import Prompt
from burnish.data.examples import PromptExample
from burnish.data.parsers import columns
from burnish.data.parsers.columns import first_present, is_blank, lookup, parse_nested, scalar_text
from burnish.data.parsers.detection import ANSWER_COLUMNS
from burnish.data.parsers.messages import as_messages, is_chat
from burnish.data.parsers.notes import RowNotes
from burnish.data.parsers.row_parser import RowParser
from burnish.data.readers import read_file
from burnish.data.rows import BadRow, RawRow
from burnish.data.sources import stable_json
from burnish.rewards.base import AnswerGrader, Reward, RewardContext, RewardInput, Score
from burnish.rewards.inputs import TextDecoder
from burnish.rewards.monitor import TracebackLogger
from burnish.rewards.registry import BUILTINS, load_rewards
from burnish.rewards.weighted import finite_or_failure
from burnish.templates import ParsedReply, ReplyParser
from burnish.templates.reasoning import ReasoningTags
from burnish.utils.calls import CallFailure
from burnish.utils.errors import InputError
from burnish.utils.secrets import redact

Row = dict[str, Any]

_RESPONSES = ("response", "completion")
_QUESTIONS = ("prompt", "question", "problem", "instruction", "input", "query", "messages")
_PROBLEM_IDS = ("problem_id", "question_id", "prompt_id", "task_id", "doc_id", "unique_id", "id")
PASS_OR_FAIL = tuple(name for name, kind in BUILTINS.items() if kind.is_binary)


def grade(
    rows: str | os.PathLike[str] | Iterable[Mapping[str, Any]],
    grader: RewardItem | Mapping[str, Any] = "math",
    *,
    response_column: str | None = None,
    answer_column: str | None = None,
) -> list[Row]:
    """Return the rows of a file or a list, each with `correct` added: True, False or None.

    None means that the row could not be scored, and `unscorable` then says why. `grader` is
    written as a recipe's reward is. One that gives partial credit also adds `score`.
    """
    (reward,) = load_rewards([grader_settings(grader)], "cpu", TextDecoder())
    with closing(reward):
        reader = _SampleReader(response_column, answer_column, isinstance(reward, AnswerGrader))
        read = [reader.read(record) for record in _records(rows, reader.names)]
        if not read:
            raise InputError(f"{rows if _is_path(rows) else 'rows'}: there is nothing to grade.")
        samples, context = [s for _, s in read if isinstance(s, RewardInput)], RewardContext()
        if samples:
            reward.check([sample.problem for sample in samples])
        scores = reward(samples, context)
    TracebackLogger(reward.label).show(scores)
    results = _results(scores, context, reward)
    return [
        {name: value for name, value in row.items() if name != "unscorable"}
        | (next(results) if isinstance(sample, RewardInput) else _unscorable(sample))
        for row, sample in read
    ]


def group_by_prompt(rows: Iterable[Mapping[str, Any]]) -> list[list[Mapping[str, Any]]]:
    """Group the rows that answer one problem. A row that does not say which stands alone."""
    groups: defaultdict[Any, list[Mapping[str, Any]]] = defaultdict(list)
    for index, row in enumerate(rows):
        names = [name for name in _QUESTIONS if not is_blank(lookup(row, name))]
        names = names or [name for name in _PROBLEM_IDS if not is_blank(lookup(row, name))][:1]
        answer = first_present(row, ANSWER_COLUMNS)
        key = stable_json([lookup(row, name) for name in (*names, answer)]) if names else index
        groups[key].append(row)
    return list(groups.values())


class _SampleReader:
    def __init__(self, response: str | None, answer: str | None, needs_answer: bool) -> None:
        self._responses = (response,) if response else _RESPONSES
        self._answers = (answer,) if answer else ANSWER_COLUMNS
        self._needs_only_answer = needs_answer
        self._needs_answer = needs_answer or answer is not None
        self.names = {*map(columns.normalize_name, (*self._responses, *self._answers))}

    def read(self, record: RawRow) -> tuple[Mapping[str, Any], RewardInput | str]:
        """Return the row, and its sample or why it has none."""
        place, row = record
        try:
            if not isinstance(row, Mapping):
                raise row if isinstance(row, BadRow) else BadRow("a row must be an object")
            return row, self._sample(row, place)
        except BadRow as cause:
            raise InputError(f"{place}: {str(cause).rstrip('.')}.") from None

    def _sample(self, row: Mapping[str, Any], place: str) -> RewardInput | str:
        response = _required(row, self._responses, "response")
        if self._needs_answer and is_blank(_required(row, self._answers, "answer")):
            return "the row has no answer"
        if response is None:
            return "the row has no response"
        given = lookup(row, first_present(row, self._answers))
        if self._needs_answer and scalar_text(given) is None and self._answers == ANSWER_COLUMNS:
            raise BadRow(f"the answer must be text or a number, not {given!r:.60}")
        question = self._question(row)
        prompt, tools = question.prompt or "", question.tools
        # Graders that need the answer's own type look for it under the usual names.
        seen = row if self._answers == ANSWER_COLUMNS else {**row, "answer": given}
        answer = (scalar_text(given) or "").strip() or None
        problem = Prompt(
            prompt=prompt,
            tokens=(),
            answer=answer,
            row=seen,
            place=place,
            system=question.system,
            tools=tools,
            template_args=question.template_args,
            reference=given,
        )
        if is_chat(response):
            return _from_messages(problem, response)
        if (text := scalar_text(response)) is None:
            raise BadRow(f"the response must be text, not {response!r:.60}")
        reply = ReplyParser().parse(prompt if isinstance(prompt, str) else "", text, tools)
        return RewardInput(problem, (), reply.text, reply=reply)

    def _question(self, row: Mapping[str, Any]) -> PromptExample:
        """Read the prompt as RL would. A row need not have one."""
        filled = {key: value for key, value in row.items() if not is_blank(value)}
        config = ColumnsConfig(ignore=[*self._responses, *self._answers])
        reader = RowParser("prompts", config, (), frozenset({"prompt"}), honors_flags=False)
        try:
            return reader.read(filled, RowNotes())[1][0]
        except BadRow:
            if not self._needs_only_answer:
                raise
            return PromptExample(None, "", None, {}, None)


def _from_messages(problem: Prompt, response: Any) -> RewardInput:
    """Read a chat response. A model wrote its last turn, so a broken one is merely wrong."""
    items = parse_nested(response, "the response")
    items = lookup(items, "messages") or items
    last = items[-1] if isinstance(items, list) else items
    try:
        messages = as_messages(response, "the response")
    except BadRow:
        has_calls = bool(lookup(last, "tool_calls"))
        is_broken = has_calls or is_blank(lookup(last, "content"))
        if lookup(last, "role") != "assistant" or not is_broken:
            raise
        return RewardInput(problem, (), "", reply=ParsedReply(has_malformed_call=has_calls))
    text = messages[-1]["content"]
    if reasoning := messages[-1].get("thinking"):
        text = ReasoningTags().before_reasoning + reasoning + ReasoningTags().after_reasoning + text
    reply = ReplyParser().parse("", text, problem.tools)
    if calls := messages[-1].get("tool_calls"):
        reply = replace(reply, tool_calls=calls, calls_in_content=False)
    is_episode = len(messages) > 1 and messages[0]["role"] == "assistant"
    return RewardInput(problem, (), reply.text, messages if is_episode else (), reply=reply)


def _required(row: Mapping[str, Any], names: Sequence[str], role: str) -> Any:
    if not any(columns.has_column(row, name) for name in names):
        raise BadRow(
            f"no {role} column (looked for {', '.join(names)}). "
            f"Set --{role}-column to one of: {', '.join(map(str, row))}"
        )
    return lookup(row, first_present(row, names))


def grader_settings(grader: Any) -> RewardConfig:
    item = expand_env_vars(dict(grader) if isinstance(grader, Mapping) else grader)
    try:
        # As part of a recipe, so that a mistake is explained as it is there.
        Recipe.model_validate({"reward": [item]})
    except ValidationError as error:
        if faults := [line for line in explain_errors(error) if line.startswith("reward")]:
            message = " ".join(faults).replace("reward.", "").removeprefix("reward: ")
            raise InputError(redact(f"grader: {message}")) from None
    settings = RewardConfig.of(item)
    for name in settings.changed("weight"):
        raise InputError(f"grader: {name} has no effect on one grader alone. Remove it.")
    return settings


def _is_path(rows: object) -> bool:
    return isinstance(rows, str | os.PathLike)


def _records(rows: Any, names: set[str]) -> Iterator[RawRow]:
    if not _is_path(rows):
        return (RawRow(f"row {number}", row) for number, row in enumerate(rows, start=1))
    if not (path := Path(rows).expanduser()).is_file():
        raise InputError(f"{rows}: there is no such file. Paths start from {Path.cwd()}.")
    return read_file(path, names)


def _results(scores: Sequence[Score], context: RewardContext, reward: Reward) -> Iterator[Row]:
    for index, score in enumerate(map(finite_or_failure, scores)):
        if score is None or isinstance(score, CallFailure):
            reason = score.reason if score else "does not apply"
            yield _unscorable(redact(f"{reward.label} {reason}"))
            continue
        details = {name: values[index] for name, values in context.extras.items()}
        yield {"correct": score >= 1} | ({} if reward.is_binary else {"score": score}) | details


def _unscorable(reason: str) -> Row:
    return {"correct": None, "unscorable": reason}
