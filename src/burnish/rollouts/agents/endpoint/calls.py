"""One call to the model. Every API's request is first put in the form of a chat completion."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import Field, model_validator

from burnish.chat_api.constraints import Constraint
from burnish.chat_api.errors import ChatError
from burnish.chat_api.messages import check_omissions, image_files, messages_of, tools_of
from burnish.chat_api.request import BaseChatRequest, JsonObject
from burnish.data.images import read_image
from burnish.data.rows import BadRow
from burnish.rollouts.agents.endpoint.decoding import Choice, Decoder
from burnish.rollouts.call_tree import CallPrompt
from burnish.rollouts.recorder import EpisodeRecorder
from burnish.rollouts.scheduler import gather
from burnish.templates import ChatTemplateError

MODEL_NAME = "policy"
MAX_CHOICES = 128

# To pass over these would answer another question than the agent has asked.
_REFUSED = {
    "functions": "Use tools.",
    "continue_final_message": "End the chat with a user's or a tool's message.",
}


@dataclass(eq=False)
class Caller:
    """An episode, while its key is valid."""

    recorder: EpisodeRecorder
    running: set[asyncio.Task[Any]] = field(default_factory=set)
    stored: dict[str, list[JsonObject]] = field(default_factory=dict)
    """The chat up to each reply of the Responses API, by that reply's id."""


class AgentRequest(BaseChatRequest):
    """It has no sampling settings, since the trainer's apply."""

    model: str = MODEL_NAME
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    chat_template_kwargs: JsonObject = Field(default_factory=dict)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @model_validator(mode="before")
    @classmethod
    def _without_refused_fields(cls, given: Any) -> Any:
        for name, instead in _REFUSED.items():
            if isinstance(given, dict) and given.get(name):
                raise ChatError(f"{name} is not supported. {instead}", name, "unsupported_value")
        return given


def read_prompt(recorder: EpisodeRecorder, request: AgentRequest) -> CallPrompt:
    encoder, messages, tools = recorder.encoder, messages_of(request), tools_of(request)
    # They go to the cache, as a dataset's own do, so a resumed run still finds them.
    images = [read_image(file, Path()) for file in image_files(request, encoder, "The model")]
    try:
        if tools and (cause := encoder.parser.tool_call_error):
            raise BadRow(cause)
        prompt = recorder.chat_prompt(messages, tools, images, request.template_args)
        if prompt.follows is None:  # A second rendering of every later turn would cost too much.
            chat = encoder.renderer.prompt(messages, tools, "", images, request.template_args)
            check_omissions(chat.notes)
    except (BadRow, ChatTemplateError) as error:
        raise ChatError(f"The model cannot read this chat: {error}.", "messages") from None
    return prompt


async def complete_chat(
    recorder: EpisodeRecorder, request: AgentRequest
) -> tuple[CallPrompt, list[Choice]]:
    constraint = Constraint(recorder.encoder, recorder.params.stop_ids, request, "The model")
    prompt = read_prompt(recorder, request)
    limits = (request.max_tokens, request.max_completion_tokens)
    return prompt, await call(recorder, prompt, request.n, limits, request.stop, (), constraint)


async def call(
    recorder: EpisodeRecorder,
    prompt: CallPrompt,
    n: int,
    limits: Sequence[int | None],
    stops: Sequence[str],
    stop_ids: Sequence[int] = (),
    constraint: Constraint | None = None,
) -> list[Choice]:
    """Sample `n` replies, each of which counts as a call. All are recorded, or none."""
    decoders = [
        Decoder(recorder, prompt, seed, min([limit, *filter(None, limits)]))
        for seed, limit in (recorder.start_call(prompt) for _ in range(n))
    ]
    choices = await gather(d.decode(stops, stop_ids, constraint, n == 1) for d in decoders)
    for choice in choices:
        recorder.record(prompt, choice.response, choice.reply)
    return choices
