"""The agents' endpoint with a real recorder, in front of an engine that says what a test wants."""

import asyncio
import random
import threading
from contextlib import AsyncExitStack, contextmanager
from dataclasses import replace
from functools import cache

import anthropic
import httpx
import numpy as np
import openai

from burnish.data import Prompt
from burnish.rollouts.agents.endpoint import Endpoint
from burnish.rollouts.recorder import EpisodeLimits, EpisodeRecorder
from burnish.sampling import Response, SamplingParams
from burnish.utils.calls.threads import BackgroundLoop
from tests.helpers.tool_calls import encoder_of

ASK = [{"role": "user", "content": "Well?"}]
SIZE = {"type": "string", "enum": ["small", "medium"], "description": "A size."}
ORDER = {
    "type": "object",
    "properties": {"size": SIZE},
    "required": ["size"],
    "additionalProperties": False,
}
CALL = '<tool_call>\n{"name": "order", "arguments": {"size": "%s"}}\n</tool_call>'
THOUGHT = "<think>\nHm\n</think>\n\n"
_STOPS = ("</s>", "<|im_end|>", "<|return|>", "<|call|>", "<|eot_id|>")
_SDK_OPTIONS = {"max_retries": 0, "_strict_response_validation": True}


def tool(name="order", parameters=ORDER, **more):
    function = {"name": name, "description": "Orders.", "parameters": parameters} | more
    return {"type": "function", "function": function}


def logprob_of(token):
    return -(token + 1) / 1024


class ScriptedRecorder(EpisodeRecorder):
    """Each call gets the next of `replies`, which is random from where it is made to depart.

    A token's routing is its own id, and each request is answered by newer weights.
    """

    def __init__(self, encoder, replies, calls, max_length, max_new_tokens):
        added = encoder.tokenizer.get_added_vocab()
        stops = frozenset(added[token] for token in _STOPS if token in added)
        limits = EpisodeLimits(calls, 10**6, False, max_length)
        params, problem = SamplingParams(max_new_tokens, stops), Prompt("", (), None, {}, "row 1")
        super().__init__(encoder, problem, 0, params, limits, self._answer)
        self._replies, self.prompts, self.requests, self.recorded = list(replies), [], [], []
        self.waiting, self.cancelled = threading.Event(), threading.Event()

    def start_call(self, prompt):
        started = super().start_call(prompt)
        self.prompts.append(prompt)
        self._reply = self._replies.pop(0) if len(self._replies) > 1 else self._replies[0]
        return started

    def record(self, prompt, response, reply):
        super().record(prompt, response, reply)
        self.recorded.append(response)

    def text(self, tokens):
        return self.encoder.tokenizer.decode(list(tokens))

    @property
    def written(self):
        return self.text(self.recorded[-1].tokens)

    @property
    def trained(self):
        last = self.recorded[-1]
        return self.text(t for t, is_own in zip(last.tokens, last.trained, strict=True) if is_own)

    async def _answer(self, request, params):
        self.requests.append((request, params))
        if isinstance(self._reply, Exception):
            raise self._reply
        if self._reply is None:
            self.waiting.set()
            try:
                await asyncio.Future()
            finally:
                self.cancelled.set()
        script = self.encoder.tokenizer.encode(self._reply, add_special_tokens=False)
        written, chance = (
            [*request.prompt[len(self.prompts[-1].tokens) :]],
            random.Random(*request.seeds),
        )
        allowed, tokens = request.allowed or range(self.encoder.vocabulary), []
        while len(tokens) < params.max_new_tokens and not params.stop_ids.intersection(tokens):
            count = len(written + tokens)
            next_ = script[count : count + 1] if script[:count] == written + tokens else []
            tokens += next_ if next_ and next_[0] in allowed else [chance.choice(allowed)]
        response = Response.of(tokens, [*map(logprob_of, tokens)], params, len(self.requests))
        routing = np.array([*request.prompt, *tokens[:-1]])[:, None, None]
        return replace(response, entropy=float(len(tokens)), routing=routing)


class ServedEpisode:
    def __init__(self, server, recorder, key, stack):
        self.recorder, self.key, self.url = recorder, key, server.endpoint.url
        self.end = lambda: server.run(stack.aclose())

    @property
    def openai(self):
        return _openai(self.url).with_options(api_key=self.key)

    @property
    def anthropic(self):
        return _anthropic(self.url).with_options(api_key=self.key)

    def chat(self, **fields):
        return self.openai.chat.completions.create(**{"model": "any", "messages": ASK} | fields)

    def post(self, path, **options):
        url, headers = self.url.removesuffix("/v1") + path, {"authorization": f"Bearer {self.key}"}
        return _http().post(url, headers=headers, **options)


class Server:
    def __init__(self):
        self._loop, self.endpoint = BackgroundLoop(), Endpoint()

    def run(self, work):
        return self._loop.submit(work).result(30)

    def episode(self, *replies, model="qwen3", calls=20, max_length=4096, max_new_tokens=200):
        """A reply of None never comes. `model` is an encoder, or the name of a chat template."""
        encoder, stack = encoder_of(model) if isinstance(model, str) else model, AsyncExitStack()

        async def start():
            recorder = ScriptedRecorder(encoder, replies, calls, max_length, max_new_tokens)
            return recorder, await stack.enter_async_context(self.endpoint.serving(recorder))

        return ServedEpisode(self, *self.run(start()), stack)


@contextmanager
def running_server():
    server = Server()
    server.run(server.endpoint.start())
    try:
        yield server
    finally:
        server.run(server.endpoint.close())
        server._loop.close()


@cache  # Each new client would load the certificates again.
def _openai(url):
    return openai.OpenAI(base_url=url, api_key="none", **_SDK_OPTIONS)


@cache
def _anthropic(url):
    return anthropic.Anthropic(base_url=url, api_key="none", **_SDK_OPTIONS)


@cache
def _http():
    return httpx.Client(trust_env=False)
