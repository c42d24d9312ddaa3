"""Keys, refusals, clients that leave, and many clients at once."""

import asyncio
import copy
import json
import logging
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import anthropic
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from burnish.utils.errors import NonFiniteError
from tests.helpers.endpoints import ASK, ORDER, running_server, tool

HI = "Hi<|im_end|>"
CHAT = "/v1/chat/completions"


def raw_request(episode):
    body = json.dumps({"messages": ASK})
    head = f"POST {CHAT} HTTP/1.1\r\nhost: a\r\nauthorization: Bearer {episode.key}\r\n"
    return f"{head}content-length: {len(body)}\r\n\r\n{body}".encode()


def address(episode):
    url = urlsplit(episode.url)
    return url.hostname, url.port


def test_a_key_reaches_only_its_own_episode_and_only_while_it_runs(server):
    one, other = server.episode("one<|im_end|>"), server.episode("other<|im_end|>")
    assert [e.chat().choices[0].message.content for e in (one, other)] == ["one", "other"]
    one.end()
    with pytest.raises(openai.AuthenticationError) as refusal:
        one.chat()
    assert refusal.value.code == "invalid_api_key" and one.key not in refusal.value.message
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        one.anthropic.messages.create(model="any", max_tokens=1, messages=ASK)
    assert (one.recorder.calls, other.recorder.calls) == (1, 1)
    assert address(one)[0] == "127.0.0.1"


def test_a_call_whose_client_has_gone_is_cancelled_and_not_recorded(server):
    episode = server.episode(None, HI)
    with socket.create_connection(address(episode)) as connection:
        connection.sendall(raw_request(episode))
        assert episode.recorder.waiting.wait(10)
    assert episode.recorder.cancelled.wait(10)
    assert episode.chat().choices[0].message.content == "Hi"
    assert episode.recorder.calls == 1 and not episode.recorder.error.done()


def test_the_end_of_an_episode_cancels_its_running_calls(server):
    episode = server.episode(None)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(episode.post, CHAT, json={"messages": ASK})
        assert episode.recorder.waiting.wait(10)
        episode.end()
        assert episode.recorder.cancelled.is_set()
        assert (call.result(10).status_code, episode.recorder.calls) == (401, 0)


def test_the_engines_failure_ends_the_episode_and_is_not_retried(server):
    episode = server.episode(error := NonFiniteError("the logits are not finite"))
    with pytest.raises(openai.InternalServerError, match="not finite"):
        episode.openai.with_options(max_retries=2).chat.completions.create(model="m", messages=ASK)
    assert episode.recorder.error.result() is error and len(episode.recorder.requests) == 1


def test_256_clients_are_served_at_once_and_keep_their_connections(server):
    episodes = [server.episode(f"{number}<|im_end|>") for number in range(256)]

    async def ask_twice(episode, everyone):
        reader, writer = await asyncio.open_connection(*address(episode))
        contents = []
        for _ in range(2):
            await everyone.wait()
            writer.write(raw_request(episode))
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            length = int(head.partition("content-length: ")[2].split()[0])
            reply = json.loads(await reader.readexactly(length))
            contents.append(reply["choices"][0]["message"]["content"])
        writer.close()
        return contents

    async def main():
        everyone = asyncio.Barrier(len(episodes))
        return await asyncio.gather(*(ask_twice(episode, everyone) for episode in episodes))

    assert asyncio.run(main()) == [[str(number)] * 2 for number in range(256)]


def test_it_leaves_signals_and_logs_alone_and_closes_with_calls_running(caplog):
    caplog.set_level(logging.DEBUG, "uvicorn")
    before = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    with running_server() as server:
        episode = server.episode(HI, None)
        episode.chat()
        connection = socket.create_connection(address(episode), 10)
        connection.sendall(raw_request(episode))
        assert episode.recorder.waiting.wait(10)
        assert before == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        sockets = [c.transport.get_extra_info("socket") for c in server.endpoint._state.connections]
        assert all(s.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY) for s in sockets)
    with connection:
        assert episode.recorder.cancelled.is_set() and connection.recv(1) == b""
    assert not [record for record in caplog.records if record.name.startswith("uvicorn")]


def calling(arguments):
    call = {"id": "1", "function": {"name": "order", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "1", "content": "ok"}
    return [*ASK, {"role": "assistant", "tool_calls": [call]}, result]


@pytest.mark.parametrize(
    ("path", "body", "reason"),
    [
        (CHAT, b"{", "not valid JSON"),
        (CHAT, b"[]", "must be a JSON object"),
        (CHAT, b'{"messages": "\\ud800"}', "surrogate"),
        (CHAT, {"messages": []}, "at least 1"),
        (CHAT, {"messages": [{"role": "robot", "content": "a"}]}, "messages[0].role"),
        (CHAT, {"messages": calling("{")}, "JSON object"),
        (CHAT, {"messages": calling('{"a": "\\ud800"}')}, "surrogate"),
        (CHAT, {"messages": calling('{"a":' * 900 + "1" + "}" * 900)}, "nested too deeply"),
        (CHAT, {"messages": ASK, "tool_choice": "required"}, "needs tools"),
        (CHAT, {"messages": ASK, "functions": [{"name": "a"}]}, "Use tools"),
        (CHAT, {"messages": [{"role": "user", "content": "a" * 5000}]}, "maximum context length"),
        ("/inference/v1/generate", {"token_ids": [10**6]}, "the model knows only"),
        ("/inference/v1/generate", {"token_ids": [-1]}, "token_ids[0]"),
        ("/inference/v1/generate", {"token_ids": [1], "features": {"a": 1}}, "not supported"),
        ("/v1/embeddings", {}, "is not served"),
    ],
)
def test_a_clients_fault_gets_a_4xx_and_is_noted(server, path, body, reason):
    episode = server.episode(HI)
    reply = episode.post(path, **{"content" if isinstance(body, bytes) else "json": body})
    assert reply.status_code == (404 if "embeddings" in path else 400)
    assert reason in reply.json()["error"]["message"] == episode.recorder.refusal
    assert not episode.recorder.calls and not episode.recorder.error.done()


def test_tools_that_the_model_would_not_see_are_refused(server):
    with pytest.raises(openai.BadRequestError, match="cannot read this chat"):
        server.episode(HI, model="gemma").chat(tools=[tool()])


_FORMAT = {"name": "order", "schema": ORDER, "strict": True}
_USE = {"type": "tool_use", "id": "1", "name": "order", "input": {"size": "small"}}
_RESULT = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "ok"}]}
_VALID = {
    CHAT: {
        "messages": calling("{}"),
        "tools": [tool(strict=True)],
        "tool_choice": {"type": "function", "function": {"name": "order"}},
        "response_format": {"type": "json_schema", "json_schema": _FORMAT},
        "chat_template_kwargs": {"enable_thinking": True},
        "stop": ["a"],
    },
    "/v1/messages": {
        "system": "Be brief.",
        "messages": [
            *ASK,
            {"role": "assistant", "content": [_USE]},
            {"role": "user", "content": [_RESULT]},
        ],
        "tools": [{"name": "order", "input_schema": ORDER}],
        "tool_choice": {"type": "any"},
    },
    "/v1/responses": {
        "input": [
            *ASK,
            {"type": "function_call", "call_id": "1", "name": "order", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "ok"},
        ],
        "tools": [{"type": "function"} | tool()["function"]],
        "tool_choice": "auto",
        "text": {"format": {"type": "json_schema"} | _FORMAT},
    },
    "/inference/v1/generate": {
        "token_ids": [5],
        "sampling_params": {"stop_token_ids": [6], "n": 1},
    },
}
_WRONG = [
    None,
    True,
    -1,
    2**70,
    0.5,
    "",
    "\0",
    '"',
    "<|im_end|>",
    [],
    [[]],
    ["a"],
    {},
    {"type": {}},
]


def places(value, path=()):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield (*path, key)
        yield from places(value[key], (*path, key))


@settings(max_examples=400, deadline=None, derandomize=True)
@given(st.sampled_from([*places(_VALID)]), st.sampled_from(_WRONG))
def test_no_wrong_value_anywhere_in_a_body_fails_the_run(server, place, wrong):
    parent = bodies = copy.deepcopy(_VALID)
    for key in place[:-1]:
        parent = parent[key]
    parent[place[-1]] = wrong
    episode = server.episode(HI, max_new_tokens=60)
    reply = episode.post(place[0], json=bodies[place[0]])
    assert reply.status_code in (200, 400), reply.text
    assert episode.recorder.calls == (reply.status_code == 200)
