"""Loosening a JSON schema that is not strict: dropping the parts that no grammar can enforce."""

from typing import Any

from gptcli.errors import InputError
from gptcli.generation.grammars import json_rule
from gptcli.generation.schemas import ONE_SCHEMA, SCHEMA_LISTS, SCHEMA_MAPS, CheckedSchema


def loosened(schema: dict[str, Any], fallback: dict[str, Any]) -> dict[str, Any]:
    """As much of the schema as can be enforced, or else the fallback."""
    if _is_enforceable(schema):
        return schema
    return pruned if _is_enforceable(pruned := _pruned(schema)) else fallback


def _pruned(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_pruned(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for keyword, value in schema.items():
        if keyword in SCHEMA_MAPS and isinstance(value, dict):
            kept[keyword] = {
                name: _pruned(each)
                for name, each in value.items()
                if keyword != "patternProperties" or _is_enforceable({"pattern": name})
            }
        elif keyword in ONE_SCHEMA | SCHEMA_LISTS:
            kept["anyOf" if keyword == "oneOf" else keyword] = _pruned(value)  # its branches may overlap
        # Only the compiler, which is slower, knows which patterns and formats it has.
        elif _is_enforceable(
            {"type": schema.get("type", "string"), keyword: value}, compiled=keyword in ("pattern", "format")
        ):
            kept[keyword] = value
    return kept


def _is_enforceable(schema: dict[str, Any], *, compiled: bool = True) -> bool:
    try:
        (json_rule if compiled else CheckedSchema)(schema, "The schema")
    except InputError:
        return False
    return True
