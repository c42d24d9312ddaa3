"""JSON Schemas of the files as people write them, with the short forms that the loader expands.

They check keys, types and ranges. Only the loader checks how settings go together.
"""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import PydanticOmit, core_schema

from burnish.config.agent import AgentConfig
from burnish.config.data import SourceConfig
from burnish.config.environment import EnvironmentConfig
from burnish.config.fields import BaseConfig, as_list
from burnish.config.recipe import Recipe
from burnish.config.study import Study
from burnish.config.tasks import TaskConfig
from burnish.utils.errors import InputError, did_you_mean

_ROOTS: dict[str, type[BaseConfig]] = {"recipe": Recipe, "study": Study, "task": TaskConfig}
_WRITTEN_AS_TEXT = (SourceConfig, EnvironmentConfig, AgentConfig, TaskConfig)
_TEXT = {"type": "string", "minLength": 1}
_VARIABLE = {"type": "string", "pattern": r"\$\{env\."}
_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}
_ARM = {"type": ["object", "array", "string", "null"], "items": _TEXT}


def json_schema(kind: str = "recipe") -> dict[str, Any]:
    """Return the JSON Schema of a `recipe`, `study` or `task` file, for editors."""
    if kind not in _ROOTS:
        raise InputError(f"{kind}: there is no such schema. {did_you_mean(kind, _ROOTS)}")
    root = _ROOTS[kind]
    generator = _WithRecipe if root is Study else _AsWritten
    schema = root.model_json_schema(schema_generator=generator)
    if root is TaskConfig:  # A file is never the short form, and is named after itself.
        schema = schema.pop("anyOf")[0] | schema
    else:
        schema["properties"]["output"]["type"] = ["string", "null"]
    schema["required"] = [key for key in schema["required"] if key not in ("output", "name")]
    about = {"title": f"Burnish {kind}", "description": f"A {kind} file of Burnish."}
    return {"$schema": generator.schema_dialect, **schema, **about}


class _AsWritten(GenerateJsonSchema):
    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        inner = super().generate_inner(schema)
        if schema["type"] in ("int", "float", "bool") or "enum" in inner:
            return self.get_union_of_schemas([inner, _VARIABLE])
        # pydantic leaves a bound that follows a validator under its own name.
        return {_BOUNDS.get(key, key): value for key, value in inner.items()}

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        mapping = super().model_schema(schema)
        return {"anyOf": [mapping, _TEXT]} if schema["cls"] in _WRITTEN_AS_TEXT else mapping

    def function_before_schema(
        self, schema: core_schema.BeforeValidatorFunctionSchema
    ) -> JsonSchemaValue:
        inner = super().function_before_schema(schema)
        if schema["function"]["function"] is as_list:
            return self.get_union_of_schemas([inner["items"], inner, {"type": "null"}])
        return inner

    def str_schema(self, schema: core_schema.StringSchema) -> JsonSchemaValue:
        """A number is taken for its digits, as in `engine.args: [--seed, 1]`."""
        return super().str_schema(schema) | {"type": ["string", "number"]}

    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> JsonSchemaValue:
        return self.get_union_of_schemas([*map(self.generate_inner, schema["choices"].values())])

    def is_instance_schema(self, schema: core_schema.IsInstanceSchema) -> JsonSchemaValue:
        """Rows may replace a source. A mapping with a path is a source, and is checked as one."""
        return {"type": "array", "items": {"type": "object", "not": {"required": ["path"]}}}

    def callable_schema(self, schema: core_schema.CallableSchema) -> JsonSchemaValue:
        raise PydanticOmit

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def sort(self, value: JsonSchemaValue, parent_key: str | None = None) -> JsonSchemaValue:
        """Keys stay in the order of the settings' reference."""
        return value


class _WithRecipe(_AsWritten):
    """A study's base recipe may leave any key to the arms."""

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        result = super().model_schema(schema)
        if schema["cls"] is not Study:
            return {key: value for key, value in result.items() if key != "required"}
        base = {"anyOf": [self.generate_inner(Recipe.__pydantic_core_schema__), _TEXT]}
        arms = {"type": "object", "minProperties": 1, "additionalProperties": _ARM}
        for name, form in (("recipe", base), ("arms", arms)):
            meaning = Study.model_fields[name].description
            result["properties"][name] = {**form, "description": meaning}
        return result
