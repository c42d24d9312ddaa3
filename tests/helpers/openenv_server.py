"""Serve a small game with OpenEnv's own server: python openenv_server.py DESCRIPTOR SESSIONS [mcp]

It runs in an environment that has OpenEnv, and listens on a socket that it inherits.
"""

import socket
import sys

import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server.http_server import create_fastapi_app
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from openenv.core.env_server.types import Action, Observation, State


class Add(Action):
    """Add to the total."""

    amount: int


class Total(Observation):
    text: str


class Counter(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, episode_id=None, goal=4):
        self.total, self.goal = 0, goal
        return Total(text=f"Reach {goal}.")

    def step(self, action):
        if action.amount < 0:
            raise ValueError("only upwards")
        self.total += action.amount
        return Total(text=str(self.total), reward=1, done=self.total >= self.goal)


class Doubler(MCPEnvironment):
    state = State()

    def __init__(self):
        super().__init__(tools := FastMCP("doubler"))

        @tools.tool
        def double(number: int) -> int:
            return 2 * number

    def reset(self, seed=None, episode_id=None):
        return Observation(metadata={"status": "ready"})

    def _step_impl(self, action, timeout_s=None, **_):
        raise NotImplementedError


if __name__ == "__main__":
    descriptor, sessions, *kind = sys.argv[1:]
    parts = (Doubler, CallToolAction, CallToolObservation) if kind else (Counter, Add, Total)
    app = create_fastapi_app(*parts, max_concurrent_envs=int(sessions))
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical"))
    server.run([socket.socket(fileno=int(descriptor))])
