"""An importer is a table with one entry for each field of another tool's config."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from burnish.config.catalog import Kind
from burnish.config.error_messages import expectation, input_error
from burnish.config.fields import BaseConfig, Text, sections_in
from burnish.config.methods import METHODS
from burnish.config.overrides import assign, flatten, lookup
from burnish.config.recipe import Recipe
from burnish.config.study import Study
from burnish.importers.result import (
    Fate,
    Ignored,
    Imported,
    ImportNote,
    Invalid,
    MissingKey,
    Unsupported,
)
from burnish.importers.unresolved import EnvValue, find_unresolved, is_secret, resolve_env_defaults
from burnish.utils.secrets import redact

_TEXT_TYPES = (str, Text, str | None, Text | None, bool | str, str | list[str])
_OFF = ("false", "none", "0", "0.0", "", "[]", "{}")

# Readers look for these, whatever their values.
_KEPT = {"rank", "beta", "group_size", "batch_size", "coef", "where", "strategy", "seeds"}
# A task takes these from the bundled one of its name, rather than from the schema.
_KEPT |= {"temperature", "top_p"}


class RecipeBuilder:
    """The state of an import: `draft[field]` reads the source, and `get` and `set` the recipe."""

    def __init__(self, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self.given = given
        """The fields that the config itself holds, under their entries' names."""
        self._values = {**defaults, **given}
        self.settings: dict[str, Any] = {}
        self.notes: list[ImportNote] = []
        self.needs: list[MissingKey] = []

    def __getitem__(self, field: str) -> Any:
        return self._values[field]

    def get(self, setting: str) -> Any:
        return lookup(self.settings, setting)

    def set(self, setting: str, value: Any) -> None:
        assign(self.settings, setting, value)

    def note(self, field: str, text: str, fate: Fate = "differs") -> None:
        if ImportNote(field, fate, text) not in self.notes:
            self.notes.append(ImportNote(field, fate, text))

    def need(self, setting: str, text: str, example: Any = "name") -> None:
        """Ask the user for a setting, unless it has been set."""
        if not self.get(setting) and all(need.setting != setting for need in self.needs):
            self.needs.append(MissingKey(setting, text, example))


Conversion = Callable[[Any, RecipeBuilder], Any]


@dataclass(frozen=True)
class Condition:
    """A condition under which a field has an effect, and the reason to give where it has none."""

    holds: Callable[[RecipeBuilder], object]
    otherwise: str


@dataclass(frozen=True)
class Entry:
    """A row of a table: the source's dotted field, its type, and the setting that it becomes."""

    name: str
    type: Any = Any
    """Pydantic validates the value. A null that the type does not allow counts as not given."""
    to: str | tuple[str, ...] = ()
    convert: Conversion | Mapping[Any, Any] | None = None
    """A function, whose docstring goes into the manual, or a mapping of the allowed values.

    A result of None sets nothing. If `to` is a tuple, the result maps settings to their values.
    """
    _: KW_ONLY
    default: Any = None
    """The source tool's default, which applies where a config does not give the field."""
    when: Condition | None = None
    unless: str | None = None
    """Another field, which takes precedence if it has a value."""
    alias: str | None = None
    doc: str = ""
    """A sentence for the manual. Without `to`, it tells the user why no setting is needed."""
    secret: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, self.alias) if self.alias else (self.name,)

    @property
    def settings(self) -> tuple[str, ...]:
        return (self.to,) if isinstance(self.to, str) else self.to


@dataclass(frozen=True)
class Group:
    """Fields that become no setting and share one note. Lost ones are reported only if on."""

    text: str
    patterns: str
    """The names, with spaces between them, and * for any text."""
    fate: Fate = "lost"

    def __contains__(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self.patterns.split())


@dataclass(frozen=True)
class ImportTable:
    """The entries for one tool's config. docs/migrating.md is generated from these tables."""

    tool: str
    about: str
    """A paragraph for the manual on which files are read, and how the two tools differ."""
    entries: Sequence[Entry]
    """They are applied in order, so a conversion may read what earlier ones have set."""
    finish: Callable[[RecipeBuilder], None] | None = None
    """It runs last, to set what the source does without a field and to ask for what is missing."""
    kind: Kind = "recipe"
    groups: Sequence[Group] = ()
    renames: Mapping[str, str] = field(default_factory=dict)
    """The tool's own names for entries that it shares with another tool."""

    def with_defaults(self, defaults: Mapping[str, Any]) -> "ImportTable":
        """Return the table for a form or a release of the source that has other defaults."""
        entries = [replace(e, default=defaults.get(e.name, e.default)) for e in self.entries]
        return replace(self, entries=entries)


def translate(
    table: ImportTable,
    config: Mapping[str, Any],
    origin: str,
    preset: Mapping[str, Any] | None = None,
) -> Imported:
    """Apply a table to a config whose keys are nested or dotted, starting from `preset` settings.

    One `InputError` reports all ill-typed or invalid fields. The result is not validated against
    the recipe's schema and no variable is expanded, so the config may come from an untrusted user.
    """
    given, unread = _read_fields(table, config, origin)
    draft = RecipeBuilder(given, defaults={entry.name: entry.default for entry in table.entries})
    for setting, value in (preset or {}).items():
        draft.set(setting, value)
    written = {name for name, _ in flatten(config)}
    renames = sorted(table.renames.items(), key=lambda names: names[0] in written)
    shown = {shared: own for own, shared in renames if shared not in written}
    problems = []
    for entry in table.entries:
        try:
            if entry.name in given or entry.default is not None:
                _apply(entry, draft)
        except Ignored as reason:
            if entry.name in given:
                draft.note(entry.name, str(reason), "needless")
        except Unsupported as reason:
            draft.note(entry.name, str(reason), "lost")
        except Invalid as reason:
            problems.append(f"{shown.get(entry.name, entry.name)}: {reason}")
    if problems:
        raise input_error(origin, problems)
    if table.finish:
        table.finish(draft)
    notes = (*(replace(n, field=shown.get(n.field, n.field)) for n in draft.notes), *unread)
    settings = drop_defaults(draft.settings, table.kind)
    return Imported(table.tool, table.kind, settings, notes, needs=tuple(draft.needs))


def choose(choices: Mapping[Any, Any], value: Any) -> Any:
    if value not in choices:
        known = ", ".join(map(str, choices))
        raise Invalid(f"Burnish has nothing like {value!r:.40}. Choose from: {known}.")
    return choices[value]


def _apply(entry: Entry, draft: RecipeBuilder) -> None:
    if entry.when and not entry.when.holds(draft):
        raise Ignored(entry.when.otherwise)
    if entry.unless and draft[entry.unless] is not None:
        raise Ignored(f"A duplicate: `{entry.unless}` decides.")
    value, convert = draft[entry.name], entry.convert
    if convert:
        value = convert(value, draft) if callable(convert) else choose(convert, value)
    if not entry.to:
        raise Ignored(entry.doc)
    if value is not None:
        is_mapped = convert and isinstance(entry.to, tuple)
        for setting, item in (value if is_mapped else dict.fromkeys(entry.settings, value)).items():
            draft.set(setting, item)


def _read_fields(
    table: ImportTable, config: Mapping[str, Any], origin: str
) -> tuple[dict[str, Any], list[ImportNote]]:
    """Return the known fields with their validated values, and notes on the other fields."""
    entries = {name: entry for entry in table.entries for name in entry.names}
    entries |= {own: entries[shared] for own, shared in table.renames.items() if shared in entries}
    sections = {name[:at] for name in entries for at, char in enumerate(name) if char == "."}
    given: dict[str, Any] = {}
    notes, problems = [], []
    for name, written in flatten(config, lambda key, _: key in sections):
        entry = entries.get(name)
        keeps_reference = isinstance(written, EnvValue) and entry and entry.type in _TEXT_TYPES
        value = written.reference if keeps_reference else resolve_env_defaults(written)
        if entry and entry.type is str and value == "":  # Scripts turn a flag off this way.
            continue
        unresolved = next(find_unresolved(value), None)
        if unresolved and (name in sections or (entry and entry.type is not Any)):
            affected = " and ".join(entry.settings) if entry else ""
            advice = f"Check {affected}." if affected else "It is left out."
            notes.append(ImportNote(name, "lost", f"{unresolved} {advice}"))
        elif entry:
            try:
                if given.setdefault(entry.name, valid := _validate(entry, value)) != valid:
                    raise ValueError(f"{entry.name} is given under two names, with two values.")
            except ValueError as error:
                if value is not None:
                    problems.append(f"{name}: {error}")
        elif value is not None and name in sections:
            problems.append(f"{name}: expected a mapping.")
        elif group := next((group for group in table.groups if name in group), None):
            if value is not None and (group.fate != "lost" or str(value).lower() not in _OFF):
                notes.append(ImportNote(name, group.fate, group.text))
        elif value is not None:
            names = [*(e.name for e in table.entries), *table.renames]
            nearest = get_close_matches(name, names, n=1, cutoff=0.85)
            hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
            text = f"Not a field that Burnish knows of {table.tool}.{hint}"
            notes.append(ImportNote(name, "unknown", text))
    if problems:
        raise input_error(origin, problems)
    return given, notes


def _validate(entry: Entry, value: Any) -> Any:
    hidden = entry.secret or is_secret(entry.name) or isinstance(value, Mapping | list)
    got = "" if hidden else f", got {redact(repr(value)):.60}"
    try:
        valid = _adapter(entry.type).validate_python(value)
    except ValidationError as error:
        expected = dict.fromkeys(map(expectation, error.errors()))
        raise ValueError(f"expected {' or '.join(expected)}{got}.") from None
    if isinstance(value, bool) and not isinstance(valid, bool):
        raise ValueError(f"expected a number{got}.")
    return valid


@cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation, config=ConfigDict(allow_inf_nan=False))


def drop_defaults(settings: dict[str, Any], kind: Kind) -> dict[str, Any]:
    return _prune(_as_lists(settings), Recipe if kind == "recipe" else Study)


def _prune(settings: dict[str, Any], section: type[BaseConfig]) -> dict[str, Any]:
    kept = {}
    for name, declared in section.model_fields.items():
        if name not in settings:
            continue
        value, default = settings[name], _as_lists(declared.default)
        if isinstance(value, dict) and (inner := _section_of(section, name, value)):
            # Where the default is null, even an empty section switches something on.
            if (value := _prune(value, inner)) or default is None:
                kept[name] = value
        elif value != default or name in _KEPT:
            kept[name] = value
    return kept | {k: v for k, v in settings.items() if k not in section.model_fields}


def _section_of(
    parent: type[BaseConfig], name: str, value: dict[str, Any]
) -> type[BaseConfig] | None:
    if (parent, name) == (Study, "recipe"):
        return Recipe
    if (parent, name) == (Recipe, "method"):
        return METHODS.get(value.get("name", ""))
    return next(sections_in(parent.model_fields[name].annotation), None)


def _as_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_lists(item) for key, item in value.items()}
    return [_as_lists(item) for item in value] if isinstance(value, list | tuple) else value
