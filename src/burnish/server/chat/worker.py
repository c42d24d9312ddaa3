"""The process that holds the chat models, and writes all of their replies together.

The server sends a `request` with an `id`, and may `cancel` it. This process says what memory it
will `need`, which the server `grants` or not. It sends lists of `events`, each with its id: that a
reply has `started`, each `piece`, and at last the `usage` or an `error`.
"""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from burnish.chat.engine import MAX_ADAPTERS, ChatEngine
from burnish.chat.model import ChatModel
from burnish.chat_api.errors import ChatError
from burnish.chat_api.request import JsonObject
from burnish.models.memory import RUNTIME_BYTES
from burnish.models.runtime import release_memory
from burnish.server.chat.completion import ChatCompletion
from burnish.server.chat.prompts import build_prompt
from burnish.server.chat.request import ChatRequest
from burnish.trainer.sizes import USABLE_MEMORY
from burnish.utils.console import format_gib
from burnish.utils.errors import BurnishError, InputError

log = logging.getLogger(__name__)

MAX_ENGINES = 2
"""Two are enough to compare a result with its base."""


@dataclass(eq=False)
class _Chat:
    id: int
    request: ChatRequest
    location: str
    images: TemporaryDirectory[str] = field(
        default_factory=lambda: TemporaryDirectory(prefix="burnish-chat-")
    )
    completion: ChatCompletion | None = None
    engine: ChatEngine | None = None  # It has one once it has started.


class ChatWorker:
    def __init__(self, descriptor: int) -> None:
        self._pipe = Connection(descriptor)
        self._inbox: deque[dict[str, Any]] = deque()
        self._events: list[tuple[int, dict[str, Any]]] = []
        self._chats: dict[int, _Chat] = {}  # They start in the order in which they came.
        self._engines: dict[object, ChatEngine] = {}  # The least recently used is first.
        self._models: dict[str, ChatModel] = {}  # These are the engines', by their locations.
        self._granted = 0
        self._may_start = False  # Room appears only when a chat ends.

    def serve(self) -> None:
        while True:
            while self._inbox or not self._chats or self._pipe.poll():
                self._take(self._inbox.popleft() if self._inbox else self._pipe.recv())
            if self._may_start:
                self._start_waiting()
            for engine in self._engines.values():
                if chats := self._chats_of(engine):
                    self._advance(engine, chats)
            self._flush()

    def _take(self, message: dict[str, Any]) -> None:
        if "request" in message:
            self._chats[message["id"]] = _Chat(**message)
            self._may_start = True
        elif chat := self._chats.get(message["cancel"]):  # It may have ended meanwhile.
            self._end(chat)

    def _start_waiting(self) -> None:
        for chat in [chat for chat in self._chats.values() if not chat.engine]:
            with self._failing(chat):
                if not self._start(chat):
                    break
        self._may_start = False
        self._flush()

    def _start(self, chat: _Chat) -> bool:
        """Return False if it must wait for other chats to end."""
        if chat.completion is None:
            model = self._models.get(chat.location) or ChatModel(chat.location)
            prompt = build_prompt(model, chat.request, Path(chat.images.name))
            chat.completion = ChatCompletion(model, chat.request, prompt)
        model = chat.completion.model
        engine = self._engines.get(model.base_key) or ChatEngine(model)
        if not self._make_room(engine, chat.completion):
            return False
        engine.serve(model)
        self._engines.pop(model.base_key, None)
        self._engines[model.base_key], self._models[chat.location] = engine, model
        chat.engine = engine
        chat.completion.start(engine)
        self._events.append((chat.id, {"started": True}))
        return True

    def _make_room(self, engine: ChatEngine, completion: ChatCompletion) -> bool:
        """Unload idle adapters and engines, oldest first, until there is room for this reply."""
        model, running = completion.model, self._completions_of(engine)
        runtime = RUNTIME_BYTES[model.hardware.device.type]
        if not self._fits(
            model, alone := runtime + engine.peak_bytes([completion.work], freed=True)
        ):
            raise ChatError(
                f"This reply of {completion.name} needs {format_gib(alone)} of memory, which is "
                "not free. Lower n or max_completion_tokens, or wait until a job has ended.",
                code="out_of_memory",
                status=503,
            )
        adapted = [other for other in engine.models if other.adapter]
        if model.adapter and model not in adapted and len(adapted) >= MAX_ADAPTERS:
            busy = {other.model for other in running}
            if not (idle := [other for other in adapted if other not in busy]):
                return False
            engine.models.remove(idle[0])
            self._forget_unserved()
        while True:
            others = [other for other in self._engines.values() if other is not engine]
            needed = runtime + engine.peak_bytes([c.work for c in (*running, completion)])
            needed += sum(e.peak_bytes([c.work for c in self._completions_of(e)]) for e in others)
            if len(others) < MAX_ENGINES and self._fits(model, needed):
                return True
            if unused := next((other for other in others if not self._chats_of(other)), None):
                self._unload(unused)
            elif others or running:
                return False
            else:
                engine.free_cache()
                return True

    def _fits(self, model: ChatModel, needed: int) -> bool:
        if model.hardware.device.type == "cuda":  # It has been lent the whole device.
            return needed <= USABLE_MEMORY * model.hardware.memory_bytes
        if needed > self._granted:
            self._pipe.send({"need": needed})
            while "grants" not in (message := self._pipe.recv()):
                self._inbox.append(message)
            self._granted = needed if message["grants"] else self._granted
        return needed <= self._granted

    def _unload(self, engine: ChatEngine) -> None:
        self._engines = {key: other for key, other in self._engines.items() if other is not engine}
        self._forget_unserved()
        engine.close()
        release_memory()

    def _forget_unserved(self) -> None:
        served = [model for engine in self._engines.values() for model in engine.models]
        self._models = {place: model for place, model in self._models.items() if model in served}

    def _advance(self, engine: ChatEngine, chats: list[_Chat]) -> None:
        with self._failing(*chats):
            engine.step()
        for chat in chats:
            if chat.id in self._chats and (completion := chat.completion):
                with self._failing(chat):
                    self._events += [(chat.id, {"piece": p}) for p in completion.new_pieces()]
                    if completion.is_over:
                        self._end(chat, {"usage": completion.usage})

    @contextmanager
    def _failing(self, *chats: _Chat) -> Iterator[None]:
        """End these chats if the block fails. The others go on."""
        try:
            yield
        except Exception as error:
            for chat in chats:
                refusal = _as_chat_error(error, chat.location, chat.request.model)
                # An error that nobody foresaw may have left a GPU unusable.
                is_fatal = refusal.status == 500 and not isinstance(error, BurnishError)
                self._end(chat, {"error": refusal, "is_fatal": is_fatal})

    def _end(self, chat: _Chat, event: JsonObject | None = None) -> None:
        del self._chats[chat.id]
        if chat.completion:
            chat.completion.cancel()
        chat.images.cleanup()
        self._events += [(chat.id, event)] if event else []
        self._may_start = True

    def _flush(self) -> None:
        if self._events:
            self._pipe.send({"events": self._events})
            self._events = []

    def _chats_of(self, engine: ChatEngine) -> list[_Chat]:
        return [chat for chat in self._chats.values() if chat.engine is engine]

    def _completions_of(self, engine: ChatEngine) -> list[ChatCompletion]:
        return [chat.completion for chat in self._chats_of(engine) if chat.completion]


def _as_chat_error(error: Exception, location: str, name: str) -> ChatError:
    match error:
        case ChatError():
            return error
        case BurnishError():
            message = str(error).removeprefix("model.name: ").replace(location, name)
            return ChatError(message, "model", status=400 if isinstance(error, InputError) else 500)
        case torch.OutOfMemoryError() | MemoryError():
            message = f"{name} ran out of memory. Lower n or max_completion_tokens."
            return ChatError(message, code="out_of_memory", status=503)
    log.error("A reply of %s failed: %r", name, error)
    return ChatError(f"{name} failed to reply. The server's log has the cause.", status=500)
