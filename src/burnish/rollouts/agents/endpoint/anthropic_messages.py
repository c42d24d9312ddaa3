"""Anthropic's Messages API."""

import json
import secrets
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from burnish.chat_api.errors import ChatError
from burnish.chat_api.request import JsonObject, RequestObject, Stops, TextPart, as_parts
from burnish.chat_api.responses import named_events
from burnish.rollouts.agents.endpoint.calls import (
    MODEL_NAME,
    AgentRequest,
    Caller,
    complete_chat,
    read_prompt,
)
from burnish.rollouts.agents.endpoint.decoding import Choice
from burnish.utils.http_error import HTTPError

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
}
_THINKING_SWITCHES = ("enable_thinking", "thinking")  # A template gets only what it reads.


class _ImageSource(RequestObject):
    type: Literal["base64"]
    data: str


class _Image(RequestObject):
    type: Literal["image"]
    source: _ImageSource


class _Thinking(RequestObject):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(RequestObject):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject


class _ToolResult(RequestObject):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        list[Annotated[TextPart | _Image, Field(discriminator="type")]], BeforeValidator(as_parts)
    ] = Field(default_factory=list)


_Block = Annotated[
    TextPart | _Image | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")
]


class _Message(RequestObject):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_Block], BeforeValidator(as_parts)]


class _Tool(RequestObject):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: JsonObject
    strict: bool = False


class _ToolChoice(RequestObject):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingConfig(RequestObject):
    type: str


class _Format(RequestObject):
    schema_: JsonObject = Field(alias="schema")


class _OutputConfig(RequestObject):
    effort: str | None = None
    format: _Format | None = None


class _Request(RequestObject):
    model: str = MODEL_NAME
    messages: list[_Message] = Field(min_length=1)
    system: Annotated[list[TextPart], BeforeValidator(as_parts)] = Field(default_factory=list)
    max_tokens: int | None = Field(default=None, ge=1)
    stop_sequences: Stops = Field(default_factory=list)
    stream: bool = False
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: _ToolChoice = Field(default_factory=_ToolChoice)
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig = Field(default_factory=_OutputConfig)
    output_format: _Format | None = None
    """This is the beta's name for the format."""

    @property
    def shows_thinking(self) -> bool:
        return self.thinking is not None and self.thinking.type != "disabled"


async def create(caller: Caller, body: Any) -> JsonObject | str:
    request = _Request.read_leniently(body)
    if request.messages[-1].role == "assistant":
        raise ChatError("A reply cannot be prefilled. End the chat with a user's message.")
    prompt, (choice,) = await complete_chat(caller.recorder, _as_chat(request))
    message = {
        "id": f"msg_{secrets.token_hex(12)}",
        "type": "message",
        "role": "assistant",
        "model": request.model,
        "content": [*_blocks(choice, request.shows_thinking)],
        "stop_reason": _stop_reason(choice),
        "stop_sequence": choice.stop_string,
        "usage": {"input_tokens": len(prompt.tokens), "output_tokens": len(choice.response.tokens)},
    }
    return named_events(_events(message)) if request.stream else message


async def count_tokens(caller: Caller, body: Any) -> JsonObject:
    prompt = read_prompt(caller.recorder, _as_chat(_Request.read_leniently(body)))
    return {"input_tokens": len(prompt.tokens)}


def error_body(error: HTTPError) -> JsonObject:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": error.message}}


def _as_chat(request: _Request) -> AgentRequest:
    system = "\n\n".join(part.text for part in request.system)
    messages = [chat for message in request.messages for chat in _chat_messages(message)]
    choice, answer = request.tool_choice, request.output_config.format or request.output_format
    choices = {"any": "required", "tool": {"type": "function", "function": {"name": choice.name}}}
    schema = answer and {"schema": answer.schema_, "strict": True}
    switches = _THINKING_SWITCHES if request.thinking else ()
    return AgentRequest.read_leniently(
        {
            "messages": [{"role": "system", "content": system}, *messages] if system else messages,
            "max_tokens": request.max_tokens,
            "stop": request.stop_sequences,
            "tools": [_chat_tool(tool) for tool in request.tools],
            "tool_choice": choices.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "response_format": schema and {"type": "json_schema", "json_schema": schema},
            "reasoning_effort": request.output_config.effort,
            "chat_template_kwargs": dict.fromkeys(switches, request.shows_thinking),
        }
    )


def _chat_tool(tool: _Tool) -> JsonObject:
    function = tool.model_dump(include={"name", "description", "strict"})
    return {"type": "function", "function": function | {"parameters": tool.input_schema}}


def _chat_messages(message: _Message) -> Iterator[JsonObject]:
    """Each tool's result becomes a message of its own, before whatever else the user says."""
    blocks = message.content
    results = [block for block in blocks if isinstance(block, _ToolResult)]
    for result in results:
        yield {
            "role": "tool",
            "tool_call_id": result.tool_use_id,
            "content": _parts(result.content),
        }
    if not results or len(results) < len(blocks):
        yield {
            "role": message.role,
            "content": _parts(blocks),
            "reasoning_content": "\n\n".join(
                b.thinking for b in blocks if isinstance(b, _Thinking)
            ),
            "tool_calls": [
                {"id": b.id, "function": {"name": b.name, "arguments": json.dumps(b.input)}}
                for b in blocks
                if isinstance(b, _ToolUse)
            ],
        }


def _parts(blocks: Sequence[_Block]) -> list[JsonObject]:
    return [
        {"type": "image_url", "image_url": {"url": f"data:;base64,{block.source.data}"}}
        if isinstance(block, _Image)
        else block.model_dump()
        for block in blocks
        if isinstance(block, TextPart | _Image)
    ]


def _blocks(choice: Choice, shows_thinking: bool) -> Iterator[JsonObject]:
    """Programs that ask for no thinking read the first block as text, so there always is one."""
    if shows_thinking and choice.reply.reasoning:
        yield {"type": "thinking", "thinking": choice.reply.reasoning, "signature": ""}
    if choice.content or not choice.tool_calls:
        yield {"type": "text", "text": choice.content}
    for call in choice.tool_calls:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        yield {"type": "tool_use", "id": call["id"], "name": name, "input": arguments}


def _stop_reason(choice: Choice) -> str:
    if choice.is_cut_off:
        return "max_tokens"
    if choice.stop_string is not None:
        return "stop_sequence"
    return "tool_use" if choice.tool_calls else "end_turn"


def _events(message: JsonObject) -> Iterator[JsonObject]:
    ending, usage = (
        {key: message[key] for key in ("stop_reason", "stop_sequence")},
        message["usage"],
    )
    empty: JsonObject = dict.fromkeys(ending) | {
        "content": [],
        "usage": usage | {"output_tokens": 0},
    }
    yield {"type": "message_start", "message": message | empty}
    for index, block in enumerate(message["content"]):
        if (kind := block["type"]) == "tool_use":
            start = block | {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        else:
            start, delta = block | {kind: ""}, {"type": f"{kind}_delta", kind: block[kind]}
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, "usage": usage}
    yield {"type": "message_stop"}
