"""What cannot be enforced is refused by name."""

import calendar
import functools
import itertools
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import pydantic
import pytest

from gptcli import InputError
from gptcli.config.schema import SamplingConfig
from gptcli.generation.constraints import Compiler
from gptcli.generation.grammars import grammar_for
from gptcli.generation.schemas import MOST_SUBSCHEMAS
from gptcli.tokenizer.learning import byte_tokenizer

TOKENIZER = byte_tokenizer()
COMPILER = Compiler(TOKENIZER, TOKENIZER.vocab_size)


def compiled(**options):
    return COMPILER.compile(*grammar_for(SamplingConfig(**options)))


def allows(schema, value):
    return compiled(json_schema=schema).start().permits(list(json.dumps(value).encode()))


UNENFORCED = {
    "not": {"type": "null"},
    "if": {"type": "null"},
    "uniqueItems": True,
    "contains": {"const": 1},
    "propertyNames": {"maxLength": 2},
    "dependentRequired": {"a": ["b"]},
    "unevaluatedProperties": False,
    "$dynamicRef": "#a",
    "minlength": 3,
    "x-guidance": {"lenient": True},
}


@pytest.mark.parametrize("keyword", UNENFORCED)
def test_a_keyword_is_refused_with_its_place(keyword):
    schema = {"properties": {"a": {"anyOf": [{}, {"items": {keyword: UNENFORCED[keyword]}}]}}}
    with pytest.raises(InputError, match=re.escape(f"#/properties/a/anyOf/1/items: the keyword {keyword} ")):
        compiled(json_schema=schema)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"$ref": "other.json#/a"}, "is not fetched"),
        ({"$ref": "#/missing"}, "/missing"),
        ({"$ref": "#"}, "no text fits"),
        ({"type": "array", "minItems": 1, "items": {"$ref": "#"}}, "cannot be enforced"),
        ({"type": "string", "format": "isbn"}, "format: isbn"),
        ({"type": "integer", "format": "unixtime"}, "format unixtime"),
        ({"type": "string", "pattern": "(?=a)b"}, "look-around"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        (
            {"oneOf": [{"type": "object", "properties": {key: {}}, "required": [key]} for key in "ab"]},
            "oneOf",
        ),
        ({"type": "integer", "minimum": 5, "maximum": 2}, "minimum"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"const": 2**53 + 1}, "const"),
        ({"type": "integer", "minimum": 2**60}, "minimum"),
        ({"type": "strin"}, "strin"),
        ({"properties": {"a": "string"}}, "#/properties/a: a schema should be an object"),
        ({"required": "a"}, "required should be a list"),
        ({"minimum": float("nan")}, "not valid JSON"),
        ({"type": "string", "pattern": "^a*$", "minLength": 10**8}, "too complex"),
        ({"type": "string", "pattern": "^((a{1000}){1000}){1000}$"}, "too complex"),
        ({"type": "string", "pattern": "a" * 20_000}, "at most 10,000 characters"),
        ({"enum": list(range(30_000))}, "too large"),
        ({"description": "a" * 2**20}, "too large"),
        ({"properties": {str(key): {} for key in range(3000)}}, "too large"),
        (
            {
                "allOf": [
                    {"anyOf": [{"properties": {str(k): {"const": v}}} for v in range(4)]} for k in range(14)
                ]
            },
            "too large",
        ),
        (functools.reduce(lambda inner, _: {"items": inner}, range(300), {}), "recursion limit"),
        (functools.reduce(lambda inner, _: {"items": inner}, range(5000), {}), "The JSON schema is n"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_refusals(schema, message):
    with pytest.raises(InputError, match=re.escape(message)) as raised:
        compiled(json_schema=schema)
    assert "\n" not in str(raised.value) and len(str(raised.value)) < 400


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("(", "unclosed group"),
        (r"(a)\1", "backreferences"),
        (r"[^\s\S]", "no text fits"),
        ("a{1000}{1000}{1000}", "too complex"),
        ("(" * 900 + ")" * 900, "nest"),
    ],
    ids=range(5),
)
def test_bad_regular_expressions(pattern, message):
    with pytest.raises(InputError, match=f"^--regex .*{message}"):
        compiled(regex=pattern)


def test_ordinary_patterns_compile():
    assert compiled(regex=r"^\x{20000}?[({]{2}\(a{0,99999}\)/(b|c){3}$").start().permits(list(b"{((a)/bcb"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read"),
        (b'{"a":\n}', "line 2"),
        (b"[1]", "should be a JSON object"),
        (b"[" * 10**5, "recursion"),
    ],
    ids=range(4),
)
def test_bad_files(content, message):
    if content:
        Path("s.json").write_bytes(content)
    with pytest.raises(InputError, match=message) as raised:
        compiled(json_schema="s.json")
    assert "s.json" in str(raised.value)


def test_annotations_pass_and_keywords_may_be_keys():
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "T",
        "x-order": 1,
        "type": "object",
        "properties": {
            "not": {"type": "array", "uniqueItems": False, "default": {"if": 1}},
            "title": {"const": {"$ref": "a"}},
        },
    }
    assert allows(schema, {"not": [], "title": {"$ref": "a"}}) and not allows(schema, {"title": 1})


def test_the_range_of_an_int64_is_narrowed_to_what_a_double_holds():
    schema = {"type": "array", "items": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}}
    assert allows(schema, [-5, 2**53]) and not allows(schema, [2**63])


@pytest.mark.parametrize(
    ("bounds", "outside", "inside"),
    [
        ({"exclusiveMinimum": 0, "maximum": 0.5}, "0", "0.001"),
        ({"minimum": 1, "exclusiveMinimum": True, "exclusiveMaximum": 1.5}, "1", "1.25"),
        ({"minimum": -0.5, "exclusiveMaximum": 0}, "-0", "-0.5"),
        ({"allOf": [{"minimum": -7.5}, {"exclusiveMaximum": -7}]}, "-7", "-7.01"),
    ],
)
def test_an_exclusive_bound_holds_in_a_narrow_range(bounds, outside, inside):
    schema = {"type": "array", "items": {"type": "number"} | bounds}
    constraint = compiled(json_schema=schema).start()
    assert [constraint.permits(list(f"[{text}]".encode())) for text in (outside, inside)] == [False, True]


def test_a_bounded_number_has_nine_decimals_unless_its_range_needs_more():
    share = {"type": "number", "minimum": 0, "maximum": 1}
    assert allows(share, 0.123456789) and not allows(share, 0.1234567891)
    assert allows(share | {"minimum": 0.1234567891, "maximum": 0.1234567892}, 0.1234567891)


def test_only_dates_and_times_that_exist_are_allowed():
    date = compiled(json_schema={"type": "string", "format": "date"}).start()
    for year, month, day in itertools.product((0, 4, 1900, 2000, 2022, 2024), range(1, 13), range(27, 33)):
        exists = year > 0 and day <= calendar.monthrange(year, month)[1]
        assert date.permits(list(f'"{year:04}-{month:02}-{day}"'.encode())) == exists
    moment = {"type": ["string", "null"], "format": "date-time", "pattern": "Z$"}
    assert allows(moment, "2024-02-29T23:59:59Z") and allows(moment, None)
    for text in ("2023-02-29T23:59:59Z", "2024-02-29T10:15:60Z", "2024-02-29T23:59:59+01:00"):
        assert not allows(moment, text)


def test_objects_stay_open_where_schemas_are_merged():
    parts = [{"type": "object", "properties": {key: {"type": "null"}}, "required": [key]} for key in "ab"]
    assert allows({"allOf": parts}, {"a": None, "b": None})
    assert allows(parts[0] | {"$ref": "#/$defs/b", "$defs": {"b": parts[1]}}, {"a": None, "b": None})


def test_the_longest_chain_of_references_fits_a_threads_stack():
    count = MOST_SUBSCHEMAS - 2
    chain = {str(place): {"$ref": f"#/$defs/{place + 1}"} for place in range(count)}
    schema = {"$ref": "#/$defs/0", "$defs": chain | {str(count): {"type": "null"}}}
    with ThreadPoolExecutor() as pool:
        assert pool.submit(allows, schema, None).result()


class Cat(pydantic.BaseModel):
    kind: Literal["cat", "kitten"] = "cat"
    lives: int = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


class Owner(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


def test_a_discriminated_union_is_told_apart_by_its_tag():
    schema = Owner.model_json_schema()
    for pet in ({"kind": "kitten", "lives": 1}, {"kind": "dog"}):
        assert allows(schema, {"pet": pet})
    for pet in ({}, {"lives": 1}, {"kind": "dog", "lives": 1}, {"kind": "cow"}):
        assert not allows(schema, {"pet": pet})
    schema["$defs"]["Dog"]["properties"]["kind"]["const"] = "kitten"
    with pytest.raises(InputError, match="oneOf"):
        compiled(json_schema=schema)


@pytest.mark.parametrize(
    ("field", "good", "bad"),
    [
        ({"type": "integer", "format": "int32"}, -(2**31), 2**31),
        ({"type": "integer", "format": "int32", "maximum": 4}, 4, 5),
        ({"type": "integer", "format": "int64", "minimum": 0}, 2**40, 2**63),
        ({"type": "number", "format": "double"}, 0.5, "a"),
        ({"type": "string", "format": "path"}, "a/b", 1),
        (
            {"type": "string", "format": "uuid4"},
            "12345678-1234-4234-a234-123456789abc",
            "12345678-1234-1234-a234-123456789abc",
        ),
    ],
)
def test_the_formats_of_openapi_and_pydantic(field, good, bad):
    schema = {"type": "object", "properties": {"a": field}}
    assert allows(schema, {"a": good})
    assert not allows(schema, {"a": bad}) and not allows(schema, {"a": good, "b": 1})


def test_a_choice_may_hold_any_ascii_character():
    text = bytes(range(128))
    assert compiled(choice=[text.decode()]).start().permits(list(text))
