"""The base class and value types that recipe sections are made of."""

import re
from collections.abc import Callable, Iterator
from os import PathLike, fspath
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.fields import FieldInfo

from burnish.utils.user_code.loader import function_name


class BaseConfig(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    def changed(self, *names: str) -> list[str]:
        """Return which of the named settings, or of all settings, differ from their defaults."""
        fields = type(self).model_fields
        return [name for name in names or fields if getattr(self, name) != fields[name].default]


def sections_in(annotation: Any) -> Iterator[type[BaseConfig]]:
    """Yield the config classes that a type mentions."""
    if isinstance(annotation, type) and issubclass(annotation, BaseConfig):
        yield annotation
    for argument in get_args(annotation):
        yield from sections_in(argument)


def walk_fields(config: type[BaseConfig], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield each setting with its dotted key, once for every class that declares it."""
    for name, field in config.model_fields.items():
        yield prefix + name, field
        for section in sections_in(field.annotation):
            yield from walk_fields(section, f"{prefix}{name}.")


def setting_names(config: type[BaseConfig]) -> set[str]:
    return {key for key, _ in walk_fields(config)}


def choices(section: type[BaseConfig] = BaseConfig) -> set[str]:
    """Collect the words that settings offer as choices, such as "cosine"."""

    def words(annotation: Any) -> set[str]:
        if isinstance(annotation, str):
            return {annotation}
        return set().union(*map(words, get_args(annotation)))

    offered = (words(field.annotation) for field in section.model_fields.values())
    return set().union(*offered, *map(choices, section.__subclasses__()))


def describe_code(code: str | Callable[..., Any]) -> str:
    """Return the stored form of a setting, which may be a function that was given from Python."""
    return code if isinstance(code, str) else f"<function {function_name(code)}>"


def _reject_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, got {str(value).lower()}")
    return value


def _check_variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
        raise ValueError("give the name of an environment variable, in capitals, not the key")
    return name


def as_list(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


T = TypeVar("T")
_NUMBER = BeforeValidator(_reject_bool)

Auto = Literal["auto"]
Text = Annotated[str, Field(min_length=1)]
Location = Annotated[Text, BeforeValidator(lambda v: fspath(v) if isinstance(v, PathLike) else v)]
KeyVariable = Annotated[str, AfterValidator(_check_variable_name)]
Count = Annotated[int, Field(ge=1), _NUMBER]
Natural = Annotated[int, Field(ge=0), _NUMBER]
Number = Annotated[float, _NUMBER]
Positive = Annotated[float, Field(gt=0), _NUMBER]
NonNegative = Annotated[float, Field(ge=0), _NUMBER]
Fraction = Annotated[float, Field(ge=0, le=1), _NUMBER]
BelowOne = Annotated[float, Field(ge=0, lt=1), _NUMBER]
OneOrMore = Annotated[list[T], BeforeValidator(as_list)]
