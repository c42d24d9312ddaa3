"""Play one episode of a recipe's environment or agent, to show it before training."""

import logging
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass

from burnish.data import Prompt
from burnish.models import load_frozen
from burnish.models.load import frozen_estimate, frozen_hardware
from burnish.rewards.inputs import TextDecoder
from burnish.rollouts.trajectory import Trajectory
from burnish.runs.plan.plan import Plan
from burnish.sampling import LocalEngine, Request, Response, SamplingParams, Session
from burnish.sampling.session import BlockingSession
from burnish.trainer.sizes import USABLE_MEMORY
from burnish.utils.console import pluralize
from burnish.utils.errors import InputError

log = logging.getLogger(__name__)

_PREFILL_TOKENS = 2048
_ENDINGS = {"stop": "", "length": ", and was cut off", "turns": ", and ran out of turns"}


@dataclass(frozen=True)
class TrialEpisode:
    trajectory: Trajectory
    lines: list[str]
    rewards: list[str]
    warnings: list[str]


def play_episode(plan: Plan, problem: Prompt, load_weights: bool) -> TrialEpisode | None:
    """Only an episode that fails before its first reply is an error: later, it may be chance."""
    rollouts = plan.algorithm.rollouts
    if not rollouts or not (runner := rollouts.trajectories.multi_turn):
        return None
    generator, why_not = rollouts.trajectories, _why_no_weights(plan, load_weights)

    async def play() -> tuple[Trajectory, list[str]]:
        async with AsyncExitStack() as after_scoring:
            prompts = [(plan.recipe.train.seed, problem)]
            (played,) = await generator.generate(prompts, 1, rollouts.params, None, after_scoring)
            if played.failure:
                return played, []
            return played, await generator.scheduler.on_main_thread(
                lambda: plan.rewards.dry_run(problem, played.reward_input)
            )

    with _made_up(plan, problem) if why_not else _model(plan) as session:
        trajectory, rewards = generator.scheduler.run(play(), session)
    if trajectory.failure and not trajectory.turns:
        raise InputError(runner.explain(trajectory.failure))
    warnings = [runner.explain(trajectory.failure)] if trajectory.failure else []
    return TrialEpisode(trajectory, list(_describe(trajectory, why_not)), rewards, warnings)


def _why_no_weights(plan: Plan, wanted: bool) -> str | None:
    if not wanted:
        return "the weights were not loaded"
    if plan.target:
        return "a plan for a target loads no weights"
    try:
        hardware = frozen_hardware(plan.model, plan.hardware.device.type)
    except InputError:
        return "the recipe's device is not on this machine"
    if frozen_estimate(plan.model, hardware).weights * 2 > USABLE_MEMORY * hardware.memory_bytes:
        return "the model is too large to try on this machine"
    return None


@contextmanager
def _model(plan: Plan) -> Iterator[Session]:
    log.info("Loading the model, to play one episode.")
    policy = load_frozen(plan.model, plan.hardware.device.type)
    with LocalEngine(policy, 1, _PREFILL_TOKENS).serving(weight_version=0) as session:
        yield session


@contextmanager
def _made_up(plan: Plan, problem: Prompt) -> Iterator[Session]:
    said = TextDecoder(plan.model.tokenizer).example_input(problem).tokens
    template = plan.model.template
    assert template is not None

    def reply(request: Request, params: SamplingParams) -> Response:
        stop = template.end_of_turn if template.end_of_turn is not None else min(params.stop_ids)
        tokens = (request.allowed or (*said, stop))[: params.max_new_tokens]
        return Response.of(tokens, [0.0] * len(tokens), params, 0)

    yield BlockingSession(lambda requests, params: [[reply(r, params)] for r in requests])


def _describe(trajectory: Trajectory, why_no_weights: str | None) -> Iterator[str]:
    calls = sum(len(message.get("tool_calls", ())) for message in trajectory.messages)
    turns, ending = len(trajectory.turns), _ENDINGS.get(trajectory.finish_reason, ", and failed")
    yield f"Row 1 took {pluralize(turns, 'turn')} with {pluralize(calls, 'tool call')}{ending}."
    if why_no_weights:
        yield f"The replies were made up, since {why_no_weights}."
    for name, value in (trajectory.env_rewards or {}).items():
        yield f"Its reward {name} is {value:g}."
