"""What all methods that sample share: an engine, a queue of rollouts, and held-out evaluation."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from burnish.algorithms.common.base import Algorithm, LoadContext, RunSpec
from burnish.algorithms.common.extra_models import spread_reward_models
from burnish.config.data import Split
from burnish.config.methods import RlConfig
from burnish.data import Encoder
from burnish.evaluation.validation import validation_metrics, with_eval_seeds
from burnish.rewards import RewardContext
from burnish.rollouts.asynchronous import AsyncRolloutQueue
from burnish.rollouts.generator import TrajectoryGenerator
from burnish.rollouts.multi_turn import MultiTurnRunner
from burnish.rollouts.queue import RolloutQueue
from burnish.rollouts.rollout import RolloutGenerator
from burnish.rollouts.trajectory import Group
from burnish.sampling import SamplingParams
from burnish.sampling.remote.checks import EngineSpec
from burnish.trainer import Sampler

RlConfigT = TypeVar("RlConfigT", bound=RlConfig)


class OnlineAlgorithm(Algorithm[RlConfigT]):
    rollouts: RolloutGenerator

    def __init__(self, run: RunSpec) -> None:
        super().__init__(run)
        recipe, encoder = run.recipe, Encoder.of(run.model, run.recipe.data.system_prompt)
        trajectories = TrajectoryGenerator.of(
            recipe, encoder, run.rewards, int(recipe.train.max_length)
        )
        run.closing.callback(trajectories.close)
        trajectories.check(row for rows in run.data.values() for row in rows)
        if multi_turn := trajectories.multi_turn:
            self.fingerprints[multi_turn.section] = multi_turn.fingerprint
        params = SamplingParams(**recipe.sampling.model_dump(), stop_ids=run.model.tokens.stop_ids)
        self.rollouts = RolloutGenerator(
            recipe=recipe,
            method=self.method,
            trajectories=trajectories,
            params=params,
            prompts=run.data["train"],
            order=run.order,
            rows_at=run.rows_at,
        )
        self.servers = self._check_servers() if recipe.engine.is_server else None

    @property
    def longest_row(self) -> int:
        return super().longest_row + self.rollouts.added_to_prompts

    @property
    def longest_episode(self) -> int:
        """An agent writes its own prompts, which may be of any length."""
        recipe, longest = self.run.recipe, self.longest_row + self.rollouts.response_limit
        length = int(recipe.train.max_length)
        return length if recipe.agent else min(longest, length)

    @property
    def longest_sequence(self) -> int:
        others = (int(rows.facts["longest"].max()) for rows in self.extra_data.values())
        return max([self.longest_episode, *others])

    def load(self, context: LoadContext) -> None:
        super().load(context)
        spread_reward_models(self.run.rewards, self.trainer)
        engine = context.engine
        self.sampler = self.trainer.sampler(
            replace(self.servers, config=engine) if self.servers else engine
        )
        queue = AsyncRolloutQueue if self.run.recipe.engine.max_staleness else RolloutQueue
        self.queue: AsyncRolloutQueue | RolloutQueue = queue(
            self.rollouts, self.trainer, self.sampler, self.run.steps
        )
        if context.checkpoint:
            self.queue.load(context.checkpoint.path, context.checkpoint.state)

    def save(self, checkpoint: Path) -> dict[str, Any]:
        return super().save(checkpoint) | self.queue.save(checkpoint)

    def idle_sampler(self) -> Sampler:
        self.queue.raise_if_interrupted()
        return self.sampler

    def evaluate(self, split: Split, step: int) -> dict[str, Any]:
        run, settings, params = self.run, self.run.recipe.eval, self.rollouts.params
        if settings.temperature is not None:
            params = replace(params, temperature=settings.temperature)
        prompts = with_eval_seeds(run.data[split], run.recipe.train.seed)
        context = RewardContext(step, run.steps)
        generator = self.rollouts.trajectories
        with self.idle_sampler().serving() as session:
            work = generator.scored_groups(prompts, settings.samples, params, context)
            groups = generator.scheduler.run(work, session)
        overlong = run.splits.overlong(split, len(groups))
        metrics = validation_metrics(groups, run.rewards.grader, overlong) | context.counts
        return metrics | (self.on_policy_metrics(groups) if params == self.rollouts.params else {})

    def on_policy_metrics(self, groups: Sequence[Group]) -> dict[str, float]:
        """Return more metrics of held-out groups that were sampled as training samples."""
        return {}

    def warnings(self) -> Iterator[str]:
        params, engine = self.rollouts.params, self.run.recipe.engine
        reshaping = {
            "top_p": params.top_p < 1,
            "top_k": bool(params.top_k),
            "repetition_penalty": params.repetition_penalty != 1,
        }
        if params.temperature == 0:
            yield (
                "sampling.temperature: greedy responses to a prompt are alike, so none stands out."
            )
        elif used := [f"sampling.{name}" for name, on in reshaping.items() if on]:
            yield (
                f"{', '.join(used)}: responses are not drawn from the policy's own distribution, "
                "which biases the gradient."
            )
        yield from self.servers.warnings(self.run.elsewhere) if self.servers else ()
        runner = self.rollouts.trajectories.multi_turn
        if (
            engine.samples_ahead
            and isinstance(runner, MultiTurnRunner)
            and runner.environment.uses_main_thread
        ):
            yield (
                f"{engine.samples_ahead}: the environment runs on the main thread, so episodes "
                "stand still during training. If its code is safe in threads, raise "
                "environment.concurrency."
            )

    def _check_servers(self) -> EngineSpec:
        run, recipe = self.run, self.run.recipe
        longest = max(self.longest_episode, run.longest_task)
        spec = EngineSpec(
            config=recipe.engine,
            model=run.model,
            hardware=run.hardware,
            folder=Path(recipe.output).expanduser(),
            longest=longest,
            # An environment may open some episodes with more than it adds to the first.
            context=int(recipe.train.max_length) if recipe.multi_turn else longest,
            per_node=run.per_node,
            params=self.rollouts.params,
        )
        if run.model.processor and any(row.images for rows in run.data.values() for row in rows):
            spec.check_images()
        spec.check(run.only_planning)
        return spec
