"""OpenAI's Responses API, with functions as its only tools."""

import secrets
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from burnish.chat_api.errors import ChatError
from burnish.chat_api.request import (
    FunctionDefinition,
    JsonObject,
    JsonSchema,
    RequestObject,
    as_parts,
)
from burnish.chat_api.responses import named_events, with_text_arguments
from burnish.rollouts.agents.endpoint.calls import MODEL_NAME, AgentRequest, Caller, complete_chat
from burnish.rollouts.agents.endpoint.decoding import Choice


class _Part(RequestObject):
    type: Literal["text", "input_text", "output_text", "reasoning_text", "input_image"]
    text: str = ""
    image_url: str = ""


_Parts = Annotated[list[_Part], BeforeValidator(as_parts)]


class _Item(RequestObject):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: _Parts = Field(default_factory=list)
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: _Parts = Field(default_factory=list)


class _Typed(RequestObject):
    type: Literal["function"]


class _Tool(FunctionDefinition, _Typed):
    """Its type comes first, so that an error names that for a tool of another kind."""


class _Format(JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class _Text(RequestObject):
    format: _Format = Field(default_factory=_Format)


class _Reasoning(RequestObject):
    effort: str | None = None


def _as_items(given: Any) -> Any:
    return [{"content": given}] if isinstance(given, str) else given


class _Request(RequestObject):
    model: str = MODEL_NAME
    input: Annotated[list[_Item], BeforeValidator(_as_items)]
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: int | None = Field(default=None, ge=1)
    stream: bool = False
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: _Text = Field(default_factory=_Text)
    reasoning: _Reasoning = Field(default_factory=_Reasoning)
    conversation: Any = None
    prompt: Any = None


async def create(caller: Caller, body: Any) -> JsonObject | str:
    request = _Request.read_leniently(body)
    messages = [*_earlier_messages(caller, request), *_chat_messages(request.input)]
    prompt, (choice,) = await complete_chat(caller.recorder, _as_chat(request, messages))
    read, sampled, output = len(prompt.tokens), len(choice.response.tokens), [*_output(choice)]
    reply_id, params = _new_id("resp"), caller.recorder.params
    caller.stored[reply_id] = messages + _chat_messages([*map(_Item.read_leniently, output)])
    response = {
        "id": reply_id,
        "object": "response",
        "created_at": int(time.time()),
        "status": "incomplete" if choice.is_cut_off else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if choice.is_cut_off else None,
        "output": output,
        "temperature": params.temperature,
        "top_p": params.top_p,
        "usage": {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": sampled,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": read + sampled,
        },
    } | request.model_dump(include={"model", "tools", "tool_choice", "parallel_tool_calls"})
    if not request.stream:
        return response
    return named_events(e | {"sequence_number": n} for n, e in enumerate(_events(response)))


def _earlier_messages(caller: Caller, request: _Request) -> list[JsonObject]:
    for name in ("conversation", "prompt"):
        if getattr(request, name):
            message = f"{name} is not supported, since OpenAI stores it. Send its text as input."
            raise ChatError(message, name, "unsupported_value")
    if (previous := request.previous_response_id) is None:
        return []
    if previous not in caller.stored:
        raise ChatError(f"This episode has no response {previous!r:.80}.", "previous_response_id")
    return caller.stored[previous]


def _as_chat(request: _Request, messages: list[JsonObject]) -> AgentRequest:
    system = [{"role": "system", "content": request.instructions}] if request.instructions else []
    choice, answer = request.tool_choice, request.text.format.model_dump(by_alias=True)
    return AgentRequest.read_leniently(
        {
            "messages": system + messages,
            "max_tokens": request.max_output_tokens,
            "tools": [{"type": "function", "function": t.model_dump()} for t in request.tools],
            "tool_choice": choice | {"function": choice} if isinstance(choice, dict) else choice,
            "parallel_tool_calls": request.parallel_tool_calls,
            "response_format": {"type": answer["type"], "json_schema": answer},
            "reasoning_effort": request.reasoning.effort,
        }
    )


def _chat_messages(items: list[_Item]) -> list[JsonObject]:
    """A reply's reasoning, text and calls are items in a row, which become one message."""
    messages: list[JsonObject] = []
    for item in items:
        if item.type == "function_call_output":
            output = _parts(item.output)
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": output})
        elif item.type == "message" and item.role != "assistant":
            messages.append({"role": item.role, "content": _parts(item.content)})
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": [], "tool_calls": []})
            if item.type == "function_call":
                function = {"name": item.name, "arguments": item.arguments}
                messages[-1]["tool_calls"].append({"id": item.call_id, "function": function})
            elif item.type == "reasoning":
                messages[-1]["reasoning_content"] = "".join(part.text for part in item.content)
            else:
                messages[-1]["content"] += _parts(item.content)
    return messages


def _parts(parts: list[_Part]) -> list[JsonObject]:
    return [
        {"type": "image_url", "image_url": {"url": part.image_url}}
        if part.type == "input_image"
        else {"type": "text", "text": part.text}
        for part in parts
    ]


def _output(choice: Choice) -> Iterator[JsonObject]:
    if reasoning := choice.reply.reasoning:
        content = [{"type": "reasoning_text", "text": reasoning}]
        yield {"type": "reasoning", "id": _new_id("rs"), "summary": [], "content": content}
    if choice.content or not choice.tool_calls:
        text = {"type": "output_text", "text": choice.content, "annotations": []}
        status = "incomplete" if choice.is_cut_off else "completed"
        message = {"role": "assistant", "status": status, "content": [text]}
        yield {"type": "message", "id": _new_id("msg")} | message
    for call in choice.tool_calls:
        item = {"type": "function_call", "id": _new_id("fc"), "status": "completed"}
        yield item | {"call_id": call["id"]} | with_text_arguments(call["function"])


def _events(response: JsonObject) -> Iterator[JsonObject]:
    begun = response | {"status": "in_progress", "output": []}
    begun |= {"usage": None, "incomplete_details": None}
    yield {"type": "response.created", "response": begun}
    yield {"type": "response.in_progress", "response": begun}
    for index, item in enumerate(response["output"]):
        empty: JsonObject = {"arguments": ""} if "arguments" in item else {"content": []}
        yield {"type": "response.output_item.added", "output_index": index, "item": item | empty}
        for event in _item_events(item):
            yield event | {"output_index": index, "item_id": item["id"]}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": f"response.{response['status']}", "response": response}


def _item_events(item: JsonObject) -> Iterator[JsonObject]:
    if "arguments" in item:
        whole = {"name": item["name"], "arguments": item["arguments"]}
        yield {"type": "response.function_call_arguments.delta", "delta": item["arguments"]}
        yield {"type": "response.function_call_arguments.done"} | whole
        return
    (part,) = item["content"]
    kind, text, place = part["type"], part["text"], {"content_index": 0}
    yield {"type": "response.content_part.added", "part": part | {"text": ""}} | place
    yield {"type": f"response.{kind}.delta", "delta": text, "logprobs": []} | place
    yield {"type": f"response.{kind}.done", "text": text, "logprobs": []} | place
    yield {"type": "response.content_part.done", "part": part} | place


def _new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(12)}"
