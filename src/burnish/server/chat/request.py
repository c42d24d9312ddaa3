"""The body of a chat completion. A field acts, or holds the value at which it would do nothing."""

from typing import Any, Self

from pydantic import Field, model_validator

from burnish.chat_api.errors import ChatError
from burnish.chat_api.request import BaseChatRequest

_MAX_CHOICES, _MAX_TOP_LOGPROBS = 8, 20

_USE_REPETITION_PENALTY = "Use repetition_penalty, above 1, to discourage repeats."
_UNSUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    # The values at which each does nothing, and what to do instead.
    "frequency_penalty": ((0,), _USE_REPETITION_PENALTY),
    "presence_penalty": ((0,), _USE_REPETITION_PENALTY),
    "functions": (([],), "Use tools."),
    "function_call": (("none",), "Use tool_choice."),
    "logit_bias": (({},), "Remove it."),
    "modalities": ((["text"],), "Remove it."),
    "service_tier": (("auto", "default"), "Remove it."),
    "store": ((False,), "The server keeps no chats."),
    "metadata": (({},), "The server keeps no chats."),
}


def model_not_found(message: str) -> ChatError:
    return ChatError(message, "model", "model_not_found", 404)


class ChatRequest(BaseChatRequest):
    model: str = Field(max_length=1000)
    """This is a registered model, a completed job's id, or an output model's name."""
    temperature: float = Field(default=1.0, ge=0, le=2)
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1)
    repetition_penalty: float = Field(default=1.0, ge=0.1, le=10)
    seed: int | None = None
    n: int = Field(default=1, ge=1, le=_MAX_CHOICES)
    top_logprobs: int = Field(default=0, ge=0, le=_MAX_TOP_LOGPROBS)
    user: str | None = Field(default=None, max_length=256)
    """This goes to the server's log."""

    @model_validator(mode="before")
    @classmethod
    def _without_no_op_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name, (no_ops, instead) in _UNSUPPORTED.items():
            if given.get(name) not in (None, *no_ops):
                raise ChatError(f"{name} is not supported. {instead}", name, "unsupported_value")
        return {name: value for name, value in given.items() if name not in _UNSUPPORTED}

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> Self:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ChatError("Give max_tokens or max_completion_tokens, not both.", "max_tokens")
        if self.top_logprobs and not self.logprobs:
            raise ChatError("top_logprobs needs logprobs: true.", "top_logprobs")
        if self.stream_options and not self.stream:
            raise ChatError("stream_options needs stream: true.", "stream_options")
        return self
