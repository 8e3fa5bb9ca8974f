"""Calls in Python and in XML: what a published template writes, the server reads back."""

import json

import pytest

from gptcli.data.example_tokens import ExampleEncoder
from gptcli.data.examples import Example
from gptcli.errors import InputError
from gptcli.serve.keyword_calls import XmlCall
from tests.serve.scripted import CHAT, LFM2_TAGS, QUESTION, TAGS, published, scripted
from tests.serve.serving import refusal
from tests.serve.test_tools import ask

TEXT = {"type": "string"}
PROPERTIES = {
    "city": TEXT | {"description": "Where."},
    "zip": TEXT,
    "days": {"type": "integer", "maximum": 9},
    "wet": {"type": "boolean"},
    "sky": {"$ref": "#/$defs/sky"},
    "note": {"anyOf": [TEXT, {"type": "null"}, {"type": "array", "items": {"type": "integer"}}]},
    "code": TEXT | {"pattern": "^[A-C]$"},
    "more": {"type": "object", "properties": {"at": {"$ref": "#/properties/zip"}}},
}
SCHEMA = {"properties": PROPERTIES, "required": ["days"], "$defs": {"sky": TEXT | {"enum": ["grey", "blå"]}}}
CALLS = [
    ("f", {"city": "Ø, (a)=b\n<c>", "zip": "5", "days": 2, "wet": True, "sky": "blå", "note": None}),
    ("f", {"days": 1, "note": [1, 2], "more": {"at": "'),\""}}),
    ("clock", {}),
    ("free", {"a": 1.5, "b": "[c", "d": False}),
]
LFM2 = "<|tool_call_start|>[f({})]<|tool_call_end|>"


def tool(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


TOOLS = [
    tool("f", parameters=SCHEMA, strict=True),
    tool("clock"),
    tool("free", parameters={"type": "object"}),
]


def in_xml(**arguments):
    lines = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function=f>\n{lines}</function>\n</tool_call>"


def in_python(**arguments):
    return LFM2.format(", ".join(f"{key}={value!r}" for key, value in arguments.items()))


def read(server, text, **request):
    _, calls, reason = ask(server, text, **{"tools": TOOLS, "max_tokens": 900} | request)
    assert reason == "tool_calls"
    return [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.fixture(scope="module", params=["xml", "python"])
def speaker(request, module_folder):
    """A server, and the function that writes a call in its model's notation."""
    is_xml = request.param == "xml"
    with scripted(published("qwen3_5_nothink" if is_xml else "lfm2"), "control", TAGS + LFM2_TAGS) as server:
        yield server, in_xml if is_xml else in_python


@pytest.mark.parametrize(
    ("template", "tags", "names", "opening"),
    [
        ("qwen3_5_nothink", "added", TAGS, "<tool_call>\n<function=f>"),
        ("lfm2", "control", LFM2_TAGS, '<|tool_call_start|>[f(city="'),
        ("lfm2", "added", ["<|tool_call|>"], '<|tool_call|>[{"name": "f"'),  # as in Granite 3
        ("lfm2_2_5_v3", "added", LFM2_TAGS, "<|tool_call_start|>[f(city='"),
    ],
)
def test_the_calls_that_a_fine_tune_is_taught_are_read_back(template, tags, names, opening):
    calls = [{"type": "function", "function": {"name": name, "arguments": each}} for name, each in CALLS]
    messages = [*QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}]
    with scripted(published(template), tags, names) as server:
        encoder = ExampleEncoder(server.model.tokenizer, published(template))
        stretches = encoder.single(Example(tuple(messages), tools=tuple(TOOLS))).stretches
        taught = "".join(text for text, scored in stretches if scored).removesuffix("<|im_end|>")
        assert opening in taught  # after a thinking block, if the prompt has opened one
        assert read(server, taught) == CALLS
        assert server.script.seen.startswith(stretches[0][0])

        result = {"role": "tool", "tool_call_id": "a", "content": "wet"}
        assert (
            ask(server, taught.partition(opening)[0] + "Rain.", messages=[*messages, result], tools=TOOLS)[0]
            == "Rain."
        )
        assert taught[taught.index(opening) :] in server.script.seen


def test_text_may_come_before_a_call_or_in_its_place(speaker):
    server, written = speaker
    call = ("f", '{"days": 1}')
    assert ask(server, f"I look.\n{written(days=1)}", tools=TOOLS) == ("I look.", [call], "tool_calls")
    assert ask(server, "f(days=1)", tools=TOOLS) == ("f(days=1)", [], "stop")
    schema = {"type": "json_object"}
    assert read(server, written(days=1), response_format=schema, tool_choice="required") == [
        ("f", {"days": 1})
    ]


@pytest.mark.parametrize(
    "wanted",
    [{"days": 10}, {"days": "a"}, {"city": "a"}, {"days": 1, "sky": "red"}, {"days": 1, "code": "D"}],
)
def test_a_model_cannot_stray_from_the_schema(speaker, wanted):
    jsonschema = pytest.importorskip("jsonschema")
    server, written = speaker
    bias = {server.model.tokenizer.encode(mark)[0]: 9 for mark in ")/\n"}  # so that it comes to an end
    ((_, arguments),) = read(server, written(**wanted), parallel_tool_calls=False, logit_bias=bias)
    jsonschema.validate(arguments, SCHEMA)


def test_a_call_that_is_cut_short_has_its_whole_arguments(speaker):
    server, written = speaker
    text = written(city="a", zip="123", days=1)
    assert ask(server, text, tools=TOOLS, stop="2") == (None, [("f", '{"city": "a"')], "stop")


@pytest.mark.parametrize(
    ("arguments", "is_kept"),
    [('{"city": "Oslo"', True), ('{"city": "Os', False), ('{"city": "Oslo\\ud800"', False)],
)
def test_a_chat_goes_on_after_a_call_that_was_cut_short(speaker, arguments, is_kept):
    server, _ = speaker
    call = {"id": "a", "function": {"name": "f", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "a", "content": "Not JSON."}
    messages = [*QUESTION, {"role": "assistant", "tool_calls": [call]}, result]
    assert ask(server, "Sorry.", messages=messages, tools=TOOLS)[0] == "Sorry."
    assert ("Oslo" in server.script.seen) == is_kept


@pytest.mark.parametrize(
    "schema",
    [
        {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"properties": {"a=>": TEXT}},
    ],
    ids=["union", "key"],
)
def test_what_the_notation_cannot_enforce_is_refused(speaker, schema):
    reply = speaker[0].post(CHAT, messages=QUESTION, tools=[tool("f", parameters=schema, strict=True)])
    assert refusal(reply) == (400, "tools[0].function.parameters")


def test_definitions_are_not_copied_for_property_after_property_without_limit():
    schema = {"properties": {str(key): {"$ref": "#/$defs/a"} for key in range(900)}, "$defs": {"a": TEXT}}
    with pytest.raises(InputError, match="too large"):
        XmlCall("f", schema, strict=True)
