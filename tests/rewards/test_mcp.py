"""Tools from real MCP servers, as commands and behind URLs."""

import asyncio
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import uvicorn
from mcp.server.mcpserver import MCPServer
from starlette.responses import Response

from burnish.utils.calls import CallError
from burnish.utils.process_tree import is_alive
from tests.helpers import vision
from tests.helpers.tool_episodes import (
    caller_recipe,
    calling,
    episode_in,
    play,
    results_in,
    runner_of,
    trained,
    written_call,
)

pytestmark = pytest.mark.slow

SERVER = '''
import os, signal, time
from pathlib import Path
from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server, total = MCPServer("counter"), 0
with open("pids", "a") as file:
    print(os.getpid(), file=file)

@server.tool()
def add(amount: int) -> int:
    """Add to the total."""
    global total
    if amount < 0:
        raise ToolError("only upwards")
    total += amount
    return total

@server.tool()
def look():
    return [os.environ.get("GREETING", "") + os.environ.get("PRIVATE", ""), Image("picture.png")]

@server.tool()
def crash():
    os.write(2, b"out of cheese\\n")
    os._exit(1)

@server.tool()
async def hang():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    Path("hanging").touch()
    time.sleep(600)

server.run()
'''
COMMAND = {"mcp": [sys.executable, "server.py"]}
ADD = calling(("add", {"amount": 2}))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("server.py").write_text(SERVER)


def started():
    return [*map(int, Path("pids").read_text().split())]


def left_running():
    return [pid for pid in started() if psutil.pid_exists(pid) and is_alive(psutil.Process(pid))]


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(("shared", "totals"), [(False, ["2", "2"]), (True, ["2", "4"])])
def test_each_episode_has_its_own_server_unless_it_is_shared(shared, totals):
    async def play_two(runner):
        return await asyncio.gather(*(episode_in(runner, [ADD]) for _ in range(2)))

    with runner_of(tools=[COMMAND | {"shared": shared}]) as runner:
        assert sorted(played.texts[0] for played in asyncio.run(play_two(runner))) == totals
        assert len(left_running()) == shared
    assert (len(started()), left_running()) == (2 - shared, [])


def test_errors_and_images_reach_the_model_and_variables_stay_private(monkeypatch):
    monkeypatch.setenv("PRIVATE", "secret")
    vision.noise(0).save("picture.png")
    reply = calling(("add", {"amount": -1}), ("add", {"amount": "many"}), ("look", {}))
    played = play([reply], tools=[COMMAND | {"env": {"GREETING": "Hello"}}])
    refused, invalid, seen = played.texts
    assert refused.startswith("{'error': ") and "only upwards" in refused and "amount" in invalid
    assert (seen, played.episode.tool_errors) == ("Hello<image>", 2)
    assert played.steps[0].images[0].open().tobytes() == vision.noise(0).tobytes()
    schema = played.episode.tools[0]["function"]
    assert (schema["description"], schema["parameters"]["required"]) == (
        "Add to the total.",
        ["amount"],
    )


def test_a_server_that_dies_costs_its_episode_and_a_shared_one_starts_again():
    with runner_of(tools=[COMMAND | {"shared": True}]) as runner:
        with pytest.raises(CallError, match=r"lost the MCP server .* out of cheese"):
            asyncio.run(episode_in(runner, [ADD, calling(("crash", {}))]))
        assert asyncio.run(episode_in(runner, [ADD])).texts == ["2"]


def test_a_server_that_cannot_start_is_quoted():
    Path("server.py").write_text("import no_such_module")
    with pytest.raises(CallError, match=r"could not use the MCP server .*No module named"):
        play([], tools=[COMMAND])


def test_a_server_that_hangs_and_ignores_signals_is_killed_with_its_episode():
    async def hang_then_leave(runner):
        playing = asyncio.create_task(episode_in(runner, [calling(("hang", {}))]))
        await asyncio.to_thread(wait_for, Path("hanging").exists)
        playing.cancel()
        await asyncio.wait([playing])

    with runner_of(tools=[COMMAND]) as runner:
        asyncio.run(hang_then_leave(runner))
        assert not left_running()


def test_servers_end_when_the_run_is_killed():
    script = "from tests.helpers.tool_episodes import *\n"
    script += f"play([calling(('hang', {{}}))], tools=[{COMMAND}])"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with subprocess.Popen([sys.executable, "-c", script], env=environment) as owner:
        try:
            wait_for(Path("hanging").exists)
            assert left_running()
        finally:
            owner.kill()
    wait_for(lambda: not left_running())


def test_a_server_behind_a_url_gets_the_headers():
    server = MCPServer("doubler")
    server.tool(name="add")(lambda amount: 2 * int(amount))
    inner = server.streamable_http_app()

    async def app(scope, receive, send):
        is_allowed = scope["type"] != "http" or (b"x-key", b"sesame") in scope["headers"]
        await (inner if is_allowed else Response(status_code=401))(scope, receive, send)

    web = uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        (thread := threading.Thread(target=web.run, args=[[listener]], daemon=True)).start()
        try:
            wait_for(lambda: web.started)
            reply = calling(("add", {"amount": "2"}))
            assert play([reply], tools=[{"mcp": url, "headers": {"X-Key": "sesame"}}]).texts == [
                "4"
            ]
            with pytest.raises(CallError, match=f"could not use the MCP server {url}"):
                play([], tools=[{"mcp": url}])
        finally:
            web.should_exit = True
            thread.join()


def test_a_model_trains_with_a_server_for_each_episode():
    def total(completions, **_):
        return [sum(m["role"] == "tool" for m in completion) for completion in completions]

    replies = [written_call("add", amount=2), "Done."]
    environment = {"tools": [COMMAND], "concurrency": 3, "max_turns": 4}
    _, samples = trained(caller_recipe(replies, environment, reward=[total]))
    for sample in samples:
        assert results_in(sample) == [str(2 * n + 2) for n in range(int(sample["reward"]))]
    assert len(started()) > len(samples) and not left_running()
