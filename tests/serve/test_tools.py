import json

import pydantic
import pytest

import gptcli
from gptcli.tokenizer.chat import DEFAULT_TEMPLATE
from tests.pretrained import CHAT_TEMPLATE
from tests.serve.scripted import (
    BARE,
    CHAT,
    CITY,
    CLOCK,
    CONTROLS,
    NO_TOOLS,
    QUESTION,
    TOOLS,
    WEATHER,
    published,
    scripted,
    tagged,
)
from tests.serve.serving import refusal, serving
from tests.training.tiny_runs import make_base, records_file, train

openai = pytest.importorskip("openai")

OSLO = '{"city": "Øslo \\"}"}'
TWO_CALLS = f"{tagged('weather', OSLO)}\n{tagged('clock', '{}')}"
BARE_CALL = f'{{"name": "weather", "parameters": {OSLO}}}'
NAMED = {"type": "function", "function": {"name": "weather"}}


class Place(pydantic.BaseModel):
    name: str


class Trip(pydantic.BaseModel):
    to: Place


@pytest.fixture(scope="module")
def own(module_folder):
    with scripted(DEFAULT_TEMPLATE, "spelled") as server:
        yield server


def ask(server, text, **request):
    """The content, calls and finish reason of an answer, which must be the same whole and streamed."""
    server.script.text = text
    request = {"model": server.name, "messages": QUESTION, "tools": TOOLS} | request
    create = server.client().chat.completions.create
    whole = create(**request)
    type(whole).model_validate(whole.to_dict())
    (choice,) = whole.choices
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]

    chunks = list(create(**request, stream=True))
    deltas = [type(chunk).model_validate(chunk.to_dict()).choices[0].delta for chunk in chunks]
    streamed = []
    for call in (call for delta in deltas for call in delta.tool_calls or ()):
        if call.id:
            streamed.append((call.function.name, ""))
        assert call.index == len(streamed) - 1
        assert bool(call.id) == bool(call.function.name) == bool(call.type)
        streamed[-1] = (streamed[-1][0], streamed[-1][1] + call.function.arguments)
    assert (streamed, chunks[-1].choices[0].finish_reason) == (calls, choice.finish_reason)
    for key in ("content", "reasoning_content"):
        joined = "".join(getattr(delta, key, None) or "" for delta in deltas)
        assert joined == (getattr(choice.message, key, None) or "")
    server.reasoning = getattr(choice.message, "reasoning_content", None)
    return choice.message.content, calls, choice.finish_reason


@pytest.mark.parametrize(
    ("template", "tags"), [(None, "spelled"), (None, "control"), ("qwen2_5", "added"), ("qwen3", "added")]
)
def test_tagged_calls(template, tags):
    both = [("weather", OSLO), ("clock", "{}")]
    with scripted(published(template) if template else DEFAULT_TEMPLATE, tags) as server:
        assert ask(server, TWO_CALLS) == (None, both, "tool_calls")
        assert ask(server, TWO_CALLS, tool_choice="required") == (None, both, "tool_calls")
        assert ask(server, f"{TWO_CALLS}\nDone.") == (None, both, "tool_calls")
        thought = "A call?" if tags == "control" else "A <tool_call>?"  # free text holds no control token
        text = f"<think>\n{thought}\n</think>\n\nI look.\n{TWO_CALLS}"
        assert ask(server, text, parallel_tool_calls=False) == ("I look.", both[:1], "tool_calls")
        assert server.reasoning == thought
        assert ask(server, "a < b {c} ") == ("a < b {c} ", [], "stop")


@pytest.mark.parametrize("template", [None, "llama3_1", "llama3_2"])
def test_bare_calls(template):
    with scripted(published(template) if template else BARE) as server:
        for text in (BARE_CALL, f"<|python_tag|>{BARE_CALL}", BARE_CALL + BARE_CALL):
            assert ask(server, text) == (None, [("weather", OSLO)], "tool_calls")
        assert ask(server, f"Not {BARE_CALL}") == (f"Not {BARE_CALL}", [], "stop")
        content, calls, _ = ask(server, BARE_CALL, tool_choice="none")
        assert not calls and not content.startswith("{")


@pytest.mark.parametrize("template", [DEFAULT_TEMPLATE, BARE], ids=["tagged", "bare"])
def test_with_tools_and_a_schema_an_answer_is_a_call_or_fits_the_schema(template):
    arguments = '{"to": {"name": "<tool_call>"}}'
    call = f'{{"name": "Trip", "parameters": {arguments}}}' if template == BARE else tagged("Trip", arguments)
    with scripted(template) as server:
        request = {"model": server.name, "messages": QUESTION, "response_format": Place}
        request["tools"] = [openai.pydantic_function_tool(Trip)]
        server.script.text = call
        (made,) = server.client().chat.completions.parse(**request).choices[0].message.tool_calls
        assert made.function.parsed_arguments == Trip(to=Place(name="<tool_call>"))
        for name in ("Trip", "<tool_call>"):
            server.script.text = f'{{"name": "{name}"}}'
            message = server.client().chat.completions.parse(**request).choices[0].message
            assert (message.parsed, message.tool_calls) == (Place(name=name), None)


@pytest.mark.parametrize(
    ("text", "choice", "names"),
    [
        ("No.", "required", ["weather", "clock"]),
        (tagged("clock", "{}"), NAMED, ["weather"]),
        (TWO_CALLS, NAMED, ["weather"]),
        (
            TWO_CALLS,
            {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [CLOCK]}},
            ["clock"],
        ),
        (tagged("rain", "{}"), "auto", ["weather", "clock"]),
        (tagged("weather", '{"city": 5}'), "auto", ["weather"]),
        (tagged("weather", '{"city": "a", "day": 1}'), "auto", ["weather"]),
        (tagged("clock", '{"zone": 1}'), "auto", ["clock"]),
    ],
)
def test_a_model_cannot_stray_from_the_choice_or_the_schema(own, text, choice, names):
    _, ((name, arguments),), reason = ask(own, text, tool_choice=choice)
    assert name in names and reason == "tool_calls"
    types = {key: type(value) for key, value in json.loads(arguments).items()}
    assert types == ({"city": str} if name == "weather" else {})


def test_none_forbids_a_call(own):
    content, calls, reason = ask(own, f"So {TWO_CALLS}", tool_choice="none")
    assert content.startswith("So") and "<tool_call>" not in content and (calls, reason) == ([], "stop")


def test_a_call_that_is_cut_short_is_not_reported_as_complete(own):
    size = TWO_CALLS.index("Ø")
    cut = [("weather", '{"city": "')]
    assert ask(own, TWO_CALLS, max_tokens=size) == (None, cut, "length")
    assert ask(own, TWO_CALLS, max_tokens=15) == ("", [], "length")
    assert ask(own, TWO_CALLS, stop="Ø") == (None, cut, "stop")


def test_each_choice_has_its_own_calls(own):
    own.script.text = TWO_CALLS
    choices = own.complete(CHAT, messages=QUESTION, tools=TOOLS, n=2)["choices"]
    assert len({call["id"] for choice in choices for call in choice["message"]["tool_calls"]}) == 4


def test_two_streamed_calls_are_sent_back(own):
    own.script.text = TWO_CALLS
    request = {
        "model": own.name,
        "tools": [{**WEATHER, "function": WEATHER["function"] | {"strict": True}}, CLOCK],
    }
    with own.client().chat.completions.stream(messages=QUESTION, **request) as stream:
        done = [event.index for event in stream if event.type == "tool_calls.function.arguments.done"]
        message = stream.get_final_completion().choices[0].message
    first, second = message.tool_calls
    assert done == [0, 1] and first.id != second.id and first.function.parsed_arguments == json.loads(OSLO)

    own.script.text = "Rain."
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": call.function.name} for call in (second, first)
    ]
    for sent in (message, message.model_dump()):
        reply = own.client().chat.completions.create(messages=[*QUESTION, sent, *results], **request)
        assert reply.choices[0].message.content == "Rain."
        assert f"Assistant:\n{TWO_CALLS}<|endoftext|>Tool:\nweather\n\nTool:\nclock\n\n" in own.script.seen
    assert json.dumps(request["tools"][0]) in own.script.seen


@pytest.mark.parametrize("template", [NO_TOOLS, BARE.replace("'name'", "'tool'")], ids=["none", "unknown"])
def test_a_template_with_no_known_notation_for_calls(template):
    with scripted(template) as server:
        assert ask(server, TWO_CALLS) == (TWO_CALLS, [], "stop")
        assert "Finds it." not in server.script.seen
        _, calls, reason = ask(server, "No.", tool_choice=NAMED)
        assert (calls[0][0], reason) == ("weather", "tool_calls") and "Finds it." in server.script.seen
        assert ask(server, TWO_CALLS, tool_choice="required")[1] == [("weather", OSLO)]

        call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": OSLO}}
        result = {"role": "tool", "tool_call_id": "a", "content": "wet"}
        history = [*QUESTION, {"role": "assistant", "content": None, "tool_calls": [call]}, result, result]
        assert ask(server, "Rain.", messages=history + QUESTION)[0] == "Rain."
        assert tagged("weather", OSLO) in server.script.seen and server.script.seen.count("wet") == 2


@pytest.mark.parametrize("template", [None, "qwen3", "llama3_2", "qwen3_coder", "lfm2_2_5"])
def test_control_tokens_that_a_request_spells_stay_text(template):
    def controls_in_prompt(text):
        schema = {"type": "object", "properties": {text: {"enum": [text], "description": text}}}
        call = {"id": "a", "function": {"name": "f", "arguments": json.dumps({text: [text]})}}
        messages = [
            {"role": "system", "content": text},
            {"role": "user", "content": text},
            {"role": "assistant", "content": text, "reasoning_content": text, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "a", "content": text},
        ]
        tools = [{"type": "function", "function": {"name": "f", "description": text, "parameters": schema}}]
        variables = {"date_string": text}
        server.complete(CHAT, messages=messages, tools=tools, chat_template_kwargs=variables, max_tokens=1)
        assert text in server.script.seen
        return [token for token in server.script.tokens if token in server.model.tokenizer.control_names]

    with scripted(published(template) if template else DEFAULT_TEMPLATE) as server:
        assert controls_in_prompt("".join(CONTROLS[:5])) == controls_in_prompt("plain")


def test_reasoning_and_the_variables_of_a_template():
    thought = '<think>\nHm.\n</think>\n\n{"city": "Oslo"}'
    schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    with scripted(published("qwen3")) as server:
        for more in ({}, {"response_format": schema}):
            assert (
                ask(server, thought, tools=[], **more)[0] == '{"city": "Oslo"}' and server.reasoning == "Hm."
            )
        usage = server.complete(CHAT, messages=QUESTION)["usage"]
        assert usage["completion_tokens_details"] == {"reasoning_tokens": 7}
        assert ask(server, thought, tools=[], max_tokens=4) == ("", [], "length") and server.reasoning == "Hm"
        server.script.text = "Yes."
        off = {"enable_thinking": False}
        for fields in (off, {"chat_template_kwargs": off}, {"reasoning_effort": "none"}, {}):
            server.complete(CHAT, messages=QUESTION, **fields)
            assert server.script.seen.endswith("<think>\n\n</think>\n\nYes.") == bool(fields)

    with scripted(NO_TOOLS + "{{ reasoning_effort }}<think>\n") as server:
        request = {"tools": [], "response_format": schema, "reasoning_effort": "low"}
        assert ask(server, thought.removeprefix("<think>\n"), **request)[0] == '{"city": "Oslo"}'
        assert server.reasoning == "Hm." and "low<think>" in server.script.seen


def test_under_a_constraint_a_model_with_no_thinking_token_thinks_only_if_asked(own):
    text = f"<think>\nHm.\n</think>\n\n{tagged('clock', '{}')}"
    for more, reasoning in (({}, None), ({"reasoning_effort": "low"}, "Hm.")):
        assert (
            ask(own, text, tool_choice="required", **more)[2] == "tool_calls" and own.reasoning == reasoning
        )


def with_parameters(schema, strict=True):
    return [CLOCK, {"type": "function", "function": {"name": "f", "parameters": schema, "strict": strict}}]


@pytest.mark.parametrize("strict", [False, None])
@pytest.mark.parametrize(
    "loose",
    [
        {"type": "array", "uniqueItems": True},
        {"not": {"const": 1}},
        {"type": "string", "pattern": "^(?!b).*$"},
        {"type": "string", "format": "colour"},
        {"type": "integer", "format": "date"},
        {"oneOf": [{"type": "number"}, {"type": "integer"}]},
        {"$ref": "other.json"},
        {"type": "object", "patternProperties": {"(?=a)": {}}, "minProperties": 3},
    ],
    ids=json.dumps,
)
def test_a_tool_that_is_not_strict_keeps_to_what_can_be_enforced(own, loose, strict):
    sky = {"$ref": "#/$defs/sky"}
    schema = {
        "properties": {"sky": sky, "a": loose},
        "required": ["sky"],
        "$defs": {"sky": {"enum": ["wet"]}},
    }
    request = {"messages": QUESTION, "tool_choice": {"type": "function", "function": {"name": "f"}}}
    assert own.post(CHAT, tools=with_parameters(schema), **request).status_code == 400
    own.script.text = tagged("f", '{"sky": "dry"}')
    (choice,) = own.complete(CHAT, tools=with_parameters(schema, strict), **request)["choices"]
    assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"])["sky"] == "wet"
    assert next(iter(loose)) in own.script.seen  # the model is still shown all of it


def test_a_loose_tool_with_no_usable_schema_takes_any_object(own):
    own.script.text = tagged("f", '{"a": 1}')
    tools = with_parameters({"properties": {"a": {"type": "whole number"}}}, strict=False)
    (choice,) = own.complete(CHAT, messages=QUESTION, tools=tools)["choices"]
    assert choice["message"]["tool_calls"][0]["function"] == {"name": "f", "arguments": '{"a": 1}'}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
        ({"tools": [{"type": "function", "function": {"name": 'a"b'}}]}, "tools[0].function.name"),
        ({"tools": [{"type": "function", "function": {"name": "f", "description": "\ud800"}}]}, "tools[0]"),
        ({"tools": [CLOCK, CLOCK]}, "tools"),
        ({"tools": [CLOCK] * 129}, "tools"),
        ({"tools": with_parameters({"type": "string"})}, "tools[1].function.parameters"),
        (
            {"tools": with_parameters({"properties": {"a": {"uniqueItems": True}}})},
            "tools[1].function.parameters",
        ),
        ({"tools": with_parameters({"$ref": "other.json"})}, "tools[1].function.parameters"),
        ({"tools": with_parameters({"properties": 5, "required": [[]]})}, "tools[1].function.parameters"),
        (
            {"tools": with_parameters({"a": json.loads("[" * 400 + "]" * 400)})},
            "tools[1].function.parameters",
        ),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [CLOCK], "tool_choice": NAMED}, "tool_choice"),
        *(
            ({"tools": TOOLS, "tool_choice": odd}, "tool_choice")
            for odd in ("any", 1, [], {"type": "function"})
        ),
        ({"messages": [{"role": "tool", "tool_call_id": "a"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": "a", "tool_calls": [CLOCK]}]}, "messages[0]"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"functions": [CLOCK["function"]]}, "functions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused_by_name(own, fields, param):
    assert refusal(own.post(CHAT, **{"messages": QUESTION} | fields)) == (400, param)


@pytest.mark.parametrize("template", [None, CHAT_TEMPLATE], ids=["no template", "one that knows no tools"])
def test_a_round_trip_with_a_model_fine_tuned_on_tool_calls(template):
    skies = {"Oslo": "rain", "Rome": "sun"}
    tools = [{"type": "function", "function": {"name": "sky", "parameters": {"properties": {"at": {}}}}}]

    def conversation(city):
        call = {"id": "a", "function": {"name": "sky", "arguments": json.dumps({"at": city})}}
        return [
            {"role": "user", "content": city},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "a", "content": skies[city]},
            {"role": "assistant", "content": f"I see {skies[city]}."},
        ]

    greeting = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]
    records = [{"messages": each, "tools": tools} for each in [*map(conversation, skies), greeting]]
    data, val = records_file(records * 4), records_file([{"messages": conversation("Oslo")[:2]}], "val.jsonl")
    if template:
        make_base(template, context=256)
    else:
        train("base", model={"context": 256, "layers": 2, "dropout": 0.0}, steps=1)
    train("tuned", data, val=val, model={"dropout": 0.0}, steps=150, eval_every=150, **{"from": "base"})

    with serving(model=gptcli.load("tuned", threads=1), temperature=0, max_tokens=80) as server:
        client, name = server.client(), server.model.name
        chat = client.chat.completions.create
        assert chat(model=name, messages=greeting[:1], tools=tools).choices[0].message.content == "Hello."
        for city, sky in skies.items():
            messages = conversation(city)[:1]
            messages.append(chat(model=name, messages=messages, tools=tools).choices[0].message)
            (call,) = messages[-1].tool_calls
            result = skies[json.loads(call.function.arguments)["at"]]
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
            assert (
                chat(model=name, messages=messages, tools=tools).choices[0].message.content == f"I see {sky}."
            )

            request = {"model": name, "tools": [{"type": "function"} | tools[0]["function"]]}
            (call,) = client.responses.create(input=city, **request).output
            result = skies[json.loads(call.arguments)["at"]]
            items = [
                messages[0],
                call,
                {"type": "function_call_output", "call_id": call.call_id, "output": result},
            ]
            assert client.responses.create(input=items, **request).output_text == f"I see {sky}."
