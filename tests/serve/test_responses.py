import json

import pydantic
import pytest

from gptcli.errors import RunError
from gptcli.tokenizer.chat import DEFAULT_TEMPLATE
from tests.serve.scripted import CHAT, CITY, QUESTION, TOOLS, scripted, tagged
from tests.serve.serving import refusal, uncached

openai = pytest.importorskip("openai")

PATH = "/v1/responses"
FLAT_TOOLS = [{"type": "function"} | tool["function"] for tool in TOOLS]
CALLS = tagged("weather", '{"city": "Oslo"}') + "\n" + tagged("clock", "{}")
EVERYTHING = f"<think>\nHm.\n</think>\n\nI look.\n{CALLS}"


class City(pydantic.BaseModel):
    city: str


@pytest.fixture(scope="module")
def server(module_folder):
    with scripted(DEFAULT_TEMPLATE) as server:
        yield server


def events_of(server, **request):
    """The events of a stream, each checked against the client's type for it."""
    events = list(server.client().responses.create(model=server.name, stream=True, **request))
    for event in events:
        type(event).model_validate(event.to_dict())
        assert event.type in type(event).model_fields["type"].annotation.__args__
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def without_ids(response):
    items = [
        {k: v for k, v in item.to_dict().items() if k not in ("id", "call_id")} for item in response.output
    ]
    return items, response.status, uncached(response.usage)


def test_a_response_is_the_chat_that_it_stands_for(served):
    settings = {"model": served.model.name, "temperature": 0.9, "top_logprobs": 2, "extra_body": {"seed": 3}}
    parts = [{"type": "input_text", "text": "The miller"}, {"type": "input_text", "text": "paints"}]
    items = [{"role": "developer", "content": "Sing."}, {"type": "message", "role": "user", "content": parts}]
    client = served.client()
    response = client.responses.create(input=items, instructions="Be brief.", max_output_tokens=9, **settings)
    type(response).model_validate(response.to_dict())
    messages = [
        {"role": "system", "content": "Be brief.\n\nSing."},
        {"role": "user", "content": "The miller\npaints"},
    ]
    chat = client.chat.completions.create(messages=messages, max_tokens=9, logprobs=True, **settings)
    assert response.output_text == chat.choices[0].message.content
    entries = response.output[0].content[0].logprobs
    assert [entry.to_dict() for entry in entries] == chat.choices[0].logprobs.to_dict()["content"]
    assert (response.usage.input_tokens, response.usage.output_tokens) == (chat.usage.prompt_tokens, 9)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.instructions, response.temperature, response.max_output_tokens) == ("Be brief.", 0.9, 9)


def test_the_events_build_the_whole_response(server):
    server.script.text = EVERYTHING
    whole = server.client().responses.create(model=server.name, input="Weather?", tools=FLAT_TOOLS)
    reasoning, message, first, second = whole.output
    texts = [reasoning.content[0].text, message.content[0].text, first.arguments, second.arguments]
    assert texts == ["Hm.", "I look.", '{"city": "Oslo"}', "{}"]
    assert (first.name, second.name, whole.status) == ("weather", "clock", "completed")
    assert whole.usage.output_tokens_details.reasoning_tokens == 7

    events = events_of(server, input="Weather?", tools=FLAT_TOOLS)
    assert without_ids(events[-1].response) == without_ids(whole)
    assert [event.type for event in events[:2]] == ["response.created", "response.in_progress"]
    assert events[0].response.output == [] and events[-1].type == "response.completed"
    for index, kind in enumerate(["reasoning_text", "output_text", *["function_call_arguments"] * 2]):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        deltas = [event for event in own if event.type == f"response.{kind}.delta"]
        assert "".join(event.delta for event in deltas) == texts[index]
        inner = [f"{kind}.done"] if index > 1 else ["content_part.added", f"{kind}.done", "content_part.done"]
        names = [event.type.removeprefix("response.") for event in own if event not in deltas]
        assert names == ["output_item.added", *inner, "output_item.done"]
        assert (own[0].item.status, own[-1].item) == ("in_progress", events[-1].response.output[index])
        assert {event.item_id for event in own[1:-1]} == {own[0].item.id}
    text = server.post(PATH, input="a", stream=True).text
    assert text.startswith("event: response.created\ndata: {") and "[DONE]" not in text


def test_the_output_is_sent_back_with_the_results(server):
    server.script.text = EVERYTHING
    request = {"model": server.name, "tools": [FLAT_TOOLS[0] | {"strict": True}, FLAT_TOOLS[1]]}
    with server.client().responses.stream(input=QUESTION, **request) as stream:
        output = stream.get_final_response().output
    assert output[2].parsed_arguments == {"city": "Oslo"}
    results = [
        {"type": "function_call_output", "call_id": output[3].call_id, "output": "noon"},
        {
            "type": "function_call_output",
            "call_id": output[2].call_id,
            "output": [{"type": "input_text", "text": "wet"}],
        },
    ]
    server.script.text = "Rain."
    for sent in (output, [item.model_dump(by_alias=True, warnings=False) for item in output]):
        assert (
            server.client().responses.create(input=[*QUESTION, *sent, *results], **request).output_text
            == "Rain."
        )
        assert f"Assistant:\n{EVERYTHING}<|endoftext|>Tool:\nwet\n\nTool:\nnoon\n\n" in server.script.seen


def test_parse_gives_a_pydantic_model(server):
    server.script.text = '{"city": "Oslo"}, I think.'
    request = {"model": server.name, "input": "Where?", "text_format": City}
    assert server.client().responses.parse(**request).output_parsed == City(city="Oslo")
    with server.client().responses.stream(**request) as stream:
        assert stream.get_final_response().output_parsed == City(city="Oslo")
    server.script.text = "No."
    (message,) = server.complete(PATH, input="Where?", text={"format": {"type": "json_object"}})["output"]
    assert isinstance(json.loads(message["content"][0]["text"]), dict)


def test_a_tool_is_named_without_nesting(server):
    server.script.text = tagged("weather", "{}")
    clock = {"type": "function", "name": "clock"}
    for choice in (clock, {"type": "allowed_tools", "mode": "required", "tools": [clock]}):
        response = events_of(server, input="a", tools=FLAT_TOOLS, tool_choice=choice)[-1].response
        assert [item.name for item in response.output] == ["clock"]
        assert response.tool_choice.to_dict() == choice


def test_a_response_that_is_cut_short_or_empty(server):
    server.script.text = CALLS
    last = events_of(server, input="a", tools=FLAT_TOOLS, max_output_tokens=CALLS.index("Oslo") - 10)[-1]
    (call,) = last.response.output
    assert (last.type, call.status, call.arguments) == ("response.incomplete", "incomplete", '{"city": "')
    server.script.text = ""
    response = events_of(server, input="a")[-1].response
    assert (response.status, response.output[0].content[0].text) == ("completed", "")


def test_a_failure_ends_the_stream(server, monkeypatch):
    def broken(*_):
        raise RunError("It broke.")

    monkeypatch.setattr(server.model._loaded.engine, "forward", broken)
    *_, error, failed = server.post(PATH, input="a", stream=True).text.strip().split("\n\n")
    assert error.startswith("event: error\n") and failed.startswith("event: response.failed\n")
    response = openai.types.responses.Response.model_validate(
        json.loads(failed.partition("data: ")[2])["response"]
    )
    assert (response.status, response.error.message) == ("failed", "It broke.")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"store": True}, "store"),
        ({"background": True}, "background"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input"),
        ({"input": [{"type": "function_call_output", "call_id": "a", "output": ""}]}, "input[0].call_id"),
    ],
)
def test_what_needs_state_is_refused_as_that(server, fields, param):
    response = server.post(PATH, **{"input": "a"} | fields)
    assert refusal(response) == (400, param) and "stores nothing" in response.text


def test_no_response_can_be_fetched(server):
    with pytest.raises(openai.NotFoundError, match="GET /v1/responses/resp_"):
        server.client().responses.retrieve(server.complete(PATH, input="a", store=False)["id"])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": "a" * 5000}, "input"),
        ({"input": [{"role": "user"}]}, "input[0]"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": [{"type": "function"}]}, "tools[0].name"),
        (
            {"tools": [FLAT_TOOLS[0] | {"parameters": CITY | {"not": {}}, "strict": True}]},
            "tools[0].parameters",
        ),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"text": {"format": {"type": "json_schema", "schema": {"uniqueItems": True}}}}, "text.format"),
        ({"truncation": "auto"}, "truncation"),
        ({"n": 2}, "n"),
    ],
)
def test_a_refusal_names_the_parameter_of_this_api(server, fields, param):
    assert refusal(server.post(PATH, **{"input": "a"} | fields)) == (400, param)


def test_the_same_tools_make_the_same_prompt_in_both_apis(server):
    server.script.text = "No."
    server.complete(CHAT, messages=QUESTION, tools=TOOLS)
    prompt = server.script.seen
    server.complete(PATH, input=QUESTION, tools=FLAT_TOOLS)
    assert server.script.seen == prompt


def test_hints_are_accepted_in_both_apis(server):
    server.script.text = "No."
    hints = {"prompt_cache_retention": "24h", "service_tier": "flex"}
    response = server.complete(
        PATH, input="a", text={"verbosity": "low"}, reasoning={"summary": "detailed"}, **hints
    )
    chat = server.complete(CHAT, messages=QUESTION, verbosity="high", **hints)
    assert response["output"][0]["content"][0]["text"] == chat["choices"][0]["message"]["content"] == "No."


def test_a_format_is_loosened_only_if_it_says_that_it_is_not_strict(server):
    server.script.text = '{"city": "Oslo"}'
    form = {"type": "json_schema", "schema": CITY | {"not": {"const": 1}}}
    assert refusal(server.post(PATH, input="a", text={"format": form})) == (400, "text.format")
    response = server.complete(PATH, input="a", text={"format": form | {"strict": False}})
    assert response["output"][0]["content"][0]["text"] == server.script.text
