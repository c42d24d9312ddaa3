"""What `tool_choice`, strict tools and a JSON format allow a reply to be, as checks and grammars.

A reply is first sampled freely, in the form that the model knows best. Only if it breaks these
terms is any of it sampled again, under a grammar.
"""

import json
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import llguidance.hf
import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from burnish.chat_api.errors import ChatError
from burnish.chat_api.request import (
    BaseChatRequest,
    FunctionDefinition,
    JsonObject,
    NamedChoice,
    ResponseFormat,
)
from burnish.data import Encoder
from burnish.templates.tool_calls import PROBE_NAME
from burnish.utils.errors import first_line

_BYTES = LLTokenizer("byte")
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_VOCABULARIES: WeakKeyDictionary[Any, dict[frozenset[int], LLTokenizer]] = WeakKeyDictionary()


class Constraint:
    def __init__(
        self, encoder: Encoder, stop_ids: frozenset[int], request: BaseChatRequest, name: str
    ) -> None:
        """`name` is the model's, for errors."""
        self._encoder, self._stop_ids, self._name = encoder, stop_ids, name
        choice = request.tool_choice
        named = choice.function.name if isinstance(choice, NamedChoice) else None
        offered = [tool.function for tool in request.offered_tools]
        self._functions = {f.name: f for f in offered if named in (None, f.name)}
        self._rules = {name: f"call_{number}" for number, name in enumerate(self._functions)}
        self._any_call = f"({' | '.join(self._rules.values())})"
        self.requires_call = named is not None or choice == "required"
        self.is_strict = self.requires_call or any(f.strict for f in self._functions.values())
        """Whether every call must be a valid one."""
        # The client could not send back more calls than the template can write.
        several = request.parallel_tool_calls and encoder.parser.parallel_calls
        self.max_calls = None if several and not named else 1
        self.form = encoder.parser.calls.in_json()
        """The calls that are sampled under the grammar have this form."""
        self.answer_schema = _answer_schema(request.response_format)
        for function in offered:
            if function.strict and (error := _parameters_error(function)):
                message = f"The schema of {function.name} cannot be enforced: {error}."
                raise ChatError(message, "tools")

    def is_met_by(self, calls: Sequence[JsonObject]) -> bool:
        if not self.is_strict:
            return True
        return all(map(self._is_valid, calls)) and bool(calls or not self.requires_call)

    def allows_answer(self, answer: str) -> bool:
        try:
            return self.answer_schema is None or _fits(json.loads(answer), self.answer_schema)
        except (ValueError, RecursionError):
            return False

    def answer_check(self) -> Callable[[str], bool]:
        """Return a function that takes an answer piece by piece, and says if it may still fit."""
        if self.answer_schema is None:
            return lambda piece: True
        matcher = LLMatcher(_BYTES, _grammar(self.answer_schema), log_level=0)
        return lambda piece: not piece or matcher.consume_tokens([*piece.encode(errors="replace")])

    def matcher_for_same_calls(self, calls: Sequence[JsonObject]) -> LLMatcher:
        """Allow only valid calls. They are to the same functions, where those may be called."""
        wanted = [self._rules.get(call["name"], self._any_call) for call in calls]
        return self._matcher(" ".join(wanted) or self._any_call, self._call_rules())

    def matcher_for_calls(self, lead: str) -> LLMatcher:
        """Allow this text, and then any valid calls."""
        more = "" if self.max_calls else f'("\\n"? {self._any_call})*'
        return self._matcher(f"{self._literal(lead)} {self._any_call} {more}", self._call_rules())

    def matcher_for_answer(self, lead: str) -> LLMatcher:
        """Allow this text, and then an answer in the format."""
        assert self.answer_schema is not None
        header = self._literal(lead + self._encoder.parser.markers.before_answer)
        return self._matcher(f"{header} {_compact(self.answer_schema)}", [])

    def mask(self, matcher: LLMatcher) -> NDArray[np.bool_]:
        """Return whether each of the model's tokens may come next."""
        bias = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: self._encoder.vocabulary]
        if matcher.is_error():
            raise self._failure(matcher.get_error().partition("\n")[0])
        if not bias.any():
            raise self._failure("it has no token with which to go on")
        return bias > 0

    def _is_valid(self, call: JsonObject) -> bool:
        function = self._functions.get(call["name"])
        if function is None or not function.strict:
            return function is not None
        return _fits(call["arguments"], _parameters(function))

    def _call_rules(self) -> list[str]:
        lines = []
        for name, rule in self._rules.items():
            around = (text.replace(PROBE_NAME, name) for text in self.form.around_arguments())
            before, after = map(self._literal, around)
            schema = _compact(_samplable_schema(self._functions[name]))
            lines.append(f"{rule}: {before} {schema} {after}")
        return lines

    def _matcher(self, start: str, rules: Sequence[str]) -> LLMatcher:
        return LLMatcher(self._vocabulary(), "\n".join([f"start: {start}", *rules]), log_level=0)

    def _literal(self, text: str) -> str:
        """Write a text for the grammar, up to any stop token. Added tokens go by their ids."""
        added, parts = self._encoder.tokenizer.get_added_vocab(), []
        tokens = sorted((token for token in added if token in text), key=len, reverse=True)
        for part in filter(None, re.split(f"({'|'.join(map(re.escape, tokens)) or '(?!)'})", text)):
            if added.get(part) in self._stop_ids:
                break
            parts.append(f"<[{added[part]}]>" if part in added else json.dumps(part))
        return " ".join(parts)

    def _vocabulary(self) -> LLTokenizer:
        tokenizer, stop_ids = self._encoder.tokenizer, self._stop_ids
        known = _VOCABULARIES.setdefault(tokenizer, {})
        if stop_ids not in known:
            size = max(self._encoder.vocabulary, len(tokenizer))
            try:
                known[stop_ids] = _read_vocabulary(tokenizer, size, sorted(stop_ids))
            except ValueError as error:
                raise self._failure(first_line(error)) from None
        return known[stop_ids]

    def _failure(self, cause: str) -> ChatError:
        what, param = ("call", "tools") if self._functions else ("answer", "response_format")
        return ChatError(f"{self._name} cannot be held to a valid {what}: {cause}.", param)


class _Spellings:
    """The vocabulary of a tokenizer whose text is just its tokens in a row, for llguidance."""

    def __init__(self, tokenizer: Any, eos: int) -> None:
        self._tokenizer, self.eos_token_id, self.bos_token_id = tokenizer, eos, None
        self.tokens = [tokenizer.decode([token]).encode() for token in range(len(tokenizer))]
        self.special_token_ids = [*tokenizer.added_tokens_decoder]

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)


def _read_vocabulary(tokenizer: Any, size: int, stop_ids: list[int]) -> LLTokenizer:
    """llguidance itself reads only tokenizers that work in bytes."""
    if stop_ids and type(tokenizer.backend_tokenizer.decoder).__name__ == "Fuse":
        return LLTokenizer(TokenizerWrapper(_Spellings(tokenizer, stop_ids[0])), size, stop_ids)
    return llguidance.hf.from_tokenizer(tokenizer, size, stop_ids)


def _answer_schema(answer_format: ResponseFormat) -> JsonObject | None:
    """Return the schema, or any object's if it is not strict and no grammar can express it."""
    given = answer_format.json_schema
    if answer_format.type == "text":
        return None
    if answer_format.type == "json_object" or given.schema_ is None:
        return {"type": "object"}
    if (error := _schema_error(given.schema_)) and given.strict:
        raise ChatError(f"The format's schema cannot be enforced: {error}.", "response_format")
    return {"type": "object"} if error else given.schema_


def _parameters(function: FunctionDefinition) -> JsonObject:
    return {"type": "object"} | (function.parameters or _NO_ARGUMENTS)


def _parameters_error(function: FunctionDefinition) -> str:
    schema = _parameters(function)
    return _schema_error(schema) if schema["type"] == "object" else "its type must be object"


def _samplable_schema(function: FunctionDefinition) -> JsonObject:
    """Return a schema that a grammar can express, which a tool's need not be unless strict."""
    if _parameters_error(function):
        return {"type": "object"}
    schema = _parameters(function)
    closed = {"additionalProperties": False} | schema
    return closed if "properties" in schema and not _schema_error(closed) else schema


def _fits(value: Any, schema: JsonObject) -> bool:
    if isinstance(value, dict):  # The grammar takes properties only in the schema's order.
        value = {key: None for key in schema.get("properties", ()) if key in value} | value
    text = json.dumps(value, ensure_ascii=False)
    matcher = LLMatcher(_BYTES, _grammar(schema), log_level=0)
    return matcher.consume_tokens([*text.encode(errors="replace")]) and matcher.is_accepting()


def _compact(schema: JsonObject) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _COMPACT})}"


def _grammar(schema: JsonObject) -> str:
    return f"start: %json {json.dumps(schema)}"


def _schema_error(schema: JsonObject) -> str:
    return _grammar_error(_grammar(schema))


@lru_cache(maxsize=256)  # An agent sends the same tools with every call.
def _grammar_error(grammar: str) -> str:
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    return messages[0].partition("\n")[0].rpartition("JSON schema: ")[2] if failed else ""
