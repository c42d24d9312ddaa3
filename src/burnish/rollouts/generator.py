"""Sample trajectories and score them, for training and for evaluation."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace

from burnish.batch import TokenSequence
from burnish.config import Recipe
from burnish.config.methods import RlConfig
from burnish.data import Encoder, Prompt
from burnish.rewards import RewardContext, RewardResult, WeightedRewards
from burnish.rewards.environments import EnvRunner
from burnish.rollouts.episodes import EpisodeRunner
from burnish.rollouts.multi_turn import MultiTurnRunner
from burnish.rollouts.scheduler import Scheduler
from burnish.rollouts.trajectory import NOT_SCORED, Group, SeededPrompts, Trajectory, flatten_groups
from burnish.sampling import Job, Request, Response, SamplingParams
from burnish.templates import ReplyParser
from burnish.utils.seeds import derive_seed


@dataclass(frozen=True)
class TrajectoryGenerator:
    """Its coroutines run on `scheduler`."""

    parser: ReplyParser
    rewards: WeightedRewards
    scheduler: Scheduler
    multi_turn: EpisodeRunner | None = None
    must_score: bool = False
    """Whether an episode is unscored unless its environment or agent gives it a reward."""

    @classmethod
    def of(
        cls, recipe: Recipe | None, encoder: Encoder, rewards: WeightedRewards, max_length: int
    ) -> "TrajectoryGenerator":
        """Return one for a recipe's environment or agent, if it has either."""
        lockstep = recipe.engine.resolved_lockstep if recipe and recipe.multi_turn else False
        scheduler = Scheduler(lockstep)
        runner: EpisodeRunner | None = None
        if not (recipe and recipe.environment and recipe.environment.name):
            rewards.check_without_environments()
        must_score = False
        if recipe and isinstance(recipe.method, RlConfig):
            must_score = recipe.method.needs_own_rewards(recipe)
        if recipe and recipe.environment:
            environment = EnvRunner(
                recipe.environment, rewards.files, bool(encoder.image_use), must_score
            )
            runner = MultiTurnRunner(environment, encoder, max_length, scheduler)
        elif recipe and recipe.agent:
            from burnish.rollouts.agents.runner import AgentRunner  # It imports a web server.

            runner = AgentRunner(recipe.agent, encoder, max_length, scheduler, must_score)
        return cls(encoder.parser, rewards, scheduler, runner, must_score)

    async def scored_groups(
        self, prompts: SeededPrompts, n: int, params: SamplingParams, context: RewardContext
    ) -> list[Group]:
        """Return `n` scored trajectories for each prompt."""
        async with AsyncExitStack() as after_scoring:
            flat = await self.generate(prompts, n, params, context, after_scoring)
            groups = [flat[start : start + n] for start in range(0, len(flat), n)]
            return await self.score_groups(groups, context)

    async def generate(
        self,
        prompts: SeededPrompts,
        n: int,
        params: SamplingParams,
        context: RewardContext | None,
        after_scoring: AsyncExitStack,
        affinity: int | None = None,
    ) -> list[Trajectory]:
        """With a `context`, rewards start on each episode as it ends.

        `affinity` is the first prompt's, where other batches run at the same time.
        """

        def ended(trajectory: Trajectory) -> Trajectory:
            if context is None or _failed(trajectory):
                return trajectory
            return replace(trajectory, early=self.rewards.start(trajectory.reward_input, context))

        if self.multi_turn:
            return await self.multi_turn.run(
                prompts, n, params, after_scoring, ended, affinity or 0
            )
        requests = [
            Request(prompt.tokens, tuple(derive_seed(seed, i) for i in range(n)), prompt.images)
            for seed, prompt in prompts
        ]
        groups = await self.scheduler.sample(Job(requests, params, affinity))
        return [
            ended(self._single_turn(prompt, response))
            for (_, prompt), group in zip(prompts, groups, strict=True)
            for response in group
        ]

    async def score_groups(self, groups: Sequence[Group], context: RewardContext) -> list[Group]:
        scored = iter(await self.score(flatten_groups(groups), context))
        return [[next(scored) for _ in group] for group in groups]

    async def score(
        self, trajectories: Sequence[Trajectory], context: RewardContext
    ) -> list[Trajectory]:
        """Rewards run on the trainer's thread, since they may use signals, or its device."""
        if self.multi_turn:
            self.multi_turn.account(trajectories, context)
        return await self.scheduler.on_main_thread(lambda: [*self._score(trajectories, context)])

    def check(self, problems: Iterable[Prompt]) -> None:
        """Refuse, before any weights load, rows that the environment cannot open."""
        if self.multi_turn:
            self.multi_turn.check(problems)

    def opening(self, problem: Prompt) -> tuple[int, ...]:
        """Return the tokens that the model first reads, as far as they are known beforehand."""
        if self.multi_turn:
            return self.scheduler.run(self.multi_turn.opening(problem))
        return problem.tokens

    def close(self) -> None:
        self.scheduler.cancel()
        if self.multi_turn:
            self.multi_turn.close()
        self.scheduler.close()

    def _score(
        self, trajectories: Sequence[Trajectory], context: RewardContext
    ) -> Iterator[Trajectory]:
        inputs = [trajectory.reward_input for trajectory in trajectories if not _failed(trajectory)]
        context.extras.clear()
        scores = enumerate(self.rewards.score(inputs, context) if inputs else ())
        for trajectory in trajectories:
            if _failed(trajectory):
                yield replace(trajectory, score=NOT_SCORED)
                continue
            index, score = next(scores)
            extras = {
                k: logged[index] for k, logged in context.extras.items() if index < len(logged)
            }
            score = _plus(score, trajectory.env_rewards)
            if self.must_score and score.reward is None:
                score = replace(score, gap=score.gap or "none applied")
            yield replace(trajectory, score=score, extras=extras, early={})

    def _single_turn(self, prompt: Prompt, response: Response) -> Trajectory:
        reply = self.parser.parse_tokens(prompt.tokens, response.content_tokens, prompt.tools)
        sequence = TokenSequence.of_response(prompt.tokens, response.tokens, prompt.images)
        sequence, turn = (
            replace(sequence, routing=response.routing),
            replace(response, routing=None),
        )
        return Trajectory(prompt, (sequence,), [turn], reply.text, response.stop_reason, reply)


def _failed(trajectory: Trajectory) -> bool:
    return trajectory.finish_reason == "failure"


def _plus(score: RewardResult, own: Mapping[str, float] | None) -> RewardResult:
    """Add the rewards that an environment or an agent gave."""
    if own is None:
        return score
    parts = score.parts | {f"own_{k}" if k in score.parts else k: v for k, v in own.items()}
    if score.gap == "failed":
        return RewardResult(None, parts, "failed")
    return RewardResult((score.reward or 0.0) + sum(own.values()), parts)
