"""One episode's access to the model: it keeps to the limits, and records each call."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from burnish.batch import Image
from burnish.data import Encoder, Prompt
from burnish.data.examples import with_system
from burnish.rewards import EnvContext
from burnish.rollouts.call_tree import CallPrompt, CallTree, Tools, message_key
from burnish.rollouts.trajectory import FinishReason, Trajectory
from burnish.sampling import Request, Response, SamplingParams
from burnish.templates import Message, ParsedReply
from burnish.utils.seeds import derive_seed

SampleOne = Callable[[Request, SamplingParams], Awaitable[Response]]


class LimitReached(Exception):
    def __init__(self, reason: Literal["turns", "length"], message: str) -> None:
        super().__init__(message)
        self.reason = reason


@dataclass(frozen=True)
class EpisodeLimits:
    calls: int
    tokens: int
    counts_context: bool
    """Whether `tokens` covers what an environment says, too."""
    max_length: int


class EpisodeRecorder:
    def __init__(
        self,
        encoder: Encoder,
        problem: Prompt,
        seed: int,
        params: SamplingParams,
        limits: EpisodeLimits,
        sample: SampleOne,
    ) -> None:
        self.encoder, self.params, self.max_length = encoder, params, limits.max_length
        self.problem, self.seed, self._limits, self._sample = problem, seed, limits, sample
        self._tree = CallTree(encoder, params.stop_ids, limits.max_length)
        self._asked: Counter[int] = Counter()
        self._tool_calls = self._spent = self._sampling = 0
        self._active_at = time.monotonic()
        self.limit_reached: LimitReached | None = None
        self.refusal: str | None = None
        """Why the last request that was refused was."""
        self.error: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
        """It is done once a call has failed through no fault of the caller."""

    @property
    def calls(self) -> int:
        return len(self._tree.calls)

    @property
    def idle_seconds(self) -> float:
        """How long it is since the model last worked for this episode."""
        return 0.0 if self._sampling else time.monotonic() - self._active_at

    def start_clock(self) -> None:
        self._active_at = time.monotonic()

    def restarted(self) -> "EpisodeRecorder":
        """Return an empty recorder for the same episode."""
        arguments = self.problem, self.seed, self.params, self._limits, self._sample
        return EpisodeRecorder(self.encoder, *arguments)

    def chat_prompt(
        self,
        messages: list[Message],
        tools: Tools,
        images: Sequence[Image] = (),
        template_args: Mapping[str, Any] | None = None,
    ) -> CallPrompt:
        """Raises `BadRow` or `ChatTemplateError` if the template cannot write the chat."""
        arguments = {**self.problem.template_args, **(template_args or {})}
        chat = with_system(messages, self.problem.system)
        return self._tree.chat_prompt(chat, tools, images, arguments)

    def token_prompt(self, tokens: Sequence[int]) -> CallPrompt:
        return self._tree.token_prompt(tuple(tokens))

    def start_call(self, prompt: CallPrompt) -> tuple[int, int]:
        """Count a call, and return its seed and the most tokens of its reply.

        The seed depends on the prompt, and not on the order in which parallel calls arrive.
        """
        limits, key = self._limits, hash(prompt.tokens)
        if limits.counts_context and prompt.follows:
            self._spent += max(0, len(prompt.tokens) - prompt.follows.end)
        room, budget = limits.max_length - len(prompt.tokens), limits.tokens - self._spent
        if self._asked.total() >= limits.calls:
            reached = LimitReached("turns", f"The episode has made its {limits.calls} calls.")
        elif room < 1:
            message = f"The prompt fills the maximum context length of {limits.max_length} tokens."
            reached = LimitReached("length", message)
        elif budget < 1:
            reached = LimitReached("length", f"The episode has used its {limits.tokens} tokens.")
        else:
            self._asked[key] += 1
            self.limit_reached = None  # An agent may have shortened its history, and gone on.
            seed = derive_seed(self.seed, key, self._asked[key])
            return seed, min(room, budget, self.params.max_new_tokens)
        self.limit_reached = reached
        raise reached

    async def sample(self, request: Request, limit: int) -> Response:
        self._sampling += 1
        try:
            return await self._sample(request, replace(self.params, max_new_tokens=limit))
        finally:
            self._sampling, self._active_at = self._sampling - 1, time.monotonic()

    def parse(self, prompt: CallPrompt, response: Response) -> ParsedReply:
        reply = self._parse(prompt, response)
        self._tool_calls += len(reply.tool_calls)
        return reply

    def record(self, prompt: CallPrompt, response: Response, reply: ParsedReply) -> None:
        whole = message_key(reply.message) == message_key(self._parse(prompt, response).message)
        self._tree.add(prompt, response, reply, whole)
        self._spent += len(response.tokens)

    def note_refusal(self, reason: str) -> None:
        self.refusal = reason

    def abort(self, error: BaseException) -> None:
        if not self.error.done():
            self.error.set_result(error)

    def trajectory(self, finish_reason: FinishReason | None = None) -> Trajectory:
        """By default, a limit or the last reply says how the episode ended."""
        if not self._tree.calls:
            return Trajectory(self.problem, (), (), "", "failure")
        last, paths = self._tree.calls[-1], list(self._tree.paths())
        first, reached = last.first, self.limit_reached
        opening, opening_tokens = first.chat[:-1], first.tokens[: first.start]
        before_reply = paths[-1].sequence.tokens[: last.start]
        return Trajectory(
            problem=self.problem,
            sequences=tuple(path.sequence for path in paths if path.sequence.targets),
            turns=[turn for path in paths for turn in path.turns],
            text=last.reply.text,
            finish_reason=finish_reason
            or (reached.reason if reached else last.response.stop_reason),
            reply=last.reply,
            opening=opening,
            tools=last.tools,
            messages=last.chat[len(opening) :],
            branches=self._tree.other_conversations(),
            env_context=EnvContext(
                opening, last.tools, opening_tokens, before_reply, last.response.tokens
            ),
            added=self._spent,
            limit=self._limits.tokens,
        )

    def _parse(self, prompt: CallPrompt, response: Response) -> ParsedReply:
        parser = self.encoder.parser
        before, text = parser.texts(prompt.tokens, response.content_tokens)
        return parser.parse_turn(before, text, prompt.tools, self._tool_calls)
