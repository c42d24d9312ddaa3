"""Load what a recipe's `environment` names, and open its episodes."""

from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any

import xxhash

from burnish.config.environment import CALCULATOR, Code, EnvironmentConfig, McpConfig
from burnish.data import Prompt
from burnish.rewards.environments.calculator import Calculator
from burnish.rewards.environments.classes import EnvClass
from burnish.rewards.environments.dispatch import Caller, Dispatcher, MainThread, is_async
from burnish.rewards.environments.episode import EnvEpisode
from burnish.rewards.environments.mcp_tools import McpServer
from burnish.rewards.environments.observations import Opening, messages_of
from burnish.rewards.environments.openenv import OpenEnvServer
from burnish.rewards.environments.session import EnvSession
from burnish.rewards.environments.tools import FunctionSchema, Tool
from burnish.utils import user_code
from burnish.utils.errors import InputError, did_you_mean

_CHOOSING_COLUMN = "environment"
_MAX_PROCESSES = 32


class EnvRunner:
    """Opens the episodes of an environment, of which many may run at once."""

    def __init__(
        self,
        settings: EnvironmentConfig,
        files: user_code.LoadedFiles | None = None,
        reads_images: bool = False,
        must_score: bool = False,
    ) -> None:
        """`files` are those of the rewards, and `must_score` says that none of those counts."""
        self.settings, self._reads_images, self._must_score = settings, reads_images, must_score
        self._files = {} if files is None else files
        self._dispatcher = Dispatcher(settings.concurrency, settings.timeout)
        self._codes: list[user_code.UserCode] = []
        self._reported: set[str] = set()
        self._classes = self._load_classes()
        self._tools = [*map(self._load_tool, settings.tools)]
        self._servers = [tool for tool in self._tools if isinstance(tool, McpServer)]
        self._openenv = OpenEnvServer(settings) if settings.is_openenv else None
        named = [self._openenv] if self._openenv else self._classes.values()
        self.label = ", ".join(source.label for source in named) or "it"
        """How messages refer to it."""
        prints = [c.fingerprint for c in self._codes] + [s.fingerprint for s in self._servers]
        self.fingerprint = (
            prints[0] if len(prints) == 1 else xxhash.xxh3_128_hexdigest(" ".join(prints).encode())
        )
        functions = [tool[0] for tool in self._tools if not isinstance(tool, McpServer)]
        on_loop = [*(kind.is_on_loop for kind in self._classes.values()), *map(is_async, functions)]
        self.uses_main_thread = self._dispatcher.can_use_main_thread and not all(on_loop)

    @property
    def max_episodes(self) -> int | None:
        """The most episodes at a time, if each holds a process or a server's session."""
        asked, limits = self.settings.concurrency, []
        if any(server.starts_processes for server in self._servers):
            limits.append(_MAX_PROCESSES if asked == "auto" else asked)
        return min([*limits, self._openenv.max_sessions] if self._openenv else limits, default=None)

    def check(self, problems: Iterable[Prompt]) -> None:
        """Refuse a row that chooses no class, where there are several."""
        for problem in problems if isinstance(self.settings.name, dict) else ():
            if str(name := problem.row.get(_CHOOSING_COLUMN)) not in self._classes:
                raise InputError(
                    f"{problem.place}: its {_CHOOSING_COLUMN!r} column must hold a key of "
                    f"environment.name, not {name!r:.60}. {did_you_mean(str(name), self._classes)}"
                )

    async def open(self, seed: int, problem: Prompt, on_main_thread: MainThread) -> EnvEpisode:
        """Start an episode. A group shares its seed, to start alike."""
        caller, connections = Caller(self._dispatcher, on_main_thread), AsyncExitStack()
        async with AsyncExitStack() as on_failure:
            session = await self._open_session(seed, problem, caller)
            on_failure.push_async_callback(session.close)
            on_failure.push_async_callback(connections.aclose)
            if self._must_score and not session.gives_rewards:
                raise InputError(
                    f"reward: required, since {self.label} has no get_reward method. Add that "
                    "method, or a reward, which may take `environments`."
                )
            tools: list[Tool] = []
            for source in self._tools:
                if isinstance(source, McpServer):
                    connections.push_async_callback(source.release, link := await source.connect())
                    tools += source.tools(link)
                else:
                    tools.append(source[1].tool(source[0], caller))
            episode = EnvEpisode(
                session, tools, connections.aclose, self._reported, self._reads_images
            )
            on_failure.pop_all()
        return episode

    def close(self) -> None:
        for server in self._servers:
            server.close()
        self._dispatcher.close()
        for kind in self._classes.values():
            kind.idle.clear()
        for code in self._codes:
            code.close()

    async def _open_session(self, seed: int, problem: Prompt, caller: Caller) -> EnvSession:
        if self._openenv:
            return await self._openenv.open(seed, problem, caller)
        if isinstance(self.settings.name, dict):
            self.check([problem])
            name = str((row := dict(problem.row)).pop(_CHOOSING_COLUMN))
            return await self._classes[name].open(seed, replace(problem, row=row), caller)
        if self._classes:
            return await self._classes[""].open(seed, problem, caller)
        session = EnvSession()
        session.opening = Opening(messages_of(problem), problem.images)
        return session

    def _load_classes(self) -> Mapping[str, EnvClass]:
        if (name := self.settings.name) is None or self.settings.is_openenv:
            return {}
        names = name if isinstance(name, dict) else {"": name}
        return {
            key: EnvClass(self._load_class(spec), self.settings.args, spec != CALCULATOR)
            for key, spec in names.items()
        }

    def _load_class(self, spec: Code) -> user_code.UserCode:
        if spec == CALCULATOR:
            code = user_code.UserCode(Calculator, "Calculator", "Calculator", "built-in")
        elif isinstance(spec, str) and ".py" not in spec:
            raise InputError(
                f"environment: there is no environment {spec!r}. "
                f"{did_you_mean(spec, [CALCULATOR])} Write your own as file.py:Class."
            )
        else:
            code = user_code.load(spec, "environment", self._files)
        self._codes.append(code)
        return code

    def _load_tool(self, spec: Code | McpConfig) -> McpServer | tuple[Any, FunctionSchema]:
        if isinstance(spec, McpConfig):
            return McpServer(spec, self._dispatcher)
        self._codes.append(code := user_code.load(spec, "environment.tools", self._files))
        if isinstance(code.function, type):
            raise InputError(f"environment.tools: {code.label} is a class. Give it as the name.")
        return code.function, FunctionSchema(code.function, code.label)
