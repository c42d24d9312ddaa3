"""Play episodes by running a user's agent against the recording endpoint."""

import asyncio
import logging
import re
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from itertools import count
from typing import Any

from burnish.config.agent import AgentConfig
from burnish.data import Encoder
from burnish.data.images import with_image_parts
from burnish.rewards import RewardContext
from burnish.rollouts.agents.endpoint import Endpoint
from burnish.rollouts.agents.host import HostLost, ProcessHost, ThreadHost
from burnish.rollouts.agents.program import Outcome
from burnish.rollouts.episodes import EpisodeRunner, failed
from burnish.rollouts.recorder import EpisodeLimits, EpisodeRecorder
from burnish.rollouts.scheduler import Scheduler
from burnish.rollouts.trajectory import Trajectory
from burnish.templates import ParsedReply
from burnish.utils.errors import InputError

log = logging.getLogger(__name__)

Host = ProcessHost | ThreadHost

# The episodes of a lost process start again in this many others, until one is lost by itself.
_SPLIT = 4
_MAX_DETAILS_SHOWN = 5
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")


class AgentRunner(EpisodeRunner):
    """`must_score` says that there is nothing to learn from unless the agent gives rewards."""

    section, patience = "agent", 10.0

    def __init__(
        self,
        settings: AgentConfig,
        encoder: Encoder,
        max_length: int,
        scheduler: Scheduler,
        must_score: bool,
    ) -> None:
        limits = EpisodeLimits(settings.max_calls, int(settings.max_tokens), False, max_length)
        super().__init__(encoder, limits, scheduler)
        self.settings, self.concurrency = settings, settings.concurrency
        self._spec, self._must_score = settings.run or settings.command, must_score
        self._timeout, self._slots = settings.timeout, asyncio.Semaphore(settings.concurrency)
        self._endpoint = Endpoint()
        self._started: asyncio.Task[None] | None = None
        self._hosts: dict[tuple[int, ...], Host] = {}  # Only these take new episodes.
        self._episodes_in: Counter[Host] = Counter()
        self._places, self._shown = count(), set[str]()
        self._may_mistake_answers = not must_score
        try:
            self.label, self.fingerprint = scheduler.run(self._host(()).identify())
        except BaseException:
            self.close()
            raise

    async def play(
        self, recorder: EpisodeRecorder, group_seed: int, after_scoring: AsyncExitStack
    ) -> Trajectory:
        async with self._slots:
            self._started = self._started or asyncio.create_task(self._endpoint.start())
            await asyncio.shield(self._started)
            place: tuple[int, ...] = ()
            while True:
                async with self._hosted(place) as host:
                    try:
                        return self._trajectory(recorder, await self._watch(host, place, recorder))
                    except HostLost as lost:
                        self._retire(host, place)
                        if lost.episodes <= 1:
                            return failed(recorder, str(lost))
                place, recorder = (*place, next(self._places) % _SPLIT), recorder.restarted()

    def completed(self, batch: list[Trajectory]) -> list[Trajectory]:
        """An agent that a limit stopped may give no reward. Leaving it out would favor looping."""
        given = [trajectory.env_rewards for trajectory in batch if trajectory.env_rewards]
        if not (given or self._must_score):
            return batch
        lowest = min(given, key=lambda rewards: sum(rewards.values()), default={"agent": 0.0})
        worst = lowest if sum(lowest.values()) < 0 else dict.fromkeys(lowest, 0.0)
        return [
            replace(t, env_rewards=worst)
            if t.finish_reason in ("turns", "length") and t.env_rewards is None
            else t
            for t in batch
        ]

    def account(self, trajectories: Sequence[Trajectory], context: RewardContext) -> None:
        super().account(trajectories, context)
        if self._may_mistake_answers and any(map(_is_paid_its_answer, trajectories)):
            self._may_mistake_answers = False
            log.warning(
                "agent: %s gave the number that ends the model's reply, and a number counts as a "
                "reward. If it is the answer, return it as text, or print it in quotes.",
                self.label,
            )

    def close(self) -> None:
        for host in {*self._hosts.values(), *self._episodes_in}:
            host.close()
        if self._started:
            self.scheduler.run(self._endpoint.close())

    def _host(self, place: tuple[int, ...]) -> Host:
        if place not in self._hosts:
            spec = self._spec
            self._hosts[place] = ThreadHost(spec) if callable(spec) else ProcessHost(spec)
        return self._hosts[place]

    @asynccontextmanager
    async def _hosted(self, place: tuple[int, ...]) -> AsyncIterator[Host]:
        """Only the first place's host outlasts its episodes."""
        self._episodes_in[host := self._host(place)] += 1
        try:
            if await host.identify() != (self.label, self.fingerprint):
                raise InputError(f"agent: {self.label} has been changed during the run.")
            yield host
        finally:
            self._episodes_in[host] -= 1
            if not self._episodes_in[host] and host is not self._hosts.get(()):
                self._retire(host, place)
                await asyncio.to_thread(host.close)
                del self._episodes_in[host]

    async def _watch(
        self, host: Host, place: tuple[int, ...], recorder: EpisodeRecorder
    ) -> Outcome:
        """Run the agent until it ends, or has been silent for too long."""
        row, images = dict(recorder.problem.row), recorder.problem.images
        row = with_image_parts(row, images) if images else row
        async with self._endpoint.serving(recorder) as key:
            agent = asyncio.create_task(host.run(row, self._endpoint.url, key))
            recorder.start_clock()
            try:
                while not (agent.done() or recorder.error.done()):
                    if (left := self._timeout - recorder.idle_seconds) <= 0:
                        break
                    ends: list[asyncio.Future[Any]] = [agent, recorder.error]
                    await asyncio.wait(ends, timeout=left, return_when=asyncio.FIRST_COMPLETED)
            finally:
                # A thread cannot be stopped, so its process ends once the others in it have.
                if agent.cancel() and isinstance(host, ProcessHost):
                    self._retire(host, place)
                await asyncio.gather(agent, return_exceptions=True)
        if recorder.error.done():
            raise recorder.error.result()
        if agent.cancelled():
            silence = f"neither called the model nor ended in {self._timeout:g} seconds"
            return Outcome(failure=f"{silence} (agent.timeout)")
        return agent.result()

    def _retire(self, host: Host, place: tuple[int, ...]) -> None:
        if self._hosts.get(place) is host:
            del self._hosts[place]

    def _trajectory(self, recorder: EpisodeRecorder, outcome: Outcome) -> Trajectory:
        if recorder.calls and recorder.limit_reached and not (outcome.rewards or outcome.answer):
            return recorder.trajectory()
        if failure := outcome.failure or self._fault(recorder, outcome):
            self._show(failure, outcome.details)
            refusal = recorder.refusal or ""
            reason = f". Its last request was refused: {refusal}" * (refusal not in failure)
            return failed(recorder, failure.rstrip(".") + reason)
        trajectory = replace(recorder.trajectory(), env_rewards=outcome.rewards)
        answer, reply = outcome.answer, trajectory.reply
        if answer is None or (reply and reply.content.strip() == answer.strip()):
            return trajectory
        final = ParsedReply(content=answer, text=answer)
        messages = [*trajectory.messages, final.message]
        return replace(trajectory, text=answer, reply=final, messages=messages)

    def _fault(self, recorder: EpisodeRecorder, outcome: Outcome) -> str | None:
        if not recorder.calls:
            return "ended without a reply from the model at base_url"
        if self._must_score and not outcome.rewards:
            given = "nothing" if outcome.answer is None else f"the text {outcome.answer!r:.60}"
            return f"gave {given} in place of a reward, and the recipe has no reward to score that"
        return None

    def _show(self, failure: str, details: str) -> None:
        if details and details not in self._shown and len(self._shown) < _MAX_DETAILS_SHOWN:
            self._shown.add(details)
            log.warning("%s\n%s", self.explain(failure), details.rstrip())


def _is_paid_its_answer(trajectory: Trajectory) -> bool:
    """The model would learn to say large numbers. A 0 or a 1 is likely to be a coincidence."""
    reward = (trajectory.env_rewards or {}).get("agent", 0)
    return reward not in (0, 1) and [reward] == [*map(float, _NUMBER.findall(trajectory.text)[-1:])]
