"""OpenEnv servers: a stand-in, and under `make test-openenv` the real one, with the same game."""

import asyncio
import json
import os
import socket
import subprocess
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from websockets.sync.server import serve

from burnish.utils.calls import CallError
from burnish.utils.errors import InputError
from tests.helpers.paths import ROOT
from tests.helpers.tool_episodes import (
    caller_recipe,
    calling,
    episode_in,
    play,
    results_in,
    runner_of,
    saying,
    trained,
    written_call,
)

pytestmark = pytest.mark.slow

SESSIONS = 2
ACTION = {"properties": {"metadata": {}, "amount": {"type": "integer"}}, "required": ["amount"]}
SCHEMAS = {
    "action": ACTION | {"description": "Add to the total.", "title": "Add", "type": "object"},
    "observation": {"properties": {"metadata": {}, "text": {"type": "string"}}},
}


def answer(state, kind, data):
    if kind == "state":
        return "state", {}
    if kind == "reset":
        state |= {"total": 0, "goal": data.get("goal", 4)}
        return "observation", {"observation": {"text": f"Reach {state['goal']}.", "metadata": {}}}
    if data.get("amount") == "slowly":
        time.sleep(1)
    if not str(data.get("amount")).lstrip("-").isdecimal():
        errors = [{"loc": ["amount"], "msg": "Input should be a valid integer"}]
        return "error", {"code": "VALIDATION_ERROR", "message": "Invalid", "errors": errors}
    if int(data["amount"]) < 0:
        return "error", {"code": "EXECUTION_ERROR", "message": "only upwards"}
    state["total"] += int(data["amount"])
    result = {"reward": 1, "done": state["total"] >= state["goal"]}
    return "observation", result | {"observation": {"text": str(state["total"]), "metadata": {}}}


@contextmanager
def stand_in():
    free = threading.Semaphore(SESSIONS)

    def handle(connection):
        def send(kind, data):
            connection.send(json.dumps({"type": kind, "data": data}))

        if not free.acquire(blocking=False):
            send("error", {"code": "CAPACITY_REACHED", "max_sessions": SESSIONS})
            return
        try:
            state = {}
            for message in map(json.loads, connection):
                if message["type"] == "close":
                    break
                send(*answer(state, message["type"], message.get("data")))
        finally:
            free.release()

    def route(connection, request):
        if request.path == "/ws":
            return None
        return connection.respond(200 if request.path == "/schema" else 404, json.dumps(SCHEMAS))

    with serve(handle, "127.0.0.1", 0, process_request=route) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.socket.getsockname()[1]}"


@contextmanager
def real(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        script, descriptor = ROOT / "tests/helpers/openenv_server.py", listener.fileno()
        command = [os.environ["BURNISH_TEST_OPENENV"], "-I", script, str(descriptor), *arguments]
        quiet = {"GRADIO_ANALYTICS_ENABLED": "False", "FASTMCP_CHECK_FOR_UPDATES": "off"}
        with subprocess.Popen(command, pass_fds=[descriptor], env=os.environ | quiet) as server:
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                server.kill()


@pytest.fixture(
    scope="module", params=["stand-in", pytest.param("real", marks=pytest.mark.openenv)]
)
def url(request):
    with real(str(SESSIONS)) if request.param == "real" else stand_in() as address:
        yield address


def add(amount):
    return calling(("step", {"amount": amount}))


def test_actions_are_a_tool_and_the_servers_errors_go_back_to_the_model(url):
    replies = [add(2), add("many"), add(-1), calling(*[("step", {"amount": 3})] * 2)]
    played = play(replies, row={"goal": 5}, name=url)
    assert played.episode.messages == [{"role": "user", "content": "Go.\n\nReach 5."}]
    ((_, schema),) = [tool.values() for tool in played.episode.tools]
    assert (schema["name"], schema["description"]) == ("step", "Add to the total.")
    assert [*schema["parameters"]["properties"]] == ["amount"]
    assert played.texts[::2] == ["2", "{'error': 'only upwards'}"]
    assert played.texts[1].startswith("{'error': 'amount: Input should be a valid integer")
    assert played.steps[-1].done and played.episode.instance.observation["text"] == "5"
    assert (played.rewards, played.episode.tool_errors) == ({"environment": 2}, 2)


def test_a_reply_may_be_an_actions_field(url):
    fields = {"action_field": "amount", "observation_field": "text", "args": {"goal": 3}}
    played = play([saying("no"), saying(" 1\n"), saying("2")], "", name=url, **fields)
    assert (played.episode.messages[0]["content"], played.episode.tools) == ("Reach 3.", None)
    assert "error" in played.texts[0] and played.texts[1:] == ["1"] and played.steps[-1].done
    with pytest.raises(InputError, match=r"action_field: .* Did you mean 'amount'"):
        play([], name=url, action_field="amout")


def test_episodes_wait_for_a_server_that_is_full(url):
    async def play_all(runner):
        return await asyncio.gather(*(episode_in(runner, [add(n)]) for n in (1, 2, 3) * 2))

    with runner_of(name=url) as runner:
        assert runner.max_episodes == SESSIONS
        assert [played.texts for played in asyncio.run(play_all(runner))] == [
            ["1"],
            ["2"],
            ["3"],
        ] * 2


def test_a_model_trains_on_rows_without_prompts(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    replies, rows = [written_call("step", amount=2), "Done."], [{"goal": 6}, {"goal": 7}]
    _, samples = trained(caller_recipe(replies, url, rows))
    for sample in samples:
        calls = sum(len(message.get("tool_calls", ())) for message in sample["messages"])
        assert (
            sample["reward"] == calls
            and results_in(sample) == ["2", "4", "6"][: len(results_in(sample))]
        )
    assert Path("run/model").is_dir()


@pytest.mark.openenv
def test_an_environment_that_speaks_mcp_offers_its_own_tools():
    with real("1", "mcp") as url:
        played = play([calling(("double", {"number": 4}), ("double", {"number": "x"}))], name=url)
    assert played.episode.messages == [{"role": "user", "content": "Go."}]
    assert played.texts[0] == "8" and played.texts[1].startswith("{'error': ")


def test_a_step_that_runs_out_of_time_costs_the_episode():
    with stand_in() as url, pytest.raises(CallError, match=r"gave no result in 0\.5 seconds"):
        play([add("slowly")], name=url, timeout=0.5)


def test_an_address_without_an_openenv_server_is_explained():
    with stand_in() as url, pytest.raises(InputError, match=r"OpenEnv server .* status 404"):
        play([], name=f"{url}/elsewhere")
