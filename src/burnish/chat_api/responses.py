"""Replies in OpenAI's shapes.

A reply is given as events: a `piece` for each part of a choice, as a chunk has it, and then the
`usage`.
"""

import json
import secrets
import time
from collections.abc import AsyncIterator, Iterable, Sequence

from burnish.chat_api.errors import ChatError, error_body
from burnish.chat_api.request import BaseChatRequest, JsonObject

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity, so OpenAI's API uses this.


def piece(
    index: int,
    delta: JsonObject,
    logprobs: list[JsonObject] | None,
    finish_reason: str | None = None,
) -> JsonObject:
    listed = None if logprobs is None else {"content": logprobs, "refusal": None}
    return {"index": index, "delta": delta, "logprobs": listed, "finish_reason": finish_reason}


def delta(reasoning: str, answer: str, calls: Sequence[JsonObject] = ()) -> JsonObject:
    """`calls` have the form of a `ParsedReply`'s."""
    listed = [
        {"index": index} | call | {"function": with_text_arguments(call["function"])}
        for index, call in enumerate(calls)
    ]
    parts = {"reasoning_content": reasoning, "content": answer, "tool_calls": listed}
    return {name: part for name, part in parts.items() if part}


def with_text_arguments(function: JsonObject) -> JsonObject:
    arguments = json.dumps(function["arguments"], ensure_ascii=False)
    return {"name": function["name"], "arguments": arguments}


def token_logprob(
    token: str, logprob: float, likeliest: Iterable[tuple[str, float]] = ()
) -> JsonObject:
    def entry(text: str, value: float) -> JsonObject:
        return {"token": text, "bytes": list(text.encode()), "logprob": max(value, _LOWEST_LOGPROB)}

    return entry(token, logprob) | {"top_logprobs": [entry(*pair) for pair in likeliest]}


def usage(prompt: int, reply: int) -> JsonObject:
    return {"prompt_tokens": prompt, "completion_tokens": reply, "total_tokens": prompt + reply}


async def collect(request: BaseChatRequest, events: AsyncIterator[JsonObject]) -> JsonObject:
    *chunks, last = [event async for event in events]
    pieces = [event["piece"] for event in chunks]
    choices = [_join([p for p in pieces if p["index"] == index]) for index in range(request.n)]
    return _envelope(request, "chat.completion") | {"choices": choices, "usage": last["usage"]}


async def stream(
    request: BaseChatRequest, events: AsyncIterator[JsonObject], first: JsonObject | None = None
) -> AsyncIterator[str]:
    """Yield server-sent events. The status has gone out, so an error is one of them.

    The opening chunks also get the fields of `first`.
    """
    envelope = _envelope(request, "chat.completion.chunk")
    if wants_usage := request.stream_options and request.stream_options.include_usage:
        envelope["usage"] = None
    for index in range(request.n):
        opening = piece(index, {"role": "assistant", "content": ""}, None)
        yield _event(envelope | {"choices": [opening]} | (first or {}))
    try:
        async for event in events:
            if "piece" in event:
                yield _event(envelope | {"choices": [event["piece"]]})
            elif wants_usage:
                yield _event(envelope | {"choices": [], "usage": event["usage"]})
    except ChatError as error:
        yield _event(error_body(error))
    yield "data: [DONE]\n\n"


def named_events(events: Iterable[JsonObject]) -> str:
    """Write a whole stream whose events are named after their types, as newer APIs' are."""
    return "".join(f"event: {event['type']}\n{_event(event)}" for event in events)


def _envelope(request: BaseChatRequest, kind: str) -> JsonObject:
    reply_id = f"chatcmpl-{secrets.token_hex(12)}"
    return {"id": reply_id, "object": kind, "created": int(time.time()), "model": request.model}


def _event(content: JsonObject) -> str:
    return f"data: {json.dumps(content)}\n\n"


def _join(pieces: list[JsonObject]) -> JsonObject:
    deltas, last = [each["delta"] for each in pieces], pieces[-1]
    message: JsonObject = {"role": "assistant", "refusal": None}
    message["content"] = _text(deltas, "content")
    if reasoning := _text(deltas, "reasoning_content"):
        message["reasoning_content"] = reasoning
    if calls := [call for delta in deltas for call in delta.get("tool_calls", ())]:
        unnumbered = [{key: call[key] for key in ("id", "type", "function")} for call in calls]
        message |= {"content": message["content"] or None, "tool_calls": unnumbered}
    if logprobs := last["logprobs"]:
        logprobs |= {"content": [token for p in pieces for token in p["logprobs"]["content"]]}
    return {"message": message, "logprobs": logprobs} | {
        key: value for key, value in last.items() if key not in ("delta", "logprobs")
    }


def _text(deltas: Iterable[JsonObject], name: str) -> str:
    return "".join(delta.get(name, "") for delta in deltas)
