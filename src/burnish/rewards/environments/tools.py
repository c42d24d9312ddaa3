"""Tools that the model calls, and plain functions as such tools."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, get_type_hints

from pydantic import Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from burnish.rewards.environments.dispatch import Caller, is_async, reading
from burnish.rewards.environments.observations import Content, as_content
from burnish.utils.calls import CallError, CallFailure
from burnish.utils.errors import InputError, first_line
from burnish.utils.user_code.loader import function_name

Arguments = Mapping[str, Any]


class ToolError(Exception):
    """The model reads its text as the tool's error."""


class ConnectionLost(CallError):
    """A server is gone, with the episode's state. Unlike a tool's error, it ends the episode."""


class Tool(NamedTuple):
    schema: dict[str, Any]
    call: Callable[[Arguments], Awaitable[Content | CallFailure]]

    @property
    def name(self) -> str:
        return self.schema["function"]["name"]


def tool_schema(name: str, description: str | None, parameters: Any) -> dict[str, Any]:
    function = {"name": name, "description": description or "", "parameters": parameters}
    return {"type": "function", "function": function}


class FunctionSchema:
    """A function's schema. It is the one that TRL shows, wherever TRL accepts the function."""

    def __init__(self, function: Callable[..., Any], label: str) -> None:
        from transformers.utils import chat_template_utils as hints  # It imports torch.

        self._model: Any = None
        if inspect.isroutine(function):
            with suppress(Exception):  # It needs a docstring, and reads only basic types.
                self._schema = hints.get_json_schema(function)
                return
        inner = getattr(function, "func", function)
        text, notes, _ = hints.parse_google_format_docstring(inspect.getdoc(inner) or "")
        try:
            self._model = _arguments_model(function, notes or {})
            parameters = self._model.model_json_schema(schema_generator=_WithoutTitles)
        except (NameError, PydanticUserError, TypeError, ValueError) as error:
            raise InputError(
                f"environment: the arguments of the tool {label} cannot be described in JSON: "
                f"{first_line(error).partition('. ')[0]}. Give them other type hints."
            ) from None
        parameters = {k: v for k, v in parameters.items() if k != "title"}
        self._schema = tool_schema(function_name(function), text, parameters)

    def tool(self, function: Callable[..., Any], caller: Caller) -> Tool:
        async def call(arguments: Arguments) -> Content | CallFailure:
            run = reading(lambda: function(**self._converted(arguments)), as_content)
            return await caller(run, is_async(function))

        return Tool(self._schema, call)

    def _converted(self, arguments: Arguments) -> Arguments:
        if self._model is None:
            return arguments
        try:
            checked = self._model.model_validate(arguments)
        except ValidationError as error:
            raise ToolError(describe_invalid(error.errors())) from None
        names = {field.alias: key for key, field in self._model.model_fields.items()}
        # The function itself refuses an argument that it does not take.
        return {k: getattr(checked, names[k]) if k in names else v for k, v in arguments.items()}


def describe_invalid(errors: Any) -> str:
    """Word pydantic's list of errors for the model."""
    return "; ".join(f"{'.'.join(map(str, error['loc']))}: {error['msg']}" for error in errors)


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _arguments_model(function: Callable[..., Any], notes: Mapping[str, str]) -> Any:
    """Fields have aliases, since pydantic reserves names such as `schema` and `json`."""
    inner = getattr(function, "func", function)
    owner = inner if inspect.isroutine(inner) else type(inner).__call__
    hints, fields = get_type_hints(owner, include_extras=True), dict[str, Any]()
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise TypeError(f"{name} cannot be given by name")
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if not is_variadic and name not in getattr(function, "keywords", ()):
            # A factory keeps the default, which may be any object, out of the schema.
            options: Any = {} if parameter.default is parameter.empty else {"default_factory": list}
            options |= {"description": notes[name]} if name in notes else {}
            fields[f"field{len(fields)}"] = hints.get(name, Any), Field(alias=name, **options)
    return create_model("Arguments", **fields)
