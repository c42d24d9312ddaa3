"""Keep the server's paths and secrets out of what clients read."""

import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from burnish.config.env_vars import expand_env_vars
from burnish.server.settings import SNAPSHOTS, ServerSettings
from burnish.utils.cache import cache_root
from burnish.utils.errors import InputError
from burnish.utils.secrets import redact

_PATH_KEY = re.compile(r".*(name_or_path|_file)|base")


class Redactor:
    def __init__(self, settings: ServerSettings) -> None:
        self._snapshots = settings.dir / SNAPSHOTS
        jobs = re.escape(str(settings.dir / "jobs"))
        self._result = re.compile(rf"{jobs}/([\w-]+)/(?:run/model|merged)\b")
        folders = [settings.dir, Path.home(), Path.cwd(), sys.prefix, sys.base_prefix]
        folders += [Path(__file__).parents[2], cache_root(), os.environ.get("HF_HOME")]
        for reward in settings.rewards.values():
            source = str(_location(reward, "source")).removeprefix("model:")
            folders += map(os.path.dirname, _local_paths(source.partition(":")[0]))
        for word in _words([settings.environments, settings.tools, settings.agents]):
            files = filter(os.path.isfile, _local_paths(word.partition(":")[0]))
            folders += map(os.path.dirname, files)
        self._names = {f"{folder}/": "" for folder in folders if str(folder or "").strip("/")}
        for name, given in [*settings.datasets.items(), *settings.models.items()]:
            if paths := [*_local_paths(location := _location(given, "path"))]:
                # A relative path of one word could not be told from other text.
                self._names |= dict.fromkeys([*paths, location] if "/" in location else paths, name)
        choices = (
            re.escape(path) + ("" if path.endswith("/") else r"(?![\w-]|\.\w)")
            for path in sorted(self._names, key=len, reverse=True)
        )
        self._known = re.compile(rf"(?<![\w.-])(?:{'|'.join(choices)})")

    def hide(self, text: str, snapshots: Mapping[str, str] | None = None) -> str:
        """Name models and datasets as requests do, shorten other paths, and mask secrets."""
        for repository, name in (snapshots or {}).items():
            text = text.replace(str(self._snapshots / name), repository)
        text = self._result.sub(r"\1", text)
        return str(redact(self._known.sub(lambda found: self._names[found[0]], text)))

    def rewritten_in(self, model: Path, snapshots: Mapping[str, str]) -> dict[str, bytes]:
        """Return what is sent in place of those of a model's files that hold a path.

        The stored files keep theirs, since chat and later jobs find an adapter's base by it.
        """
        rewritten, links = {}, {}
        for file in model.glob("base_model.json"):
            trained_on = json.loads(file.read_bytes())
            if links := trained_on.pop("links", {}):  # They lead to the base only on this machine.
                rewritten[file.name] = json.dumps(trained_on, indent=2).encode()
        for file in (*model.glob("*config.json"), *model.glob("export.json")):
            config = json.loads(file.read_bytes())
            unlinked = config | links.get(config.get("base_model_name_or_path"), {})
            if (portable := {k: self._portable(k, v) for k, v in unlinked.items()}) != config:
                rewritten[file.name] = json.dumps(portable, indent=2).encode()
        for file in model.glob("README.md"):
            rewritten[file.name] = self.hide(file.read_text(encoding="utf-8"), snapshots).encode()
        return rewritten

    def _portable(self, key: str, value: Any) -> Any:
        if not (_PATH_KEY.fullmatch(key) and isinstance(value, str) and os.path.isabs(value)):
            return value
        path = Path(value)
        if path.parent.name == "bases":  # A run keeps its model there for adapters.
            path = path.parents[1] / "model"
        result = self._result.fullmatch(str(path))
        name = result[1] if result else self._names.get(value, self._names.get(str(path)))
        return f"./{name or path.name}"  # A bare name could load another model, from the Hub.


def _location(registered: Any, key: str) -> Any:
    with suppress(InputError):  # A variable that is not set fails the job that needs it.
        return expand_env_vars(registered[key] if isinstance(registered, Mapping) else registered)
    return None


def _words(registered: Any) -> Iterator[str]:
    if isinstance(registered, list | dict):
        for item in registered.values() if isinstance(registered, dict) else registered:
            yield from _words(item)
    elif isinstance(registered, str):
        yield str(_location(registered, ""))


def _local_paths(location: Any) -> Iterator[str]:
    """Yield the absolute and the real path of a local location. A Hub id or a URL has none."""
    if isinstance(location, str) and os.path.exists(path := os.path.expanduser(location)):
        yield from (os.path.abspath(path), os.path.realpath(path))
