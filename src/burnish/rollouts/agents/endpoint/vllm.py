"""vLLM's routes for clients that work in token ids."""

import json
import secrets
from typing import Annotated, Any

from pydantic import Field

from burnish.chat_api import responses
from burnish.chat_api.errors import ChatError
from burnish.chat_api.request import JsonObject, RequestObject, Stops
from burnish.rollouts.agents.endpoint.calls import (
    MAX_CHOICES,
    AgentRequest,
    Caller,
    call,
    read_prompt,
)
from burnish.rollouts.agents.endpoint.chat import logprobs_by_id


class _SamplingParams(RequestObject):
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(default=None, ge=1)
    stop: Stops = Field(default_factory=list)
    stop_token_ids: list[int] = Field(default_factory=list)


class _GenerateRequest(RequestObject):
    token_ids: list[Annotated[int, Field(ge=0)]] = Field(min_length=1)
    sampling_params: _SamplingParams = Field(default_factory=_SamplingParams)
    request_id: str = Field(default_factory=lambda: secrets.token_hex(16))
    stream: bool = False
    features: Any = None
    content_parts: Any = None


class _TextToTokenize(RequestObject):
    prompt: str
    add_special_tokens: bool = True


async def generate(caller: Caller, body: Any) -> JsonObject | str:
    request, recorder = _GenerateRequest.read_leniently(body), caller.recorder
    if request.features or request.content_parts:
        param = "features" if request.features else "content_parts"
        raise ChatError(f"{param} is not supported. Send images to /v1/chat/completions.", param)
    if (largest := max(request.token_ids)) >= (known := recorder.encoder.vocabulary):
        message = f"token_ids holds {largest}, but the model knows only {known} tokens."
        raise ChatError(message, "token_ids")
    prompt, asked = recorder.token_prompt(request.token_ids), request.sampling_params
    choices = await call(
        recorder, prompt, asked.n, [asked.max_tokens], asked.stop, asked.stop_token_ids
    )
    sampled = [choice.response for choice in choices]
    reply = {
        "request_id": request.request_id,
        "prompt_token_ids": prompt.tokens,
        "choices": [
            {
                "index": index,
                "token_ids": response.tokens,
                "logprobs": {"content": logprobs_by_id(response)},
                "finish_reason": response.stop_reason,
            }
            for index, response in enumerate(sampled)
        ],
        "usage": responses.usage(len(prompt.tokens), sum(len(r.tokens) for r in sampled)),
    }
    return f"data: {json.dumps(reply)}\n\ndata: [DONE]\n\n" if request.stream else reply


async def tokenize(caller: Caller, body: Any) -> JsonObject:
    """A chat gets the ids that a call with it would, with earlier replies as they were sampled."""
    recorder = caller.recorder
    if isinstance(body, dict) and "prompt" in body:
        text, encode = _TextToTokenize.read_leniently(body), recorder.encoder.tokenizer.encode
        tokens = encode(text.prompt, add_special_tokens=text.add_special_tokens, verbose=False)
    else:
        tokens = read_prompt(recorder, AgentRequest.read_leniently(body)).tokens
    return {"count": len(tokens), "max_model_len": recorder.max_length, "tokens": tokens}
