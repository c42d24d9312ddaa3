"""Find a task's problems: in its own data, or among a run's held-out rows."""

import math
from collections.abc import Callable, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from burnish.config import Recipe
from burnish.config.data import DataConfig
from burnish.config.rewards import RewardConfig
from burnish.config.tasks import TaskConfig
from burnish.data import Encoder, Prompt
from burnish.data.examples import ChatExample, TextExample
from burnish.data.prompts import PromptTemplate, load_task_prompts
from burnish.data.rows import BadRow, RowStats
from burnish.data.turns import read_examples, turn_keys
from burnish.evaluation.held_out_rows import Events, HeldOutRow, HeldOutRows, among, problem_keys
from burnish.rewards.registry import ANSWER_GRADERS
from burnish.templates import ChatTemplateError
from burnish.utils.errors import InputError, rewrite_error


class ProblemSet(NamedTuple):
    """A task's problems. One that the model's template refuses has no tokens."""

    problems: list[Prompt]
    dropped: Events
    noted: Events
    trained_on: int = 0
    """Rows that are left out because they are in the training data."""
    chats: Sequence[int] = ()
    """For each problem, a number that the turns of one chat share. Empty if all are apart."""
    with_tools: Set[int] = frozenset()
    """The problems that are turns of a chat with tools."""


def held_out_problems(
    task: TaskConfig, run: Recipe, kept: HeldOutRows, encoder: Encoder, context: int
) -> ProblemSet:
    """Return the problems of a held_out task, less those that were trained on."""
    if task.data is None:
        return _problems_of(kept, task, encoder, context, run.needs_prompts)
    is_like_the_runs = not (reward_kinds(task) - {"tool_call"} or task.changed("prompt", "columns"))
    if is_like_the_runs and not run.method.samples:
        chats = _chats(task, run, encoder).without(kept.training_keys)
        return _problems_of(chats, task, encoder, context)

    def trained_on(problems: list[Prompt]) -> list[bool]:
        keys = [problem_keys(problem, bool(run.multi_turn)) for problem in problems]
        return among(keys, kept.training_keys)

    return task_problems(task, encoder, context, trained_on, run.needs_prompts)


def task_problems(
    task: TaskConfig,
    encoder: Encoder | None,
    context: float = math.inf,
    trained_on: Callable[[list[Prompt]], list[bool]] | None = None,
    needs_prompt: bool = True,
) -> ProblemSet:
    """Return the problems of a task's data. Without an encoder, they are not tokenized."""
    chat = encoder is None or encoder.template is not None
    template = PromptTemplate(task.prompt, chat) if task.prompt else None
    with rewrite_error(_with_task_keys):
        part = readable = load_task_prompts(
            _data_config(task), encoder, template, context, needs_prompt
        )
        if encoder and part.events("dropped"):
            # A row that only this model's template refuses is still one of the problems.
            readable = load_task_prompts(
                _data_config(task), None, template, needs_prompt=needs_prompt
            )
    encoded = {problem.place: problem for problem in part} if readable is not part else {}
    chosen = readable if trained_on else readable.first(task.limit)
    problems = [encoded.get(problem.place, problem) for problem in chosen]
    trained = trained_on(problems) if trained_on else []
    if trained and all(trained):
        raise InputError(f"all {len(trained)} rows are also in the training data. Give others.")
    if trained:
        problems = list(compress(problems, np.logical_not(trained)))[: task.limit]
    return ProblemSet(problems, readable.events("dropped"), part.events("noted"), sum(trained))


def _problems_of(
    held_out: HeldOutRows,
    task: TaskConfig,
    encoder: Encoder,
    context: int,
    needs_prompt: bool = True,
) -> ProblemSet:
    """Tokenize the problems of the rows within the task's limit."""
    if not held_out.rows:
        cause = "the run held no rows out"
        if held_out.trained_on:
            cause = f"all {held_out.trained_on} held-out rows are also in the training data"
        raise InputError(
            f"{cause}. Give rows that it did not train on as the task's data, or train with "
            "data.eval or data.eval_ratio."
        )
    rows, stats = held_out.first(task.limit), RowStats()
    needs_words = bool(reward_kinds(task) & {*ANSWER_GRADERS})  # They cannot score a bare call.
    with_calls = any(row.has_tools for row in rows)
    problems: list[Prompt] = []
    chat_ids: dict[int, int] = {}
    chats, with_tools = [], set()
    for row in rows:
        for problem in _as_in_training(row, encoder).problems(with_calls):
            has_reply = problem.answer or (problem.row.get("tool_calls") and not needs_words)
            if (needs_prompt and not problem.prompt) or (row.turns and not has_reply):
                stats.count("dropped", "lacking a prompt with a reply in words", problem.place)
                continue
            with_tools |= {len(problems)} if row.has_tools else set()
            chats.append(chat_ids.setdefault(row.keys[0], len(chat_ids)))
            problems.append(_tokenized(problem, row, encoder, context))
    if not problems:
        raise InputError("the held-out rows hold no prompts with replies. Use another task.")
    shared = chats if len(chat_ids) < len(chats) else []
    dropped = {**held_out.dropped, **stats.of("dropped")}
    return ProblemSet(problems, dropped, {}, held_out.trained_on, shared, with_tools)


def _as_in_training(row: HeldOutRow, encoder: Encoder) -> HeldOutRow:
    """Turn the template's thinking on for a chat whose replies reason, as training does."""
    whole = row.problem
    if isinstance(whole.prompt, list) and row.turns:
        with suppress(BadRow, ChatTemplateError):
            chat = ChatExample(whole.prompt, whole.tools, row.turns[0], (), whole.template_args)
            (side,) = encoder.renderer.sides(chat)
            assert isinstance(side, ChatExample)
            return replace(row, problem=replace(whole, template_args=side.template_args))
    return row


def _tokenized(problem: Prompt, row: HeldOutRow, encoder: Encoder, context: int) -> Prompt:
    with suppress(BadRow, ChatTemplateError):
        if row.is_plain:
            plain = encoder.renderer.replies(TextExample(str(problem.prompt), "")).passages
            (found,) = encoder.encode(plain, close=False, limit=context)
            return problem if isinstance(found, BadRow) else replace(problem, tokens=(*found.ids,))
        inputs = problem.prompt, problem.tools, problem.system, problem.images
        _, tokens, images = encoder.prompt(*inputs, problem.template_args, context)
        return replace(problem, tokens=tokens, images=images)
    return replace(problem, tokens=(), images=())


def _chats(task: TaskConfig, run: Recipe, encoder: Encoder) -> HeldOutRows:
    """Read the task's rows as SFT reads its own, so that each turn is a problem."""
    settings = _data_config(task).model_copy(update={"tools": run.data.tools})
    with rewrite_error(_with_task_keys):
        examples, all_stats = read_examples(settings, "task", "text", encoder.image_use)
        rows = [HeldOutRow.of_example(row, list(turn_keys(row.example))) for row in examples]
    dropped: dict[str, dict[str, Any]] = {}
    for reason, entry in (pair for stats in all_stats for pair in stats.of("dropped").items()):
        dropped.setdefault(reason, entry | {"rows": 0})["rows"] += entry["rows"]
    return HeldOutRows(rows, 0, np.empty(0, np.uint64), dropped)


def reward_kinds(task: TaskConfig) -> set[str | None]:
    return {RewardConfig.of(item).kind for item in task.reward}


def _data_config(task: TaskConfig) -> DataConfig:
    reading = {"train": task.data, "columns": task.columns, "skip_bad_rows": task.skip_bad_rows}
    return DataConfig.model_validate({**reading, "eval": None})


def _with_task_keys(message: str) -> str:
    """Rewrite a message that names a recipe's keys so that it names a task's."""
    message = message.replace("data.task", "data").replace("data.train", "data")
    for key in ("columns", "skip_bad_rows"):
        message = message.replace(f"data.{key}", key)
    return message.replace("no task split", "no test split")
