"""Play episodes in an environment: the model replies, the environment answers, and so on."""

from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import replace

from burnish.config.environment import EnvironmentConfig
from burnish.data import Encoder, Prompt
from burnish.data.rows import BadRow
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
        self, settings: EnvironmentConfig, encoder: Encoder, max_length: int, scheduler: Scheduler
    ) -> None:
        limits = EpisodeLimits(settings.max_turns, int(settings.max_tokens), True, max_length)
        super().__init__(encoder, limits, scheduler)
        self.settings, self.environment = settings, EnvRunner(settings)
        self.label, self.fingerprint = self.environment.label, self.environment.fingerprint

    async def play(
        self, recorder: EpisodeRecorder, group_seed: int, after_scoring: AsyncExitStack
    ) -> Trajectory:
        try:
            episode = await self._open(recorder, group_seed)
            # Rewards may read the user's object, so it stays open for them.
            async with AsyncExitStack() as at_end:
                closing = at_end if episode.instance is None else after_scoring
                closing.push_async_callback(episode.close)
                return await self._take_turns(recorder, episode)
        except CallError as error:
            return failed(recorder, str(error))

    async def opening(self, problem: Prompt) -> tuple[int, ...]:
        """Return what the model first reads. It raises if the environment cannot start."""
        recorder = EpisodeRecorder(self.encoder, problem, 0, SamplingParams(1), self.limits, _never)
        try:
            episode = await self._open(recorder, 0)
            await episode.close()
            return self._first_prompt(recorder, episode).tokens
        except CallError as error:
            raise InputError(self.explain(str(error))) from None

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
        rewards: Counter[str] = Counter()
        ending: FinishReason = "turns"
        for turn in range(self.limits.calls):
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
            rewards.update(step.rewards)
            if step.done:
                ending = "stop"
                break
            if turn + 1 < self.limits.calls:
                chat, images = [*chat, *step.messages], (*images, *step.images)
                try:
                    prompt = recorder.chat_prompt([*chat], episode.tools, images)
                except (BadRow, ChatTemplateError) as cause:
                    raise CallError(f"continued a chat that cannot be used: {cause}") from None
        rewards.update(await episode.finish())
        trajectory = recorder.trajectory(ending)
        assert trajectory.env_context is not None
        return replace(
            trajectory,
            messages=chat[opening:],
            env_rewards=dict(rewards) or None,
            env_context=replace(trajectory.env_context, instance=episode.instance),
        )


async def _never(request: Request, params: SamplingParams) -> Response:
    raise AssertionError("an opening needs no reply")
