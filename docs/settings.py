"""Write settings.md from the recipe's schema: python docs/settings.py"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from burnish.recipe import Recipe
from burnish.recipe.explaining import sections_in
from burnish.recipe.fields import Section
from burnish.recipe.methods import METHODS, OnlineMethod

HEADER = """# Settings

Every key of a recipe. `python docs/settings.py` generates this page from the schema.

| Key | Default | Meaning |
|---|---|---|
"""


def rows(section: type[Section], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        if name == "method":
            yield from method_rows()
            continue
        if field.description:
            default = "runs/NAME" if name == "output" else default_of(field)
            yield row(prefix + name, default, field)
        if name != "eval" or not prefix:  # data.eval has the keys of data.train.
            for inner in sections_in(field.annotation):
                yield from rows(inner, f"{prefix}{name}.")


def method_rows() -> Iterator[str]:
    yield f"| `method.name` | required | {', '.join(METHODS)}. |\n"
    for name, field in OnlineMethod.model_fields.items():
        defaults = {preset: default_of(m.model_fields[name]) for preset, m in METHODS.items()}
        by_preset = ", ".join(f"{preset}: {value}" for preset, value in defaults.items())
        if field.description:
            alike = len(set(defaults.values())) == 1
            yield row(f"method.{name}", default_of(field) if alike else by_preset, field)


def row(key: str, default: str, field: FieldInfo) -> str:
    members = (field.annotation, *get_args(field.annotation))
    choices = [c for member in members if get_origin(member) is Literal for c in get_args(member)]
    listed = f" One of: {', '.join(choices)}." if len(choices) > 1 else ""
    return f"| `{key}` | {default} | {field.description}{listed} |\n"


def default_of(field: FieldInfo) -> str:
    return "required" if field.is_required() else json.dumps(field.default).replace('"', "")


def render() -> str:
    return HEADER + "".join(rows(Recipe))


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(render())
