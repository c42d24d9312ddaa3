"""A Python config module, read from its syntax tree."""

import ast
import warnings
from collections import ChainMap
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from burnish.importers.parsers.interpreter import (
    Class,
    Function,
    Instance,
    Interpreter,
    ModuleError,
    Scope,
)
from burnish.importers.unresolved import EnvValue, Unresolved
from burnish.utils.errors import InputError

_MAX_VALUES = 100_000


def parse(source: str | bytes) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They quote the line, which may hold a secret.
        return ast.parse(source)


class PythonModule:
    """The values that a module defines, as far as they can be known without running it."""

    def __init__(self, tree: ast.Module, path: Path) -> None:
        self.path = path
        self._siblings: dict[Path, Scope | None] = {path: None}
        self._interpreter = self._new_interpreter()
        self.variables, self.doubts = self._interpreter.variables, self._interpreter.doubts
        self._names: Scope = ChainMap()
        self._values = 0
        self._body = body = tree.body
        if len(body) == 1 and isinstance(body[0], ast.Expr):  # Python prints a config this way.
            body[0] = ast.copy_location(ast.Assign([ast.Name("config")], body[0].value), body[0])
        with self._reading():
            self._interpreter.run_module(tree, self._names)
            self._call_get_config()

    def fields(
        self, marks: Collection[str], without: Collection[str] = ()
    ) -> dict[str, Any] | None:
        """Return the fields of the instance, or else the class, that has two of the marks.

        Of several, the one called `config` counts, then that of `get_config`, or else the last.
        """
        named = sorted(self._names.items(), key=lambda item: item[0] == "config")
        for kind in (Instance, dict, Class):
            for found in (value for _, value in reversed(named) if isinstance(value, kind)):
                names = found.keys() if isinstance(found, dict) else found.fields.keys()
                if len(names & {*marks}) > 1 and names.isdisjoint(without):
                    self._doubt_others(found)
                    with self._reading():
                        if isinstance(found, Class):
                            found = self._interpreter.call(found, [], {})
                        return self._plain(found)
        return None

    def value(self, name: str) -> Any:
        with self._reading():
            return self._plain(self._names.get(name))

    def result_of(self, name: str, *args: Any) -> Any:
        """Call a function of the module, or return None if it has no such function."""
        if not isinstance(function := self._names.get(name), Function):
            return None
        with self._reading():
            return self._plain(self._interpreter.call(function, [*args], {}))

    def _new_interpreter(self) -> Interpreter:
        return Interpreter(self._sibling)

    def _call_get_config(self) -> None:
        function = self._names.get("get_config")
        if "config" not in self._names and isinstance(function, Function):
            with suppress(ModuleError):  # It may insist on a path.
                if isinstance(made := self._interpreter.call(function, [], {}), Instance):
                    self._names["config"] = made

    def _doubt_others(self, found: Any) -> None:
        """Record the lines that may build the config that is really used, but cannot be read."""
        if isinstance(config := self._names.get("config"), Unresolved) and config.line:
            self.doubts.add(config.line)
        elif isinstance(found, Class):
            run = (s for s in self._body if not isinstance(s, ast.FunctionDef | ast.ClassDef))
            calls = (node for s in run for node in ast.walk(s) if isinstance(node, ast.Call))
            made = (c.func for c in calls if ast.unparse(c.func).split(".")[0] == found.name)
            self.doubts.update(callee.lineno for callee in made)

    def _plain(self, value: Any) -> Any:
        self._values += 1
        if self._values > _MAX_VALUES:
            raise RecursionError
        if isinstance(value, Instance):
            if base := value.cls.missing_base:
                advice = "Put the module that defines that in the same folder"
                raise ModuleError(f"its config inherits from {base}. {advice}")
            value = _attributes(value.cls) | value.fields
        if isinstance(value, dict):
            return {key: self._plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._plain(item) for item in value]
        if isinstance(value, EnvValue):
            return EnvValue(value.reference, self._plain(value.value))
        return value if isinstance(value, str | int | float | Unresolved | None) else Unresolved()

    def _sibling(self, module: str) -> Scope | None:
        path = self.path.with_name(f"{module.rpartition('.')[2]}.py")
        if path not in self._siblings:
            self._siblings[path] = None
            try:
                tree = parse(path.read_bytes())
            except (OSError, SyntaxError, ValueError):
                return None
            names: Scope = ChainMap()
            self._siblings[path] = names
            self._interpreter.run_module(tree, names)
        return self._siblings[path]

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except ModuleError as error:
            raise InputError(f"{self.path}: {error}.") from None
        except RecursionError:
            raise InputError(f"{self.path}: too involved to read without running it.") from None


def _attributes(cls: Class) -> dict[str, Any]:
    """Return the attributes without annotations, which trainers read just as they do fields."""
    return {
        name: member
        for name, member in cls.members.items()
        if name.islower() and name[0] != "_" and not isinstance(member, Function | Class)
    }
