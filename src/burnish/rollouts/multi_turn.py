"""Play episodes in an environment: the model replies, the environment answers, and so on."""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import AsyncExitStack, nullcontext
from dataclasses import replace

from burnish.data import Encoder, Prompt
from burnish.data.rows import BadRow
from burnish.rewards import RewardContext
from burnish.rewards.environments import EnvEpisode, EnvRunner
from burnish.rollouts.call_tree import CallPrompt
from burnish.rollouts.episodes import EpisodeRunner, failed
from burnish.rollouts.recorder import EpisodeLimits, EpisodeRecorder, LimitReached
from burnish.rollouts.scheduler import Scheduler
from burnish.rollouts.trajectory import FinishReason, Trajectory
from burnish.sampling import Request, Response, SamplingParams
from burnish.templates import ChatTemplateError
from burnish.utils.calls import CallError
from burnish.utils.errors import InputError
from burnish.utils.seeds import derive_seed


class MultiTurnRunner(EpisodeRunner):
    section = "environment"

    def __init__(
        self, environment: EnvRunner, encoder: Encoder, max_length: int, scheduler: Scheduler
    ) -> None:
        settings, tokens = environment.settings, int(environment.settings.max_tokens)
        # Every turn takes a token.
        limits = EpisodeLimits(settings.max_turns or tokens + 1, tokens, True, max_length)
        super().__init__(encoder, limits, scheduler)
        self.settings, self.environment = settings, environment
        self.label, self.fingerprint = environment.label, environment.fingerprint
        self.concurrency = most = environment.max_episodes
        self._slots = asyncio.Semaphore(most) if most else nullcontext()

    async def play(
        self, recorder: EpisodeRecorder, group_seed: int, after_scoring: AsyncExitStack
    ) -> Trajectory:
        try:
            async with self._slots, AsyncExitStack() as closing:
                episode = await self._open(recorder, group_seed)
                closing.push_async_callback(episode.close)
                trajectory = await self._take_turns(recorder, episode)
                if episode.instance is not None:  # Rewards may read it, so it stays open for them.
                    after_scoring.push_async_exit(closing.pop_all())
                return trajectory
        except CallError as error:
            return failed(recorder, str(error))

    def check(self, problems: Iterable[Prompt]) -> None:
        self.environment.check(problems)

    async def opening(self, problem: Prompt) -> tuple[int, ...]:
        """Open an episode for its first prompt, and raise if the environment cannot start."""
        recorder = EpisodeRecorder(self.encoder, problem, 0, SamplingParams(1), self.limits, _never)
        try:
            episode = await self._open(recorder, 0)
            await episode.close()
            return self._first_prompt(recorder, episode).tokens
        except CallError as error:
            raise InputError(self.explain(str(error))) from None

    def account(self, trajectories: Sequence[Trajectory], context: RewardContext) -> None:
        super().account(trajectories, context)
        for errors in (t.tool_errors for t in trajectories if t.tool_errors is not None):
            context.counts["tool_errors"] += errors

    def close(self) -> None:
        self.environment.close()

    async def _open(self, recorder: EpisodeRecorder, seed: int) -> EnvEpisode:
        return await self.environment.open(seed, recorder.problem, self.scheduler.on_main_thread)

    def _first_prompt(self, recorder: EpisodeRecorder, episode: EnvEpisode) -> CallPrompt:
        if episode.tools and (cause := self.encoder.parser.tool_call_error):
            raise InputError(
                f"environment: it has tools, but {cause}. Set model.chat_template to one that "
                "writes them, such as chatml."
            )
        try:
            prompt = recorder.chat_prompt(episode.messages, episode.tools, episode.images)
            if len(prompt.tokens) >= recorder.max_length:
                raise BadRow("it leaves no room for a reply within train.max_length")
        except (BadRow, ChatTemplateError) as cause:
            raise CallError(f"opened a chat that cannot be used: {cause}") from None
        return prompt

    async def _take_turns(self, recorder: EpisodeRecorder, episode: EnvEpisode) -> Trajectory:
        prompt, images = self._first_prompt(recorder, episode), episode.images
        chat, opening = [*prompt.chat], len(prompt.chat)
        turns = self.environment.settings.max_turns or episode.max_turns or self.limits.calls
        ending: FinishReason = "turns"
        for turn in range(turns):
            try:
                _, limit = recorder.start_call(prompt)
            except LimitReached as reached:
                ending = reached.reason
                break
            request = Request(prompt.tokens, (derive_seed(recorder.seed, turn),), prompt.images)
            response = await recorder.sample(request, limit)
            recorder.record(prompt, response, reply := recorder.parse(prompt, response))
            chat.append(reply.message)
            if response.stop_reason == "length":
                ending = "length"
                break
            step = await episode.step(reply.message)
            if step.done:
                ending = "stop"
                break
            if turn + 1 < turns:
                chat, images = [*chat, *step.messages], (*images, *step.images)
                try:
                    prompt = recorder.chat_prompt([*chat], episode.tools, images)
                except (BadRow, ChatTemplateError) as cause:
                    raise CallError(f"continued a chat that cannot be used: {cause}") from None
        rewards = await episode.finish()
        trajectory = recorder.trajectory(ending)
        assert trajectory.env_context is not None
        return replace(
            trajectory,
            messages=chat[opening:],
            env_rewards=rewards or None,
            tool_errors=episode.tool_errors,
            env_context=replace(trajectory.env_context, instance=episode.instance),
        )


async def _never(request: Request, params: SamplingParams) -> Response:
    raise AssertionError("an opening needs no reply")
