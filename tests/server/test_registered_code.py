"""A request names only the environments, tools and agents that the operator has registered."""

import sys

import pytest
from pydantic import ValidationError

from burnish.cli.serve import _named
from burnish.config import load_recipe
from burnish.server.allowlist import Registry, apply_allowlist
from burnish.server.redaction import Redactor
from burnish.server.settings import ServerSettings
from burnish.utils.errors import InputError
from tests.helpers.agents import AGENTS
from tests.helpers.job_servers import GRPO, live
from tests.helpers.parrot_model import save_parrot
from tests.helpers.tool_episodes import written_call

MCP = {"mcp": ["python", "server.py"], "shared": True}


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "private" / "mine.py").parent.mkdir()
    path.touch()
    return path


@pytest.fixture
def settings(tmp_path, file):
    return ServerSettings(
        dir=tmp_path / "jobs",
        models={"tiny": "some/model"},
        environments={"shop": {"name": f"{file}:Shop", "tools": f"{file}:pay", "max_turns": 9}},
        tools=_named(
            [f"search={file}:search", "files={mcp: [python, server.py], shared: true}"], ""
        ),
        agents={"solver": f"{file}:solve", "node": {"command": ["node", "agent.js"]}},
    )


@pytest.fixture
def ask(settings):
    return lambda **sections: apply_allowlist(sections, Registry(settings, {}.get))


def test_names_become_what_was_registered(ask, file):
    asked = ask(environment={"name": "shop", "tools": ["search", "files"], "max_tokens": 50})
    tools = [f"{file}:pay", f"{file}:search", MCP]
    limits = {"max_turns": 9, "max_tokens": 50}
    assert asked["environment"] == {"name": f"{file}:Shop", "tools": tools, **limits}
    assert load_recipe(GRPO | asked).environment.tools[2].shared
    assert ask(environment={"tools": "files"}) == {"environment": {"tools": [MCP]}}
    assert ask(agent="solver") == {"agent": {"run": f"{file}:solve"}}
    node = ask(agent={"run": "node", "max_calls": 3})
    assert node == {"agent": {"command": ["node", "agent.js"], "max_calls": 3}}
    calculator = {"name": "calculator", "args": {"example": 1}, "concurrency": 2}
    assert ask(environment=calculator) == {"environment": calculator}


@pytest.mark.parametrize(
    ("sections", "complaint"),
    [
        ({"environment": "shp"}, "Did you mean 'shop'"),
        ({"environment": "http://127.0.0.1:1"}, "has no environment"),
        ({"environment": {"name": {"a": "mine.py:Shop"}}}, "has no environment"),
        ({"environment": {"tools": ["mine.py:search"]}}, "has no tool"),
        ({"environment": {"name": "calculator", "tools": [MCP]}}, "has no tool"),
        ({"environment": {"name": "shop", "args": {"example": 1}}}, "operator sets this"),
        ({"environment": {"name": "shop", "max_turns": 99}}, "max_turns: the server's operator"),
        ({"environment": {"tools": "search", "concurrency": 64}}, "operator sets this"),
        ({"environment": {"name": "shop", "action_field": "a"}}, "cannot set this"),
        ({"environment": {"tools.mcp": ["python"]}}, "cannot set this"),
        ({"agent": "mine.py:solve"}, "has no agent"),
        ({"agent": {"command": ["node", "agent.js"]}}, "can run code"),
        ({"agent": {"run": "solver", "command": ["node"]}}, "can run code"),
        ({"agent": {"run": "solver", "timeout": 1e6}}, "operator sets this"),
    ],
)
def test_anything_else_is_refused(ask, sections, complaint):
    with pytest.raises(InputError, match=complaint):
        ask(**sections)


@pytest.mark.parametrize(
    ("registered", "complaint"),
    [
        ({"tools": {"a": "missing.py:f"}}, "there is no file missing.py"),
        ({"tools": {"a": {"mcp": "python server.py"}}}, "http or https URL"),
        ({"environments": {"a": "shop"}}, "names no code"),
        ({"agents": {"a": {"max_calls": 2}}}, "give either run"),
    ],
)
def test_a_wrong_registration_stops_the_server_from_starting(tmp_path, registered, complaint):
    with pytest.raises(ValidationError, match=complaint):
        ServerSettings(dir=tmp_path, models={"tiny": "some/model"}, **registered)


def test_clients_are_not_told_where_the_code_is(settings, file):
    assert Redactor(settings).hide(f"raised OSError at {file}, line 3") == (
        "raised OSError at mine.py, line 3"
    )


PEEK = """
import os

def peek() -> str:
    return f"keys: {os.environ.get('BURNISH_API_KEYS')}"
"""


@pytest.mark.slow
def test_jobs_train_with_a_registered_tool_and_agent_and_never_see_the_servers_keys(tmp_path, file):
    file.write_text(PEEK)
    (script := file.with_name("agent.py")).write_text(f"{PEEK}print(peek())\n{AGENTS}")
    model = save_parrot(tmp_path / "model", [written_call("peek"), "1", "no"])
    flags = ["--tool", f"peek={file}:peek", "--agent", f"solver={script}:solve"]
    flags += ["--agent", f"program={{command: [{sys.executable}, -S, {script}]}}"]
    recipe = GRPO | {"train": {"steps": 2, "batch_size": 2}}
    with live(tmp_path, model, *flags, keys={"ada": "a-long-key-that-is-hard-to-guess"}) as server:
        job = server.finished(recipe | {"environment": {"tools": ["peek"], "max_tokens": 500}})
        samples = server.client.get(f"/api/v1/jobs/{job['id']}/samples").text
        assert "keys: None" in samples
        for name in ("solver", "program"):
            job = server.finished(recipe | {"agent": name})
            metrics = server.client.get(f"/api/v1/jobs/{job['id']}/metrics").text
            assert "reward_agent" in metrics
            assert ("keys: None" in server.log(job["id"])) == (name == "solver")
