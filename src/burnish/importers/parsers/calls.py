"""The calls that a Python script makes to a library, with their arguments."""

import ast
import re
from pathlib import Path
from typing import Any

from burnish.importers.parsers.interpreter import (
    Class,
    Function,
    ImportedName,
    Instance,
    Interpreter,
    Scope,
)
from burnish.importers.parsers.operations import NotStatic
from burnish.importers.parsers.python_module import PythonModule
from burnish.importers.unresolved import Unresolved


class Call(Instance):
    """What a watched call returns. Its fields are the arguments, positional ones by number."""

    @property
    def name(self) -> str:
        return self.cls.name


def callee(node: ast.Call) -> str:
    """Return the last two parts of the name that is called, such as `AutoModel.from_pretrained`."""
    owner = getattr(node.func, "value", None)
    parts = (getattr(part, "attr", getattr(part, "id", "")) for part in (owner, node.func))
    return ".".join(filter(None, parts))


def calls_in(tree: ast.AST, pattern: str) -> list[ast.Call]:
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    return [node for node in nodes if re.search(rf"\b({pattern})$", callee(node))]


class Script(PythonModule):
    """A script that is read as the main program, and whose calls of `watched` names are kept."""

    def __init__(self, tree: ast.Module, path: Path, watched: str) -> None:
        self._recorder = _Recorder(self._sibling)
        self._recorder.watched = {*calls_in(tree, watched)}
        super().__init__(tree, path)
        self.skipped = self._recorder.skipped
        """The watched calls in branches and loops that only running would decide."""

    def calls(self, pattern: str) -> list[Call]:
        made = self._recorder.made.values()
        return [call for call in made if re.search(rf"\b({pattern})$", call.name)]

    def enter(self, pattern: str) -> None:
        """Call the functions that make such a call, for a script that leaves that to a library."""
        for function in [f for f in self._names.values() if isinstance(f, Function)]:
            if not self.calls(pattern) and calls_in(function.node, pattern):
                signature = function.node.args
                required = signature.args[: len(signature.args) - len(signature.defaults)]
                unknown = [Unresolved(function.node.lineno)] * len(required)
                with self._reading():
                    self._recorder.call(function, unknown, {})

    def plain(self, value: Any) -> Any:
        with self._reading():
            return self._plain(value)

    def _new_interpreter(self) -> Interpreter:
        return self._recorder


class _Recorder(Interpreter):
    def __init__(self, import_sibling: Any) -> None:
        super().__init__(import_sibling)
        self.watched: set[ast.Call] = set()
        self.made: dict[ast.Call, Call] = {}
        self.skipped: list[ast.Call] = []
        self._names = iter(["__main__"])  # Its siblings are imported under another name.

    def run_module(self, tree: ast.Module, scope: Scope, name: str = "config") -> None:
        super().run_module(tree, scope, next(self._names, name))

    def _execute(self, statement: ast.stmt, scope: Scope) -> None:
        match statement:
            case ast.With(_, body):
                self._run(body, scope)
            case ast.Try(body, _, otherwise, final):
                self._run([*body, *otherwise, *final], scope)
            case ast.If(_, [*_, ast.Raise() | ast.Return(None)], []):
                pass  # A script that trains has passed its own checks.
            case _:
                super()._execute(statement, scope)

    def _invalidate(self, statement: ast.stmt, scope: Scope) -> None:
        inside = (node for node in ast.walk(statement) if isinstance(node, ast.Call))
        self.skipped += [node for node in inside if node in self.watched and node not in self.made]
        super()._invalidate(statement, scope)

    def _expression(self, node: ast.expr, scope: Scope) -> Any:
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            owner = self._eval(node.value, scope)
            if isinstance(owner, Call):  # A split of a dataset.
                return Call(owner.cls, owner.fields | {"split": node.slice.value})
        return super()._expression(node, scope)

    def _assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        if isinstance(target, ast.Tuple) and isinstance(value, Call):  # A model and its tokenizer.
            value = [value, *[Unresolved(target.lineno)] * (len(target.elts) - 1)]
        super()._assign(target, value, scope)

    def _call_expression(self, node: ast.Call, scope: Scope) -> Any:
        if node not in self.watched:
            return super()._call_expression(node, scope)
        self._eval(node.func, scope)  # It may be a method of another watched call's result.
        fields = {str(at): self._eval(argument, scope) for at, argument in enumerate(node.args)}
        for keyword in node.keywords:
            try:
                fields |= self._mapping([keyword.arg], [keyword.value], scope)
            except NotStatic:
                fields["**"] = Unresolved(keyword.lineno)
        self.made[node] = Call(Class(callee(node)), fields)
        return self.made[node]


def dotted_name(value: Any, tree: ast.Module) -> Any:
    """Return a function as `module.name`, or as `:name` if the script itself defines it."""
    if isinstance(value, ImportedName):
        return value.name
    if not isinstance(value, Function):
        return value
    name = getattr(value.node, "name", "lambda")
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    modules = (i.module for i in imports if any(alias.name == name for alias in i.names))
    return next((f"{module}.{name}" for module in modules), f":{name}")
