"""Talk to a model, with its replies streamed."""

import json
import logging
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from burnish.chat.engine import ChatEngine
from burnish.chat.model import ChatModel
from burnish.config.schema import SamplingConfig
from burnish.config.serialization import parse_yaml
from burnish.data.parsers.messages import as_tools
from burnish.data.renderer import TOOLS_OMITTED
from burnish.data.rows import BadRow
from burnish.sampling import Request, SamplingParams
from burnish.templates import ChatTemplateError, Message
from burnish.templates.detokenizer import IncrementalDetokenizer
from burnish.templates.reasoning import ReplyDelta
from burnish.utils.errors import InputError
from burnish.utils.seeds import derive_seed

log = logging.getLogger(__name__)


class Conversation:
    """A chat with a model, an adapter, a run or a checkpoint.

    The system prompt and template arguments that it was trained with apply unless others are
    given. A model without a chat template continues each text by itself. `tools` are functions
    as OpenAI describes them, or a JSON or YAML file that lists them.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        system: str | None = None,
        template_args: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | str | Path | None = None,
        max_new_tokens: int = 1024,
        temperature: float = 0.7,
        top_p: float = 1.0,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
        device: str = "auto",
        trust_remote_code: bool = False,
    ) -> None:
        try:
            sampling = SamplingConfig(
                max_new_tokens=max_new_tokens,
                temperature=temperature,
                top_p=top_p,
                repetition_penalty=repetition_penalty,
            )
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"{first['loc'][0]}: {first['msg']}.") from None
        self._model = ChatModel(model, system, template_args, device, trust_remote_code)
        self._tools = None if tools is None else _load_tools(tools, self._model)
        self._engine = ChatEngine(self._model)
        self._engine.serve(self._model)
        self.messages: list[Message] = []
        """The chat so far. Clear it to start again."""
        self._context, self._encoder = self._model.context, self._model.encoder
        self._params = SamplingParams(**sampling.model_dump(), stop_ids=self._model.stop_ids)
        self._seed = secrets.randbits(63) if seed is None else seed

    @property
    def pending_calls(self) -> list[dict[str, Any]]:
        """The last reply's tool calls that have no result yet."""
        for answered, message in enumerate(reversed(self.messages)):
            if message["role"] != "tool":
                return message.get("tool_calls", [])[answered:]
        return []

    def ask(self, text: str) -> Iterator[ReplyDelta]:
        """Yield the reply in pieces, each with what its reasoning and its answer have gained.

        While calls are pending, the text is the first one's result, and the model replies once it
        has them all. The exchange joins `messages` once the reply is whole.
        """
        question = {"role": "user", "content": text}
        if calls := self.pending_calls:
            call = {"name": calls[0]["function"]["name"], "tool_call_id": calls[0]["id"]}
            question |= {"role": "tool"} | call
        if len(calls) > 1:
            self.messages.append(question)
            return
        prompt, tokens = self._prompt(question)
        detokenizer = IncrementalDetokenizer(self._encoder.parser, prompt)
        limit = min(self._params.max_new_tokens, self._context - len(tokens))
        request = Request(tokens, (derive_seed(self._seed, len(self.messages)),))
        params, shown = replace(self._params, max_new_tokens=limit), 0
        for (row,) in self._engine.submit(self._model, request, params).stream():
            for token in row.tokens[shown : len(row.tokens) - row.stopped]:
                detokenizer.add(token)
            shown = len(row.tokens)
            delta = detokenizer.take(complete=row.finished)
            # With tools, an answer may yet turn out to be a call, so it waits for its end.
            if any(delta := delta._replace(answer="") if self._tools else delta):
                yield delta
        if not row.stopped:
            log.warning("The reply was cut off after %d tokens.", limit)
        earlier = sum(len(message.get("tool_calls", ())) for message in self.messages)
        parser = self._encoder.parser
        reply = parser.parse_turn(prompt, detokenizer.text, self._tools, earlier).message
        if self._tools and reply["content"]:
            yield ReplyDelta("", reply["content"])
        self.messages += [question, reply]

    def _prompt(self, question: Message) -> tuple[str, tuple[int, ...]]:
        """Return the prompt, less as many of the oldest exchanges as a reply needs room for."""
        room = self._context - min(self._params.max_new_tokens, self._context // 4)
        roles = enumerate(message["role"] for message in (*self.messages, question))
        for start in (index for index, role in roles if role == "user" or not index):
            messages = [*self.messages[start:], question]
            chat = messages if self._encoder.template else question["content"]
            try:
                text, tokens, _ = self._encoder.prompt(chat, self._tools, limit=room)
            except (BadRow, ChatTemplateError) as error:
                raise InputError(f"This message cannot be sent: {error}.") from None
            if len(tokens) <= room:
                if start:
                    log.warning("The first %d messages no longer fit the model's context.", start)
                return text, tokens
        raise InputError(
            f"This message is too long for the model's context of {self._context} tokens."
        )


def _load_tools(given: Sequence[Mapping[str, Any]] | str | Path, model: ChatModel) -> Any:
    try:
        listed = _read(Path(given).expanduser()) if isinstance(given, str | Path) else given
        tools = as_tools(listed, "the list")
        cause = model.encoder.parser.tool_call_error
        if tools and cause:
            raise BadRow(cause)
        if TOOLS_OMITTED in model.encoder.renderer.prompt("?", tools).notes:
            raise BadRow("the chat template does not show tools to the model")
    except (BadRow, ChatTemplateError) as error:
        raise InputError(f"tools: {error}.") from None
    return tools


def _read(path: Path) -> Any:
    try:
        content = path.read_bytes()
        return json.loads(content) if path.suffix == ".json" else parse_yaml(content, str(path))
    except (OSError, ValueError) as error:
        raise BadRow(f"{path} cannot be read: {getattr(error, 'strerror', error)}") from None
