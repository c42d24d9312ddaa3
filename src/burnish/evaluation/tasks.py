"""A task made ready for one model: its problems in tokens, its rewards and its metrics."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import xxhash

from burnish.config import Recipe
from burnish.config.rewards import CALL_SETTINGS, RewardConfig
from burnish.config.tasks import TEXT_METRICS, TaskConfig
from burnish.data import Encoder, Prompt
from burnish.data.prompts import fingerprint_bytes
from burnish.data.sources import stable_json
from burnish.evaluation.held_out_rows import HeldOutRows
from burnish.evaluation.metrics import choose_metrics, rewards_by_name
from burnish.evaluation.problems import ProblemSet, held_out_problems, reward_kinds, task_problems
from burnish.models import ModelSpec
from burnish.rewards import WeightedRewards
from burnish.rollouts.generator import TrajectoryGenerator
from burnish.sampling import SamplingParams
from burnish.templates import ReplyParser
from burnish.utils.checksums import hash_file
from burnish.utils.console import pluralize
from burnish.utils.errors import InputError, rewrite_error
from burnish.utils.secrets import redact

log = logging.getLogger(__name__)

_DEFAULT_NEW_TOKENS, _LIMIT_BUCKETS = 2048, 16


@dataclass(frozen=True)
class EvalTask:
    config: TaskConfig
    """The settings, with the rewards, metrics and response limit resolved."""
    problem_set: ProblemSet
    generator: TrajectoryGenerator
    sampling: SamplingParams
    context: int
    """The longest that a prompt and its response may be."""
    template: str | None
    """It decides how a reply is parsed, even where the prompts come out the same."""

    @property
    def problems(self) -> Sequence[Prompt]:
        return self.problem_set.problems

    @cached_property
    def reward_configs(self) -> dict[str, RewardConfig]:
        return rewards_by_name(self.config, self.generator.rewards)

    def limit(self, problem: Prompt) -> int:
        """Return the response limit. It is rounded down, so that many prompts share a batch."""
        if not problem.tokens:
            return 0
        room, step = self.context - len(problem.tokens), self.context // _LIMIT_BUCKETS
        if room >= self.sampling.max_new_tokens:
            return self.sampling.max_new_tokens
        return max(0, room - room % step if 0 < step < room else room)

    @property
    def longest(self) -> int:
        if self.generator.multi_turn:
            return self.context
        lengths = (len(p.tokens) + self.limit(p) for p in self.problems if self.limit(p))
        return max(lengths, default=1)

    @property
    def keeps_scores(self) -> bool:
        """Whether scores may be reused. No fingerprint shows a change in code or a server."""
        return not (self.generator.multi_turn or reward_kinds(self.config) & {"function", "url"})

    def try_rewards(self) -> list[str]:
        """Return a line about each reward. Functions and servers score a made-up response."""
        with _naming(self.config):
            if self.generator.multi_turn:  # They are the run's, and are tried on its episode.
                return []
            return self.generator.rewards.dry_run(next(filter(self.limit, self.problems)))

    @cached_property
    def rows_fingerprint(self) -> str:
        return xxhash.xxh3_64_hexdigest(b"".join(stable_json(p.row) for p in self.problems))

    @cached_property
    def scoring_fingerprint(self) -> str:
        """A hash of all that decides a given reply's score. It is the same for every model."""
        runner, rewards = self.generator.multi_turn, self.reward_configs.values()
        settings = [
            [_code_version(), self.rows_fingerprint, [problem.answer for problem in self.problems]],
            [reward.model_dump(exclude={*CALL_SETTINGS}) for reward in rewards],
            [self.generator.rewards.fingerprints, runner and runner.fingerprint],
        ]
        return xxhash.xxh3_64_hexdigest(stable_json(settings))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that decides the responses and scores, besides the weights and seed."""
        runner, sampling = self.generator.multi_turn, self.sampling
        settings = [
            [self.config.slug, self.config.samples, self.context, self.scoring_fingerprint],
            [repr(replace(sampling, stop_ids=frozenset())), sorted(sampling.stop_ids)],
            [self.template, runner and runner.settings.model_dump()],
        ]
        digest = xxhash.xxh3_128(stable_json(settings))
        for problem in self.problems:
            digest.update(fingerprint_bytes(problem))
        return digest.hexdigest()


@dataclass(frozen=True)
class EvalContext:
    """The model that tasks are prepared for, and the run whose held-out rows they may use."""

    source: ModelSpec
    max_length: int
    device: str
    run: Recipe | None = None
    held_out: Callable[[], HeldOutRows] | None = None
    recorded: Mapping[str, str] | None = None
    """The fingerprints that the run took of its rewards."""


def build_task(config: TaskConfig, context: EvalContext, stack: ExitStack) -> EvalTask:
    """Prepare a task for one model. `stack` closes its rewards and its environment."""
    source, max_length = context.source, context.max_length
    run = context.run if config.is_held_out else None
    with _naming(config):
        if config.is_held_out and run is None:
            raise InputError("the model is not from a run. Name the run whose rows to use: --run.")
        config = _as_in_run(config, run) if run else config
        system = run.data.system_prompt if run else source.tokens.prompting.system_prompt
        encoder = Encoder.of(source, config.system_prompt or system)
        if run and context.held_out:
            problem_set = held_out_problems(config, run, context.held_out(), encoder, max_length)
            config = _grading_calls(config, problem_set, encoder.parser)
        else:
            problem_set = task_problems(config, encoder, max_length)
        rewards = WeightedRewards(
            config.reward, context.device, tokenizer=source.tokenizer, recorded=context.recorded
        )
        stack.callback(rewards.close)
        rewards.check(problem_set.problems)
        length = min(max_length, int(run.train.max_length)) if run else max_length
        generator = stack.enter_context(
            closing(TrajectoryGenerator.of(run, encoder, rewards, length))
        )
        metrics = choose_metrics(config, rewards, problem_set.problems, bool(generator.multi_turn))
    limit = _DEFAULT_NEW_TOKENS if config.max_new_tokens == "auto" else config.max_new_tokens
    config = config.model_copy(update={"metrics": metrics, "max_new_tokens": limit})
    sampling = config.model_dump(include={"temperature", "top_p", "top_k", "repetition_penalty"})
    params = SamplingParams(limit, source.tokens.stop_ids, **sampling)
    template = source.template.text if source.template else None
    task = EvalTask(config, problem_set, generator, params, max_length, template)
    for warning in _warnings(task):
        log.warning("task %s: %s", config.name, warning)
    return task


def check_without_model(task: TaskConfig) -> None:
    """Check a task's rewards, rows and metrics. The rows of held_out need a run to be read."""
    with _naming(task), closing(WeightedRewards(task.reward)) as rewards:
        if task.is_held_out:
            return
        problems = task_problems(task, None).problems
        rewards.check(problems)
        choose_metrics(task, rewards, problems, False)


def _as_in_run(task: TaskConfig, run: Recipe) -> TaskConfig:
    if not run.method.samples:
        return task
    limit = run.sampling.max_new_tokens if task.max_new_tokens == "auto" else task.max_new_tokens
    changes: dict[str, Any] = {"reward": task.reward or run.reward, "max_new_tokens": limit}
    if task.data is not None and not task.changed("columns"):
        changes["columns"] = run.data.columns
    if task.data is not None and not task.prompt:
        changes["prompt"] = run.data.prompt
    return task.model_copy(update=changes)


def _grading_calls(task: TaskConfig, problem_set: ProblemSet, parser: ReplyParser) -> TaskConfig:
    """Grade the turns of chats with tools by their calls, unless the task says otherwise."""
    only_words = task.metrics and {*task.metrics} <= {*TEXT_METRICS}
    if task.reward or only_words or not problem_set.with_tools:
        return task
    if parser.tool_call_error:
        raise InputError(
            f"the held-out chats have tools, but {parser.tool_call_error}. "
            "To score only the replies in words, set metrics=rouge."
        )
    return task.model_copy(update={"reward": ["tool_call"]})


def _warnings(task: EvalTask) -> Iterator[str]:
    problem_set = task.problem_set
    if problem_set.trained_on:
        yield f"left out {pluralize(problem_set.trained_on, 'row')} as also in the training data."
    for reason, entry in problem_set.dropped.items():
        yield f"left out {pluralize(entry['rows'], 'row')} as {reason}. First: {entry['first']}."
    for reason, entry in problem_set.noted.items():
        yield f"{pluralize(entry['rows'], 'row')}: each {reason}. First: {entry['first']}."
    if task.config.samples > 1 and task.config.temperature == 0 and not task.generator.multi_turn:
        yield "at a temperature of 0, all samples of a prompt are the same. Ask for one."
    limits, wanted = [task.limit(p) for p in task.problems], task.sampling.max_new_tokens
    if not any(problem.tokens for problem in task.problems):
        raise InputError(f"task {task.config.name}: the model's template can write no prompt.")
    if not any(limits):
        raise InputError(f"task {task.config.name}: no prompt fits in {task.context} tokens.")
    if refused := [problem.place for problem in task.problems if not problem.tokens]:
        yield (
            f"the model's template cannot write {pluralize(len(refused), 'prompt')}, counted as "
            f"not right. First: {refused[0]}."
        )
    if unfit := limits.count(0) - len(refused):
        yield f"no room for a response to {pluralize(unfit, 'prompt')}, counted as not right."
    if lowered := [limit for limit in limits if 0 < limit < wanted]:
        yield (
            f"a context of {task.context} tokens has no room for {wanted} new ones after "
            f"{pluralize(len(lowered), 'prompt')}. The lowest limit is {min(lowered)}."
        )


@cache
def _code_version() -> str:
    """Return a hash of the code that scores, so that no score outlives a change to it."""
    package, digest = Path(__file__).parents[1], xxhash.xxh3_128(version("math-verify").encode())
    for name in ("templates", "rewards", "rollouts", "evaluation"):
        for path in sorted((package / name).rglob("*.py")):
            hash_file(digest, path)
    return digest.hexdigest()


def _naming(task: TaskConfig) -> AbstractContextManager[None]:
    return rewrite_error(lambda message: redact(f"task {task.name}: {message}"))
