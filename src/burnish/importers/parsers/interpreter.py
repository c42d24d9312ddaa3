"""Evaluate a Python module's assignments, classes and branches from its syntax tree.

Nothing is imported or executed. A value that only running the module would give is `Unresolved`.
"""

import ast
import operator
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

from burnish.importers.parsers import operations
from burnish.importers.parsers.operations import OPERATORS, NotStatic, apply, attempt, known, scalar
from burnish.importers.unresolved import EnvValue, Unresolved, is_secret

Scope = ChainMap[str, Any]

_MAX_STEPS = 200_000
# No name can shadow these keys of a scope: a method's base class, and the result of `super()`.
_BASE, _SUPER = "<base>", "<super>"
_DTYPES = ("torch.float32", "torch.bfloat16", "torch.float16")
_PLAIN_BASES = ("object", "BaseModel", "ABC")
_READ_ONLY = ("print", "repr", "str", "vars", "isinstance", "hasattr", "getattr", "asdict")
_MUTATING = ("update", "setdefault", "pop", "append", "extend", "insert", "remove", "clear", "sort")


class ModuleError(Exception):
    """The module raises an error, or builds on a class that is not available."""


class _Return(Exception):
    pass


@dataclass(frozen=True)
class ImportedName:
    """A built-in or imported object, of which only the dotted name is known."""

    name: str


@dataclass(frozen=True)
class _DefaultFactory:
    make: Any
    line: int


@dataclass(frozen=True, eq=False)
class Function:
    node: ast.FunctionDef | ast.Lambda
    scope: Scope
    bound: tuple[Any, ...] = ()


@dataclass(eq=False)
class Class:
    name: str
    fields: dict[str, Any] = field(default_factory=dict)
    """The fields with their defaults, inherited ones first."""
    members: dict[str, Any] = field(default_factory=dict)
    """The methods and constants."""
    missing_base: str | None = None


@dataclass(eq=False)
class Instance:
    cls: Class
    fields: dict[str, Any]


class Interpreter:
    def __init__(self, import_sibling: Callable[[str], Scope | None]) -> None:
        self.variables: set[str] = set()
        """The environment variables that were looked up."""
        self.doubts: set[int] = set()
        """The lines that pass an instance to unknown code, which may change it."""
        self._import_sibling, self._steps = import_sibling, 0

    def run_module(self, tree: ast.Module, scope: Scope, name: str = "config") -> None:
        scope["__name__"] = name
        try:
            self._run(tree.body, scope)
        except _Return:
            raise ModuleError("not valid Python: a return stands outside any function") from None

    def call(self, callee: Function | Class, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Call a function or a class that the module defines."""
        if isinstance(callee, Class):
            return self._instantiate(callee, args, kwargs)
        args = [*callee.bound, *args]
        scope = callee.scope.new_child(self._bind(callee, args, kwargs))
        if args and isinstance(args[0], Instance) and _BASE in scope:
            scope[_SUPER] = Instance(scope[_BASE], args[0].fields)
        if isinstance(callee.node, ast.Lambda):
            return self._eval(callee.node.body, scope)
        try:
            self._run(callee.node.body, scope)
        except _Return as result:
            return result.args[0]
        return None

    def _run(self, body: list[ast.stmt], scope: Scope) -> None:
        for statement in body:
            try:
                self._execute(statement, scope)
            except NotStatic:
                self._invalidate(statement, scope)

    def _execute(self, statement: ast.stmt, scope: Scope) -> None:
        match statement:
            case ast.Assign(targets, value):
                result = self._eval(value, scope)
                for target in targets:
                    self._assign(target, result, scope)
            case ast.AnnAssign(target, _, value):
                result = self._eval(value, scope) if value else Unresolved(statement.lineno)
                self._assign(target, result, scope)
            case ast.AugAssign(target, op, value):
                expanded = ast.copy_location(ast.BinOp(target, op, value), statement)
                self._assign(target, self._eval(expanded, scope), scope)
            case ast.If(test, body, otherwise):
                self._run(body if _truth(self._eval(test, scope)) else otherwise, scope)
            case ast.Expr(value) if not isinstance(self._eval(value, scope), Unresolved):
                pass
            case ast.Return(value):
                raise _Return(value and self._eval(value, scope))
            case ast.Raise():
                raise ModuleError(f"line {statement.lineno}: it raises an error for its own values")
            case ast.FunctionDef(name):
                scope[name] = Function(statement, scope)
            case ast.ClassDef(name):
                scope[name] = self._define_class(statement, scope)
            case ast.Import(aliases):
                scope.update({a.asname: ImportedName(a.name) for a in aliases if a.asname})
            case ast.ImportFrom(module, aliases):
                exported = self._import_sibling(module or "") or ChainMap()
                for alias in aliases:
                    found = exported.get(alias.name, ImportedName(f"{module}.{alias.name}"))
                    scope |= exported if alias.name == "*" else {alias.asname or alias.name: found}
            case _ if not isinstance(statement, ast.Pass | ast.Assert):
                raise NotStatic

    def _assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        match target:
            case ast.Name(name) if is_secret(name) and isinstance(value, str) and value:
                scope[name] = EnvValue.named(name.upper(), value, target.lineno)
            case ast.Name(name):
                scope[name] = value
            case ast.Attribute(owner, name):
                if isinstance(holder := self._eval(owner, scope), Instance | Class):
                    holder.fields[name] = value
            case ast.Subscript(owner, index):
                holder, key = known(self._eval(owner, scope)), scalar(self._eval(index, scope))
                attempt(operator.setitem, holder, key, value)
            case ast.Tuple(names) if isinstance(value, list | tuple) and len(value) == len(names):
                for element, item in zip(names, value, strict=True):
                    self._assign(element, item, scope)
            case _:
                raise NotStatic

    def _invalidate(self, statement: ast.stmt, scope: Scope) -> None:
        """Mark everything that a skipped statement may have changed as unresolved."""
        unresolved = Unresolved(statement.lineno)
        for target in _changed_by(statement):
            while isinstance(target, ast.Subscript):
                target = target.value
            with suppress(NotStatic):
                self._assign(target, unresolved, scope)
        calls = (node for node in ast.walk(statement) if isinstance(node, ast.Call))
        if not isinstance(statement, ast.Expr) and any(_may_mutate(c, scope) for c in calls):
            self.doubts.add(statement.lineno)
        if _may_return(statement):
            raise _Return(unresolved)

    def _define_class(self, node: ast.ClassDef, scope: Scope) -> Class:
        base = Class("object")
        for parent in (self._eval(parent, scope) for parent in reversed(node.bases)):
            if isinstance(parent, Class):
                base.fields |= parent.fields
                base.members |= parent.members
                base.missing_base = base.missing_base or parent.missing_base
            elif (name := getattr(parent, "name", "?").rpartition(".")[2]) not in _PLAIN_BASES:
                base.missing_base = name
        body = scope.new_child()
        self._run(node.body, body)
        cls = replace(base, name=node.name, fields=dict(base.fields), members=dict(base.members))
        annotated = {getattr(s.target, "id", "") for s in node.body if isinstance(s, ast.AnnAssign)}
        for name, member in body.maps[0].items():
            if isinstance(member, Function):  # A method sees the module's names, not the class's.
                member = replace(member, scope=scope.new_child({_BASE: base}))
            is_field = name in annotated or name in cls.fields
            (cls.fields if is_field else cls.members)[name] = member
        return cls

    def _instantiate(self, cls: Class, args: list[Any], kwargs: dict[str, Any]) -> Instance:
        given = dict(zip(cls.fields, args, strict=False)) | kwargs
        defaults = {k: self._default(v) for k, v in cls.fields.items() if k not in given}
        instance = Instance(cls, defaults | given)
        if isinstance(init := cls.members.get("__init__"), Function):
            self.call(init, [instance, *args], kwargs)
        if isinstance(post_init := cls.members.get("__post_init__"), Function):
            self.call(post_init, [instance], {})
        return instance

    def _default(self, default: Any) -> Any:
        if not isinstance(default, _DefaultFactory):
            return copy(default)
        try:
            return self._invoke(default.make, [], {}, default.line)
        except NotStatic:
            return Unresolved(default.line)

    def _bind(self, callee: Function, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        signature = callee.node.args
        positional = [parameter.arg for parameter in (*signature.posonlyargs, *signature.args)]
        keyword_only = [parameter.arg for parameter in signature.kwonlyargs]
        defaults = (
            *zip(reversed(positional), reversed(signature.defaults), strict=False),
            *zip(keyword_only, signature.kw_defaults, strict=True),
        )
        bound = {name: self._eval(default, callee.scope) for name, default in defaults if default}
        bound |= dict(zip(positional, args, strict=False)) | kwargs
        if signature.vararg:
            bound[signature.vararg.arg] = tuple(args[len(positional) :])
        if signature.kwarg:
            named = positional + keyword_only
            bound[signature.kwarg.arg] = {k: v for k, v in kwargs.items() if k not in named}
        return bound

    def _eval(self, node: ast.expr, scope: Scope) -> Any:
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise RecursionError
        try:
            return self._expression(node, scope)
        except NotStatic:
            return Unresolved(node.lineno)

    def _expression(self, node: ast.expr, scope: Scope) -> Any:
        match node:
            case ast.Constant(str() | int() | float() | None):
                return node.value
            case ast.Name(name):
                return scope.get(name, ImportedName(name))
            case ast.List(items):
                return self._items(items, scope)
            case ast.Tuple(items):
                return tuple(self._items(items, scope))
            case ast.Dict(keys, values):
                names = [key and scalar(self._eval(key, scope)) for key in keys]
                return self._mapping(names, values, scope)
            case ast.Lambda():
                return Function(node, scope)
            case ast.Attribute(owner, name):
                return self._attribute(known(self._eval(owner, scope)), name)
            case ast.Subscript(owner, index):
                holder, key = known(self._eval(owner, scope)), self._eval(index, scope)
                if holder == ImportedName("os.environ"):
                    return self._getenv(key, Unresolved(node.lineno), node.lineno)
                return apply(operator.getitem, holder, key)
            case ast.Call():
                return self._call_expression(node, scope)
            case ast.UnaryOp(ast.Not(), operand):
                return not _truth(self._eval(operand, scope))
            case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
                return apply(OPERATORS[type(op)], self._eval(operand, scope))
            case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]) if type(op) in OPERATORS:
                return apply(OPERATORS[type(op)], *self._items([a, b], scope))
            case ast.BoolOp(op, [*earlier, last]):
                for value in (self._eval(operand, scope) for operand in earlier):
                    if _truth(value) == isinstance(op, ast.Or):
                        return value
                return self._eval(last, scope)
            case ast.IfExp(test, body, otherwise):
                return self._eval(body if _truth(self._eval(test, scope)) else otherwise, scope)
            case ast.JoinedStr(parts):
                return apply(str, "".join(scalar(self._eval(part, scope)) for part in parts))
            case ast.FormattedValue(inner, -1, format_spec):
                spec = scalar(self._eval(format_spec, scope)) if format_spec else ""
                return apply(format, scalar(self._eval(inner, scope)), spec)
        raise NotStatic

    def _items(self, nodes: list[ast.expr], scope: Scope) -> list[Any]:
        items = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                items += apply(list, self._eval(node.value, scope))
            else:
                items.append(self._eval(node, scope))
        return items

    def _mapping(self, keys: list[Any], values: list[ast.expr], scope: Scope) -> dict[Any, Any]:
        mapping: dict[Any, Any] = {}
        for key, value in zip(keys, (self._eval(node, scope) for node in values), strict=True):
            mapping |= apply(dict, value) if key is None else {key: value}  # None stands for `**`.
        return mapping

    def _call_expression(self, node: ast.Call, scope: Scope) -> Any:
        args, keywords = self._items(node.args, scope), node.keywords
        kwargs = self._mapping([k.arg for k in keywords], [k.value for k in keywords], scope)
        if isinstance(node.func, ast.Attribute):
            owner = known(self._eval(node.func.value, scope))
            if isinstance(owner, str | list | dict):
                return operations.call_method(owner, node.func.attr, args, kwargs)
            callee = self._attribute(owner, node.func.attr)
        else:
            callee = self._eval(node.func, scope)
        if callee == ImportedName("super") and _SUPER in scope:
            return scope[_SUPER]
        return self._invoke(callee, args, kwargs, node.lineno)

    def _invoke(self, callee: Any, args: list[Any], kwargs: dict[str, Any], line: int) -> Any:
        if isinstance(callee, Function | Class):
            return self.call(callee, args, kwargs)
        name = callee.name if isinstance(callee, ImportedName) else ""
        match name.rpartition(".")[2], args:
            case _, [key, *default] if name in ("os.getenv", "os.environ.get"):
                return self._getenv(key, (*default, kwargs.get("default"))[0], line)
            case "field" | "Field", _ if "default_factory" in kwargs:
                return _DefaultFactory(kwargs["default_factory"], line)
            case "field" | "Field", _:
                return (*args, kwargs.get("default", Unresolved(line)))[0]
            case "dict", [] | [dict()]:
                return dict(*args, **kwargs)
            case "replace", [Instance(cls, fields)]:
                return self.call(cls, [], fields | kwargs)
            case "setattr", [Instance(_, fields), str(key), value]:
                return fields.update({key: value})
            case "StrategyConfig" | "Namespace" as printed, []:  # Python prints configs this way.
                return Instance(Class(printed), kwargs)
            case _ if name in operations.FUNCTIONS and not kwargs:
                return apply(operations.FUNCTIONS[name], *args)
            case last, _ if last not in _READ_ONLY:
                if any(isinstance(given, Instance) for given in (*args, *kwargs.values())):
                    self.doubts.add(line)
        raise NotStatic

    def _attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, ImportedName):
            dotted = f"{owner.name}.{name}"
            return name if dotted in _DTYPES else ImportedName(dotted)
        if not isinstance(owner, Instance | Class):
            raise NotStatic
        cls = owner if isinstance(owner, Class) else owner.cls
        member = attempt(operator.getitem, cls.members | owner.fields, name)
        if not isinstance(member, Function):
            return member
        decorators = {*map(ast.unparse, getattr(member.node, "decorator_list", ()))}
        if "classmethod" in decorators:
            return replace(member, bound=(cls,))
        if owner is cls or "staticmethod" in decorators:
            return member
        if any(decorator.endswith("property") for decorator in decorators):
            return self.call(member, [owner], {})
        return replace(member, bound=(owner,))

    def _getenv(self, key: Any, default: Any, line: int) -> Any:
        self.variables.add(name := str(scalar(key)))
        return EnvValue.named(name, default, line)


def _truth(value: Any) -> bool:
    if isinstance(value := known(value), ImportedName):
        raise NotStatic
    return bool(value)


def _changed_by(statement: ast.stmt) -> Iterator[ast.expr]:
    for node in ast.walk(statement):
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            if not isinstance(node.ctx, ast.Load):
                yield node
            elif isinstance(node, ast.Attribute) and node.attr in _MUTATING:
                yield node.value


def _may_return(node: ast.AST) -> bool:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return False
    return isinstance(node, ast.Return) or any(map(_may_return, ast.iter_child_nodes(node)))


def _may_mutate(call: ast.Call, scope: Scope) -> bool:
    """Return whether a call is passed an instance, or calls a method of one."""
    passed = [*call.args, getattr(call.func, "value", None)]
    instances = (isinstance(scope.get(getattr(node, "id", "")), Instance) for node in passed)
    return getattr(call.func, "id", "") not in _READ_ONLY and any(instances)
