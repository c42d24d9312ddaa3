"""The fields of a chat completion's body that say what the model reads, and what it may reply."""

import json
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    ValidationInfo,
    WrapValidator,
    field_validator,
    model_validator,
)

from burnish.chat_api.errors import ChatError, field_error

JsonObject = dict[str, Any]

_MAX_STOPS, _MAX_STOP_LENGTH = 16, 256
_LENIENT = "lenient"


def _unless_lenient(given: Any, read: Callable[[Any], Any], info: ValidationInfo) -> Any:
    return given if info.context == _LENIENT else read(given)


_NO_OP = WrapValidator(_unless_lenient)
"""This marks a field that nothing reads. Its type has the values that ask for nothing."""


class RequestObject(BaseModel, extra="forbid", strict=True, allow_inf_nan=False):
    @classmethod
    def read_leniently(cls, body: Any) -> Self:
        """Read what a program wrote for another server, passing over fields that cannot act."""
        try:
            return cls.model_validate(body, extra="ignore", context=_LENIENT)
        except ValidationError as error:
            problem = error.errors()[0]
            raise field_error(problem["loc"], problem) from None

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """Drop nulls, since clients send back whole replies with null for each absent field."""
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None}


class TextPart(RequestObject):
    type: Literal["text"]
    text: str


class ImageUrl(RequestObject):
    url: str
    detail: Annotated[Literal["auto"], _NO_OP] = "auto"

    @field_validator("url")
    @classmethod
    def _holds_the_image(cls, url: str) -> str:
        if not (url.startswith("data:") and url.partition(",")[0].endswith(";base64")):
            raise ValueError("the server fetches nothing, so send the image as a base64 data: URL")
        return url


class ImagePart(RequestObject):
    type: Literal["image_url"]
    image_url: ImageUrl


class FunctionCall(RequestObject):
    name: str
    arguments: str
    parsed_arguments: Any = Field(default=None, exclude=True)
    """OpenAI's SDK adds this copy of `arguments` for a strict tool."""

    @field_validator("arguments")
    @classmethod
    def _is_an_object(cls, arguments: str) -> str:
        try:
            if isinstance(json.loads(arguments or "{}"), dict):
                return arguments or "{}"
        except (ValueError, RecursionError):
            pass
        raise ValueError("it must be the text of a JSON object")


class ToolCall(RequestObject):
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall
    index: int | None = None
    """This is left over from a streamed reply."""


def as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _as_list(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else stop


Part = Annotated[TextPart | ImagePart, Field(discriminator="type")]
Parts = Annotated[list[Part], BeforeValidator(as_parts, json_schema_input_type=str | list[Part])]
Stop = Annotated[str, Field(min_length=1, max_length=_MAX_STOP_LENGTH)]
Stops = Annotated[
    list[Stop],
    Field(max_length=_MAX_STOPS),
    BeforeValidator(_as_list, json_schema_input_type=Stop | list[Stop]),
]


class ChatMessage(RequestObject):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Parts = Field(default_factory=list)
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = Field(default_factory=list)
    tool_call_id: str | None = None
    parsed: Any = Field(default=None, exclude=True)
    """OpenAI's SDK adds this copy of `content` for an answer in a format."""
    annotations: Annotated[list[Any], Field(max_length=0), _NO_OP] = Field(default_factory=list)

    @model_validator(mode="after")
    def _suits_its_role(self, info: ValidationInfo) -> Self:
        if self.role != "assistant" and (self.tool_calls or self.reasoning_content):
            raise ValueError("only an assistant has tool_calls or reasoning_content")
        if info.context == _LENIENT and self.role in ("user", "tool"):
            return self  # Tools return images, or nothing at all.
        if self.role != "assistant" and not self.content:
            raise ValueError("it has no content")
        if self.role != "user" and any(part.type != "text" for part in self.content):
            raise ValueError("only a user's message can hold an image")
        if (self.role == "tool") != (self.tool_call_id is not None):
            raise ValueError("a tool's message, and no other, has a tool_call_id")
        return self


class FunctionDefinition(RequestObject):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(RequestObject):
    type: Literal["function"]
    function: FunctionDefinition


class FunctionName(RequestObject):
    name: str


class NamedChoice(RequestObject):
    type: Literal["function"]
    function: FunctionName


class StreamOptions(RequestObject):
    include_usage: bool = False
    include_obfuscation: Annotated[Literal[False], _NO_OP] = False


class JsonSchema(RequestObject):
    name: str | None = None
    description: str | None = None
    """Like the name and the schema's own descriptions, it is not shown to the model."""
    schema_: JsonObject | None = Field(default=None, alias="schema")
    strict: bool = False


class ResponseFormat(RequestObject):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema = Field(default_factory=JsonSchema)


class BaseChatRequest(RequestObject):
    model: str = ""
    messages: list[ChatMessage] = Field(min_length=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    max_tokens: int | None = Field(default=None, ge=1)
    n: int = 1
    stop: Stops = Field(default_factory=list)
    logprobs: bool = False
    stream: bool = False
    stream_options: StreamOptions | None = None
    tools: list[Tool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = Field(default_factory=ResponseFormat)
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, bool | int | str] = Field(default_factory=dict)

    @property
    def template_args(self) -> JsonObject:
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        return self.chat_template_kwargs | effort

    @property
    def offered_tools(self) -> list[Tool]:
        return [] if self.tool_choice == "none" else self.tools

    @field_validator("tool_choice", mode="wrap")
    @classmethod
    def _is_a_known_choice(cls, given: Any, read: Callable[[Any], Any]) -> Any:
        try:
            return read(given)
        except ValueError:
            raise ValueError("it must be auto, none, required or one named function") from None

    @model_validator(mode="after")
    def _chooses_among_its_tools(self) -> Self:
        choice, names = self.tool_choice, [tool.function.name for tool in self.tools]
        if choice == "required" and not names:
            raise ChatError("tool_choice: required needs tools.", "tool_choice")
        if isinstance(choice, NamedChoice) and choice.function.name not in names:
            raise ChatError(f"No tool is named {choice.function.name!r:.80}.", "tool_choice")
        return self
