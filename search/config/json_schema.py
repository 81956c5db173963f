"""Builds the study file's JSON Schema, for editors. `search check` validates more than it can."""

from typing import Any, get_args, get_origin

from pydantic.fields import FieldInfo

from layers.families import DENSE, FAMILIES
from search.config.study import SEARCHABLE_TRAIN_KEYS, StudyConfig
from search.config.yaml_parser import NAMED_SECTIONS
from spaces.definition.presets import PRESETS
from spaces.definition.rules import GROUPINGS

Schema = dict[str, Any]

_SCALAR = {"type": ["number", "string"]}
_DISTRIBUTION_NAME = "Knob"  # published in docs/study.schema.json
_DISTRIBUTION = {"$ref": f"#/$defs/{_DISTRIBUTION_NAME}"}
_LIST_FIELDS = (
    ("ModelSection", "files"),
    ("TargetSection", "precision"),
    ("TargetSection", "engines"),
    ("Goal", "objectives"),
)


def build_study_schema() -> Schema:
    """Return pydantic's schema, extended by the short forms that the validators accept and by the space's rules."""
    schema = StudyConfig.model_json_schema()
    definitions = schema["$defs"]
    definitions[_DISTRIBUTION_NAME] = _build_distribution_schema()
    sections = schema["properties"]
    sections["space"] = {"type": "array", "items": _build_rule_schema(), "minItems": 1}
    for key in NAMED_SECTIONS:
        sections[key] = {"anyOf": [sections[key], {"type": "string"}]}
    for key in SEARCHABLE_TRAIN_KEYS:
        definitions["TrainSection"]["properties"][key] |= _DISTRIBUTION
    definitions["TargetSection"]["properties"]["resolution"] = _DISTRIBUTION
    for definition, key in _LIST_FIELDS:
        properties = definitions[definition]["properties"]
        properties[key] = _build_one_or_list_schema(properties[key]["items"])
    data_properties = definitions["DataSection"]["properties"]
    for key in ("size", "mean", "std", "classes", "label_columns", "ignore_index"):
        data_properties[key] = _build_one_or_list_schema(_SCALAR)
    data_properties["mask_values"] = {"type": "object", "additionalProperties": _SCALAR}
    data_properties["classes"]["anyOf"].append(data_properties["mask_values"])
    data_properties["crop"] = _SCALAR
    constraints = definitions["Goal"]["properties"]["constraints"]
    constraints["properties"] = {"drop": {"anyOf": [_build_object_schema({"max": _SCALAR}), _SCALAR]}}
    for key in ("time", "patience"):
        definitions["BudgetSection"]["properties"][key] = {"type": "string", "examples": ["90s", "1h30m"]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema | {"title": "ConvSearch study"}


def _build_distribution_schema() -> Schema:
    bounds = {"min": _SCALAR, "max": _SCALAR, "log": {"type": "boolean"}, "step": _SCALAR}
    schema = _build_one_or_list_schema(_SCALAR)
    schema["anyOf"].append(_build_object_schema(bounds, required=["min", "max"]))
    return schema


def _build_rule_schema() -> Schema:
    properties = {
        "layers": _build_one_or_list_schema({"type": "string"}),
        "per": {"enum": GROUPINGS},
        "width": _DISTRIBUTION,
        "preset": {"enum": list(PRESETS)},
        DENSE: _build_object_schema({}, type=["object", "null"]),
    }
    for name, family in FAMILIES.items():
        fields = family.Options.model_fields
        options = {field.alias or key: _build_option_schema(field) for key, field in fields.items()}
        properties[name] = _build_object_schema(options, type=["object", "null"])
    return _build_object_schema(properties, oneOf=[{"required": ["layers"]}, {"required": ["preset"]}])


def _build_option_schema(field: FieldInfo) -> Schema:
    schema: Schema = _DISTRIBUTION
    if field.annotation is bool:
        schema = _build_one_or_list_schema({"type": "boolean"})
    elif get_origin(field.annotation) and isinstance(field.default, str):
        literals = get_args(field.annotation)
        if all(isinstance(literal, str) for literal in literals):
            schema = _build_one_or_list_schema({"enum": list(literals)})
    return schema | {"default": field.default}


def _build_object_schema(properties: dict[str, Any], **keywords: Any) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": False} | keywords


def _build_one_or_list_schema(item: Schema) -> Schema:
    return {"anyOf": [item, {"type": "array", "items": item, "minItems": 1}]}
