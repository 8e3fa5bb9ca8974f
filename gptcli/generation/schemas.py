"""JSON schemas, checked before they become a grammar: each keyword is enforced, or refused by name."""

import json
import math
import re
from typing import Any, NoReturn

from gptcli.config.files import read_small_file
from gptcli.errors import InputError

LARGEST_TEXT = 1 << 20  # of a schema, or of all choices, in bytes
MOST_VALUES = 20_000
MOST_SUBSCHEMAS = 2000
LONGEST_LITERAL = 10_000  # llguidance has no limit of its own here, and takes 400 bytes for each character

_LARGEST_EXACT = 2**53  # the grammar holds numbers as doubles
ONE_SCHEMA = {"items", "additionalItems", "additionalProperties"}
SCHEMA_LISTS = {"anyOf", "oneOf", "allOf", "prefixItems"}
SCHEMA_MAPS = {"properties", "patternProperties", "$defs", "definitions"}
_LOWER_BOUNDS = {"minimum", "exclusiveMinimum"}
_UPPER_BOUNDS = {"maximum", "exclusiveMaximum"}
_COUNT_KEYWORDS = {"minLength", "minItems", "minProperties", "maxLength", "maxItems", "maxProperties"}
_GENERAL = {"type", "enum", "const", "required", "pattern", "format", "multipleOf", "$ref", "$id", "$anchor"}
_LEAF_KEYWORDS = _LOWER_BOUNDS | _UPPER_BOUNDS | _COUNT_KEYWORDS | _GENERAL
# Annotations rule out no value, so there is nothing to enforce.
_ANNOTATIONS = {
    *("title", "description", "default", "examples", "example", "deprecated", "readOnly", "writeOnly"),
    *("$schema", "$comment", "id", "nullable", "discriminator", "contentMediaType", "propertyOrdering"),
}
_WITHOUT_EFFECT = (("uniqueItems", False), ("propertyNames", {"type": "string"}))
_TEXT_KEYWORDS = {"enum", "const", "properties", "required", "pattern", "patternProperties"}
_COMBINING = {"anyOf", "oneOf", "allOf", "$ref"}
_STRUCTURAL = ONE_SCHEMA | {"properties", "patternProperties", "prefixItems", "required", "enum", "const"}

# llguidance's formats allow February 29 in any year, the year 0, and a leap second in any minute.
_MULTIPLE_OF_4 = "(0[48]|[2468][048]|[13579][26])"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DATE = rf"({_YEAR}-((0[13-9]|1\d)-\d\d|02-([01]\d|2[0-8]))|(\d\d{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)-02-29)"
_TIME = r"\d\d:\d\d:[0-5]"
_FORMAT_PATTERNS = {"date": f"^{_DATE}", "time": f"^{_TIME}", "date-time": f"^{_DATE}.{_TIME}"}
# Formats of OpenAPI's and pydantic's that llguidance lacks, each as a schema that says the same.
_OTHER_FORMATS: dict[str, dict[str, Any]] = {
    **{name: {} for name in ("float", "double", "password", "binary", "path")},
    "int32": {"minimum": -(2**31), "maximum": 2**31 - 1},
    "int64": {"minimum": -_LARGEST_EXACT, "maximum": _LARGEST_EXACT},
    **{f"uuid{n}": {"format": "uuid", "pattern": f"^.{{14}}{n}.{{4}}[89abAB]"} for n in range(1, 9)},
}


def read_schema(path: str) -> Any:
    content = read_small_file(path, "JSON schema", LARGEST_TEXT)
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error


class CheckedSchema:
    """A validated copy of a JSON schema, with only the enforced keywords. `where` names it in errors."""

    def __init__(self, schema: Any, where: str) -> None:
        self._where = where
        self._subschemas: list[dict[str, Any]] = []
        self._required = 0
        if schema is not True and not isinstance(schema, dict):
            raise InputError(f'{where} should be a JSON object, such as {{"type": "object"}}.')
        try:
            text = json.dumps(schema, allow_nan=False, ensure_ascii=False).encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"{where} is not valid JSON: {error}.") from error
        if len(text) > LARGEST_TEXT or sum(map(text.count, b",[{")) > MOST_VALUES:  # one precedes each value
            raise InputError(f"{where} is too large: it may have up to 1 MiB, and {MOST_VALUES:,} values.")
        try:
            self.schema: dict[str, Any] = self._copy({} if schema is True else schema, "#")
        except RecursionError:  # llguidance has a limit of its own, far below this
            raise InputError(f"{where} is nested too many levels deep.") from None
        self._narrow_whole_bounds()
        self._tags: list[tuple[dict[str, Any], str]] = []  # objects of a union, and the key that tells which
        if not any("$id" in each for each in self._subschemas if each is not self.schema):  # it moves a $ref
            for each in self._subschemas:
                self._relax_tagged_union(each)

    def require_tags(self) -> None:
        """Require each union's tag, since an object without it would fit the other branches too."""
        for branch, tag in self._tags:
            if tag not in (required := branch.get("required", ())):
                branch["required"] = [*required, tag]

    def close_objects(self) -> None:
        """Allow an object only the keys that it lists, unless its schema says otherwise.

        The standard allows any other key too, and a weak model would invent them without end. Schemas that
        are merged are left open, since the keys that one of them lists are another's other keys.
        """
        for each in self._unmerged():
            if (
                "properties" in each
                and each["properties"].keys() >= set(each.get("required", ()))
                and not each.keys() & {"patternProperties", "minProperties", "enum", "const"}
            ):
                each.setdefault("additionalProperties", False)

    def limit_decimals(self) -> None:
        """Give a number between two bounds at most nine decimals, in which a weak model would run on."""
        for each in self._unmerged():
            lower, upper = (
                [each[key] for key in keys if type(each.get(key)) in (int, float)]
                for keys in (_LOWER_BOUNDS, _UPPER_BOUNDS)
            )
            is_free = each.get("type") == "number" and not each.keys() & {"multipleOf", "enum", "const"}
            if is_free and lower and upper and min(upper) - max(lower) >= 0.001:
                each["multipleOf"] = 1e-9

    def narrow_formats(self) -> None:
        """Allow only dates and times that exist. This merges schemas, so it comes last."""
        for each in self._subschemas:
            if pattern := _FORMAT_PATTERNS.get(str(each.get("format"))):
                each["allOf"] = [*each.get("allOf", ()), {"pattern": pattern}]

    def _relax_tagged_union(self, union: dict[str, Any]) -> None:
        """Make a `oneOf` an `anyOf` if one key tells its objects apart. llguidance looks behind no `$ref`."""
        if "oneOf" not in union or "anyOf" in union:
            return
        branches = self._objects(union["oneOf"])
        for tag in branches[0].get("properties", ()) if branches else ():
            owners: dict[Any, int] = {}
            for number, branch in enumerate(branches):
                field = self._referred(branch.get("properties", {}).get(tag))
                values = [field["const"]] if "const" in field else field.get("enum")
                if not isinstance(values, list) or any(
                    isinstance(value, dict | list) or owners.setdefault(value, number) != number
                    for value in values
                ):
                    break
            else:
                union["anyOf"] = union.pop("oneOf")
                self._tags += [(branch, tag) for branch in branches]
                return

    def _objects(self, branches: list[Any]) -> list[dict[str, Any]]:
        """The schemas that the branches stand for, or none unless all are of objects."""
        found = [self._referred(branch) for branch in branches]
        return found if all(each.get("type") == "object" for each in found) else []

    def _referred(self, schema: Any) -> dict[str, Any]:
        """The definition that a schema's `$ref` names, or else the schema itself. Empty if there is none."""
        if isinstance(schema, dict) and "$ref" in schema:
            match = re.fullmatch(r"#/(\$defs|definitions)/([^/~%]+)", schema["$ref"])
            schema = match and self.schema.get(match[1], {}).get(match[2])
        return schema if isinstance(schema, dict) else {}

    def _unmerged(self) -> list[dict[str, Any]]:
        """All the subschemas, or none if any are merged."""
        for each in self._subschemas:
            parts = len(_COMBINING & each.keys()) + bool(_STRUCTURAL & each.keys())
            if parts > 1 or len(each.get("allOf", ())) > 1:
                return []
        return self._subschemas

    def _narrow_whole_bounds(self) -> None:
        """Move exclusive whole-number bounds inwards, since llguidance allows 0 in the range (0, 0.5]."""
        for closed, side, whole in (("minimum", 1, math.floor), ("maximum", -1, math.ceil)):
            exclusive = f"exclusive{closed.title()}"
            others = _UPPER_BOUNDS if side > 0 else _LOWER_BOUNDS  # of any subschema, as they may be merged
            bounds = [each[key] for each in self._subschemas for key in others & each.keys()]
            fractions = [bound for bound in bounds if isinstance(bound, float) and bound % 1]
            gaps = {whole(bound): abs(bound - whole(bound)) for bound in sorted(fractions, reverse=side > 0)}
            for each in self._subschemas:
                key = closed if each.get(exclusive) is True else exclusive  # the first is Draft 4's way
                if type(bound := each.get(key)) in (int, float) and bound in gaps:
                    step = max(10.0 ** (math.floor(math.log10(gaps[bound])) - 6), math.ulp(bound))
                    each[key] = bound + side * step

    def _copy(self, schema: Any, place: str) -> Any:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            self._refuse(place, f"a schema should be an object, not {schema!r:.40}")
        copy: dict[str, Any] = {}
        for keyword, value in schema.items():
            inside = f"{place}/{keyword}"
            if keyword in _TEXT_KEYWORDS and _longest_text(value, keyword) > LONGEST_LITERAL:
                self._refuse(place, f"a text in {keyword} may have at most {LONGEST_LITERAL:,} characters")
            if keyword in SCHEMA_MAPS:
                if not isinstance(value, dict):
                    self._refuse(place, f"{keyword} should be an object")
                copy[keyword] = {name: self._copy(each, f"{inside}/{name}") for name, each in value.items()}
            elif keyword in SCHEMA_LISTS or (keyword == "items" and isinstance(value, list)):
                if not isinstance(value, list | tuple):
                    self._refuse(place, f"{keyword} should be a list")
                copy[keyword] = [self._copy(each, f"{inside}/{index}") for index, each in enumerate(value)]
            elif keyword in ONE_SCHEMA:
                copy[keyword] = self._copy(value, inside)
            elif keyword in _LEAF_KEYWORDS:
                copy[keyword] = self._checked_leaf(keyword, value, place)
            elif not _is_annotation(keyword, value):
                self._refuse(place, f"the keyword {keyword} cannot be enforced. Take it out")
        self._spell_out_format(copy)
        self._check_combinations(copy, place)
        self._subschemas.append(copy)
        if len(self._subschemas) + self._required > MOST_SUBSCHEMAS:
            raise InputError(
                f"{self._where} is too large: it may hold {MOST_SUBSCHEMAS:,} subschemas and required keys."
            )
        return copy

    def _checked_leaf(self, keyword: str, value: Any, place: str) -> Any:
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if keyword == "$ref" and not (isinstance(value, str) and value.startswith("#")):
            self._refuse(place, f"the $ref {value!r:.80} is not fetched. Copy that schema into $defs")
        elif keyword == "required":
            if not isinstance(value, list | tuple) or not all(isinstance(name, str) for name in value):
                self._refuse(place, "required should be a list of names")
            self._required += len(value)
        elif keyword in ("enum", "const") and _has_huge_number(value):
            self._refuse(place, f"{keyword} cannot be enforced for a number beyond 2^53")
        elif keyword in _LOWER_BOUNDS | _UPPER_BOUNDS and is_number and abs(value) > _LARGEST_EXACT:
            if (value > 0) == (keyword in _LOWER_BOUNDS):
                self._refuse(place, f"{keyword} cannot be enforced beyond 2^53")
            # A range as wide as an int64's is narrowed, which keeps every value valid.
            return _LARGEST_EXACT if value > 0 else -_LARGEST_EXACT
        return value

    def _spell_out_format(self, schema: dict[str, Any]) -> None:
        if (meaning := _OTHER_FORMATS.get(str(schema.get("format")))) is not None:
            del schema["format"]
            if meaning:
                schema["allOf"] = [*schema.get("allOf", ()), dict(meaning)]

    def _check_combinations(self, schema: dict[str, Any], place: str) -> None:
        types = schema.get("type", "string")
        if "format" in schema and "string" not in (types if isinstance(types, list | tuple) else [types]):
            self._refuse(place, f"the format {schema['format']} cannot be enforced. Take it out")
        least = schema.get("minProperties")
        if isinstance(least, int | float) and least > len(set(schema.get("required", ()))) + 1:
            self._refuse(place, "minProperties cannot be enforced, as a key could be repeated. Use required")

    def _refuse(self, place: str, problem: str) -> NoReturn:
        raise InputError(f"{self._where}, at {place:.200}: {problem:.300}.")


def with_moved_references(schema: Any, place: str) -> Any:
    """A schema that is to stand at `place` within another, with each `$ref` pointing there."""
    if isinstance(schema, list):
        return [with_moved_references(item, place) for item in schema]
    if not isinstance(schema, dict):
        return schema
    fields = {keyword: with_moved_references(item, place) for keyword, item in schema.items()}
    if isinstance(target := schema.get("$ref"), str) and re.match("#(/|$)", target):
        fields["$ref"] = place + target[1:]
    return fields


def _is_annotation(keyword: Any, value: Any) -> bool:
    # x-guidance would set the grammar's options.
    is_extension = str(keyword).startswith("x-") and keyword != "x-guidance"
    return keyword in _ANNOTATIONS or is_extension or (keyword, value) in _WITHOUT_EFFECT


def _longest_text(value: Any, keyword: str) -> int:
    texts = value if keyword != "const" and isinstance(value, dict | list | tuple) else [value]
    return max((len(str(text)) for text in texts), default=0)


def _has_huge_number(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_has_huge_number, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and abs(value) > _LARGEST_EXACT
