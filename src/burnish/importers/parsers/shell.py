"""A shell script's commands as words, with its variables filled in, and a command's `--flags`."""

import ast
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from burnish.importers.parsers.operations import OPERATORS, NotStatic, apply
from burnish.importers.unresolved import EnvValue, Unresolved, is_secret, resolve_env_defaults

# In a word, this stands for what only running the script would give.
_UNKNOWN = "\0"
_MAX_LENGTH = 100_000
_NESTED = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
_EXPANSION = (
    rf"\${_NESTED}|`[^`]*`|\$\{{(?:[^{{}}]|\{{[^{{}}]*\}})*\}}|\$(?:[A-Za-z_]\w*|[\d@*#?$!])"
)
_QUOTED = rf"""'[^']*'|"(?:\\.|{_EXPANSION}|[^"\\])*+\""""
_PIECE = re.compile(rf"{_QUOTED}|{_EXPANSION}|\\.|[^\s;&|<>()'\"\\]", re.DOTALL)
_IN_QUOTES = re.compile(rf"{_EXPANSION}|\\[$`\"\\\n]")
_TOKEN = re.compile(
    r"(?P<skip>[^\S\n]+|\\[^\S\n]*\n|#[^\n]*)|(?P<redirect>[\d&]?[<>]+&?-?)|(?P<end>&&|\|\||[\n;&|])"
    rf"|(?P<bracket>[()])|(?P<word>(?:{_PIECE.pattern})++)|(?P<stray>.)",
    re.DOTALL,
)
_HERE_DOCUMENT = re.compile(
    r"""(<<-?\s*['"]?([A-Za-z_]\w*).*\n)((?:.*\n)*?)[\t ]*\2$""", re.MULTILINE
)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_PARAMETER = re.compile(r"(\w+|[@*])(\[[@*]\])?(?::?[-=](.*)|:?\?.*)?", re.DOTALL)
_REFERENCE = re.compile(r"\$\{env\.\w+(?::=([^}]*))?\}")
_PREFIXES = ("export", "local", "readonly", "declare", "-a", "then", "else", "do", "{")
_DEPTHS = dict.fromkeys(("if", "case", "for", "while", "until"), 1)
_DEPTHS |= dict.fromkeys(("fi", "esac", "done"), -1)

_FLAG = re.compile(r"--([A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)


class UnclosedQuote(Exception):
    """A quote is never closed. The argument is its line number."""


@dataclass
class ShellScript:
    commands: list[list[Any]] = field(default_factory=list)
    """Each word is text, an `EnvValue` or `Unresolved`."""
    variables: set[str] = field(default_factory=set)
    """The variables that it takes from the environment."""
    _locals: dict[str, list[str]] = field(default_factory=dict)
    _depth: int = 0
    _conditional: bool = False
    """Whether the current command follows && or ||."""

    @classmethod
    def read(cls, text: str) -> "ShellScript":
        script, words, line = cls(), list[tuple[str, int]](), 1
        in_array = redirected = False
        for token in _TOKEN.finditer(_HERE_DOCUMENT.sub(_without_prose, text) + "\n"):
            kind = token.lastgroup
            if kind == "stray":
                raise UnclosedQuote(line)
            if kind == "word" and not redirected:
                words.append((token[0], line))
            elif kind == "bracket":
                in_array = token[0] == "(" and bool(words) and words[-1][0].endswith("=")
                words += [("(", line)] * in_array
            if kind in ("end", "bracket") and not in_array:
                script._command(words)
                words, script._conditional = [], token[0] in ("&&", "||")
            redirected = kind == "redirect" or (redirected and kind == "skip")
            line += token[0].count("\n")
        return script

    def _command(self, words: list[tuple[str, int]]) -> None:
        while words and words[0][0] in (*_PREFIXES, *_DEPTHS):
            (first, _), *words = words
            self._depth += _DEPTHS.get(first, 0)
            if first == "for" and words:
                self._locals[words[0][0]] = [_UNKNOWN]
        assigned = []
        while words and (assignment := _ASSIGNMENT.fullmatch(words[0][0])):
            assigned.append(assignment)
            words = words[1:]
        if assigned and words[:1] and words[0][0] == "(":
            items = [item for word, _ in words[1:] for item in self._split(word)]
            self._assign(assigned[-1], items, is_array=True)
        elif words:  # Assignments before a command are not seen by its arguments.
            self.commands.append([_value(w, at) for word, at in words for w in self._split(word)])
        else:
            for assignment in assigned:
                self._assign(assignment, [self._joined(assignment[3])], is_array=False)

    def _assign(self, assignment: re.Match[str], items: list[str], is_array: bool) -> None:
        name, earlier = assignment[1], self._locals.get(assignment[1], []) if assignment[2] else []
        if is_secret(name) and any(items):
            items = [f"${{env.{name}}}"]
        elif self._depth > 0 or self._conditional:  # Which branch is taken is not known.
            items = [_UNKNOWN if is_array or not earlier else f" {_UNKNOWN}"]
        if len(" ".join(earlier + items)) > _MAX_LENGTH:
            earlier, items = [], [_UNKNOWN]
        self._locals[name] = earlier + items if is_array else ["".join(earlier + items)]

    def _split(self, word: str) -> list[str]:
        """Expand a word. Unquoted expansions and whole arrays may give several words."""
        if (array := re.fullmatch(r'"\$(?:\{(\w+)\[@\]\}|@|\{@\})"', word)) is not None:
            return self._locals.get(array[1], [_UNKNOWN]) if array[1] else []
        words: list[str | None] = [None]
        for piece in _PIECE.findall(word):
            text, splits = self._piece(piece), piece[0] in "$`"
            for index, part in enumerate(re.split(r"\s+", text) if splits else [text]):
                words += [None] * (index > 0)
                if part or piece[0] in "'\"":
                    words[-1] = (words[-1] or "") + part
        return [word for word in words if word is not None]

    def _joined(self, word: str) -> str:
        return re.sub(_PIECE, lambda piece: self._piece(piece[0]), word)

    def _piece(self, piece: str) -> str:
        if piece[0] == "'":
            return piece[1:-1]
        if piece[0] == '"':
            return _IN_QUOTES.sub(lambda inner: self._piece(inner[0]), piece[1:-1])
        if piece[0] == "\\":
            return piece[1:].replace("\n", "")
        if piece.startswith("$(("):
            return self._arithmetic(piece[3:-2])
        if piece.startswith(("$(", "`")) and len(piece) > 1:
            return _UNKNOWN
        inside = piece[1:].removeprefix("{").removesuffix("}")
        return self._parameter(inside) if piece[1:] else piece

    def _parameter(self, inside: str) -> str:
        if (parts := _PARAMETER.fullmatch(inside)) is None:
            return _UNKNOWN
        name, whole, default = parts.groups()
        value = " ".join(self._locals.get(name, [])[: None if whole else 1])
        default = None if default is None else self._joined(default)
        if value or name in "@*" or (name in self._locals and default is None):
            return value
        if name.isdecimal():
            return _UNKNOWN if default is None else default
        self.variables.add(name)
        if default is None or is_secret(name):
            return f"${{env.{name}}}"
        is_one_value = re.fullmatch(r"[^\s}-][^\s}]*", default) and name not in self._locals
        return f"${{env.{name}:={default}}}" if is_one_value else default

    def _arithmetic(self, formula: str) -> str:
        def value_of(node: ast.expr) -> int:
            match node:
                case ast.Constant(int(number)):
                    return number
                case ast.BinOp(left, op, right) if type(op) in OPERATORS:
                    operation = OPERATORS[ast.FloorDiv if type(op) is ast.Div else type(op)]
                    return int(apply(operation, value_of(left), value_of(right)))
            raise NotStatic

        filled = _IN_QUOTES.sub(lambda inner: self._piece(inner[0]), formula)
        filled = re.sub(r"[A-Za-z_]\w*", lambda name: self._parameter(name[0]), _unset(filled))
        try:
            return str(value_of(ast.parse(_unset(filled).strip(), mode="eval").body))
        except (NotStatic, SyntaxError, ValueError, RecursionError):
            return _UNKNOWN


def _without_prose(document: re.Match[str]) -> str:
    """Blank a here-document, unless it holds a command with its flags on continued lines."""
    opening, _, body = document.groups()
    return opening + (body if "\\\n" in body else "\n" * body.count("\n"))


def _unset(text: str) -> str:
    return _REFERENCE.sub(lambda reference: reference[1] or _UNKNOWN, text)


def _value(word: str, line: int) -> Any:
    if _UNKNOWN in word:
        return Unresolved(line)
    default = _unset(word)
    if default == word:
        return word
    return EnvValue(word, Unresolved(line) if _UNKNOWN in default else default)


def flag_name(word: Any) -> str | None:
    flag = _FLAG.fullmatch(text_of(word))
    return flag and flag[1].replace("-", "_")


def read_flags(
    words: Sequence[Any], switches: Collection[str], lists: Collection[str]
) -> tuple[dict[str, Any], list[Unresolved]]:
    """Return the flags, and the unresolved words outside any flag, which may hide more flags.

    A flag without a value is true. If a flag is repeated, the last one counts, as in argparse.
    """
    flags: dict[str, Any] = {}
    strays: list[Unresolved] = []
    name = None
    for word in words:
        if (new := flag_name(word)) is not None:
            name, flags[new] = new, [] if new in lists else True
            if "=" not in text_of(word):
                continue
            word = after_equals(word)
        is_unresolved = isinstance(resolve_env_defaults(word), Unresolved)
        is_bool = text_of(word).lower() in ("true", "false", "0", "1")
        if name and name in lists and not (is_unresolved and flags[name]):
            flags[name].append(word)
        elif name and name not in lists and (is_bool or name not in switches):
            flags[name], name = word, None
        elif flags and is_unresolved:
            strays.append(resolve_env_defaults(word))
    return flags, strays


def after_equals(word: str | EnvValue) -> Any:
    if isinstance(word, str):
        return word.partition("=")[2]
    value = word.value.partition("=")[2] if isinstance(word.value, str) else word.value
    return EnvValue(word.reference.partition("=")[2], value)


def text_of(word: Any) -> str:
    return word.reference if isinstance(word, EnvValue) else word if isinstance(word, str) else ""
